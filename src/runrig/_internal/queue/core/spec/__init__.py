"""From a job's options to what an agent runs.

`building.py` makes the stored `JobSpec`, `sweeps.py` gives each task its command, and
`task_info.py` makes an attempt's TaskInfo. The options are declared in `jobs/options/table.py`.
"""
