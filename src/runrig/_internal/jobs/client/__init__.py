"""The queue's client side, which the commands and `runrig.jobs.Client` share.

Start with `queue.py`, which makes the calls, and `specs.py`, which makes a job's request. Output
comes from the agents through `reader.py`, and goes on to `logs.py` or `results/`. `archive.py`
packs what `--send` uploads.

A command that submits one task spends most of its time importing, so these modules import the
standard library's cheap parts at the top, and all else where it is used.
"""
