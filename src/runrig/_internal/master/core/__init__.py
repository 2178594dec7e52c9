"""All that the master decides, with no clock, socket, disk or global random source.

Start at `master.Master`, the only entrance. Outside code may also use `effects` (what comes out),
`settings`, `views` (what can be read) and the records that views show.

Behind the entrance, each piece of state has one owner, which alone changes it and is handed the
owners that it needs. `cluster.Cluster` wires them together, in layers:

    agents/       an agent's admission, liveness and removal; drains and maintenance
    frameworks/   a framework's subscription and calls
    work/         offers, launches, tasks, operations, preemption, quota
    state/        the records, the registries of agents and frameworks, what is on disk

A change that must outlive the master is applied only once it is on disk: see `Context.commit`.
"""
