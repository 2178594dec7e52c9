"""The commands of the job queue.

`submit.py` (with `job_file.py`), `control.py`, `status.py` and `output.py` hold the commands, and
`runrig run` is in `cli/run`. The rest is what they share. Their job options come from
`jobs/options/table.py`. `submit` and `run` must start quickly, so costly imports are lazy.
"""
