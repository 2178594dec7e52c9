"""The program that starts, signals and reaps an agent's processes, and outlives the agent.

Start with `messages`, which declares all that it is told and tells, and then `main`.

    main        the event loop, and the connection to the agent
    containers  the table of containers: what each order does, and reaping
    container   one container's processes; `job_task` adds the rules for a task of a job
    journal     what the next supervisor needs, if this one is killed
    start/      from a fork to the container's program
    output/     copying the output of jobs' tasks to files
    linux/      system calls and /proc, which the agent uses too

A fork costs in proportion to the memory that a process has, and to how much of it both halves then
touch. So it runs under `python -I -S`, and this package imports only a little of the standard
library: not even `typing` or `dataclasses`, which is why modules define their own `TYPE_CHECKING`.
It imports nothing late, since an upgrade may have replaced the files by then.
"""
