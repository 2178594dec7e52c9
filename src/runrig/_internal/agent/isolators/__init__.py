"""The isolators: the steps between a launch and its process, and their undoing afterwards.

As in Mesos, each looks after one concern. Start at `interface`, for what an isolator is, and at
`factory`, for which there are and in what order. `pipeline` takes each launch through them.

    fetcher          downloads into the sandbox
    disk             quotas, the cap on logs, garbage collection, and the guard against a full disk
    job_inputs       other tasks' results, copied to `$RUNRIG_IN`
    job_output       what a job's task leaves in its sandbox
    images           Docker and OCI images
    runtime          volumes, namespaces and privileges, and runc, which applies them
    network          CNI networks
    taken_ports      keeps jobs off the ports that other programs use
    gpus             NVIDIA GPUs
    cgroups          limits, statistics and a sure kill
    memory_watcher   a limit on memory where no cgroup gives one
"""
