"""What becomes of attempts, tasks and jobs once they are queued.

Follow a task's end: `status_updates.py` takes the status, `outcomes.py` reads it, `attempts.py`
decides on a retry, and `lifecycle.py` ends the job and releases those that wait for it, as
`dependencies.py` allows.
"""
