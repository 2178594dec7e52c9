"""The answers to reads: the operator's GET calls, the v0 documents, EXPLAIN and the metrics.

Each is a function of a view from `core.views`, and changes nothing. Start at `reads`.
"""
