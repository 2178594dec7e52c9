"""The agent's decisions. Nothing here reads a clock, a socket, a disk or a global random source.

Start with `agent`, the one entrance, which takes `events` and returns `effects`.

    framework     frameworks, executors and tasks; `launcher` makes them
    container     what every container has; `operator_containers` are those with no task
    exec_session  the container of a `runrig exec`
    executors/    the kinds of executor, and the rules for the tasks of jobs
    operations    reservations and volumes
    lease         for how long the tasks of jobs may run without word from a master
    checkpoints   keeping `stored_state` up to date; `recovery` picks up from it
"""
