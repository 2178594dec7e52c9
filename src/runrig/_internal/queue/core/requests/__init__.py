"""What users ask of the queue. `queue/routes.py` has the route for each.

`submissions.py`, `control.py` and `retention.py` change jobs, through `JobQueue`. `views.py` and
`why.py` only read, and `lookup.py` finds the job that a request names. `outlines.py` has what users
see of one another's jobs.
"""
