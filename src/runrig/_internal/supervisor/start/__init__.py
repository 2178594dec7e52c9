"""From a fork to a container's program.

`spares` forks children ahead of need, and hands one its `StartContainer`. All the rest runs in that
child, starting in `child`: `job_setup` and `programs` for a task of a job, `keeper` and `mounts`
for a container under runc, and `exec_session` for a `runrig exec`.
"""
