"""The agent: it runs tasks on one machine, and reports them to the master.

Start at `server`, which builds the parts. Imports point down this list:

    server, shell   start and stop; feed events to the core, and carry out its effects
    api             the HTTP routes; `state` makes the documents that they show
    containerizer   takes a launch through the isolators, and to the supervisor
    core            the synchronous state machine of tasks, executors and updates
    task_cluster    where a job's task finds the masters; `task_network` connects to its ports
    identity        which agent a work directory belongs to
    config          the flags
    isolators       limits, images, networks, GPUs, fetching, and care of the disk
    storage         sandboxes and persistent volumes
    host            the machine: its resources, users, systemd and other programs
"""
