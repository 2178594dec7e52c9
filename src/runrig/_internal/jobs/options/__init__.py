"""A job's options, each declared once. Start with `table.py`.

`readers.py` and `checks.py` hold the parsers that the table names: the first for the submitter's
machine, the second for the queue. `structs.py` is generated from the table.
"""
