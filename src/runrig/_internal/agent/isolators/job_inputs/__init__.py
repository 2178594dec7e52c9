"""`$RUNRIG_IN`: copying other tasks' results into a sandbox, before its task starts.

The agent reads them as `runrig get` does, through the master and with the task's own credential.
Start at `isolator`, which decides how long to try. `download` makes each try, and `draft` writes
the files. `job_output` deletes the copy when the task ends.
"""
