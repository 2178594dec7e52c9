"""The parts of the API that the master and the agent share.

Start with `common`, which has the endpoints that both serve. `calls` reads a v1 call, and
`documents` encodes an answer that may be large.
"""
