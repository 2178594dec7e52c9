"""The commands of the job queue.

`submit.py` (with `job_file.py`), `control.py` and `output.py` hold the commands, and the rest is
what they share with `cli/run` and `cli/status.py`. Their job options come from
`jobs/options/table.py`. `submit` and `run` must start quickly, so costly imports are lazy.
"""
