"""Each workload drives a cluster whose master is up, and returns sizes, metrics and CPU use."""

from collections.abc import Awaitable, Callable

from benchmarks.cluster import Cluster
from benchmarks.wire import Json
from benchmarks.workloads import churn, crowd, page, register, spawn, state, tenfold, wake

Workload = Callable[[Cluster], Awaitable[Json]]

WORKLOADS: dict[str, Workload] = {
    "churn": churn.run,
    "wake": wake.run,
    "crowd": crowd.run,
    "state": state.run,
    "register": register.run,
    "spawn": spawn.run,
    "spawn-checkpointed": lambda cluster: spawn.run(cluster, checkpoint=True),
    "page": page.run,
    "tenfold": tenfold.run,
}
