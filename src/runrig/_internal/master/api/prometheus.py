"""The master's metrics for Prometheus. No label names a task, a framework or an agent."""

from collections.abc import Callable, Iterator, Sequence

from runrig._internal.base.histogram import Histogram
from runrig._internal.master.api import figures, use
from runrig._internal.master.api.metrics import LIVE_TASK_STATES
from runrig._internal.master.core.state.agent_registry import AgentState
from runrig._internal.master.core.views import ClusterView
from runrig._internal.resources import Quantities
from runrig._internal.scheduling.roles import Role
from runrig._internal.server.api.prometheus import (
    Family,
    Labels,
    by,
    counter,
    gauge,
    histogram,
    use_families,
)
from runrig.wire.states import TERMINAL_TASK_STATES

MOST_ROLES = 100
_ACCOUNTS = {
    "offered": "In an outstanding offer",
    "allocated": "Held by a task or an executor",
    "reserved": "Reserved, whether offered, allocated or neither",
    "consumed": "Allocated or reserved, each unit once",
}
_UNITS = "mem and disk in MiB."


def families(cluster: ClusterView | None, offer_latency: Histogram) -> Iterator[Family]:
    """Yield the master's metrics. A standby has no `cluster`, and says only that it stands by."""
    yield gauge("leader", "1 while this master leads, and 0 while it stands by.", bool(cluster))
    if cluster:
        yield from _members(cluster)
        yield from _accounts(cluster)
        yield from _offers(cluster)
        yield from _preemption(cluster)
        yield histogram(
            "offer_latency_seconds",
            "From an event until the offers that it led to were sent.",
            offer_latency,
        )


def _members(cluster: ClusterView) -> Iterator[Family]:
    """Yield the counts of agents, frameworks and tasks."""
    away = len(cluster.agents_in(AgentState.DISCONNECTED))
    held = sum([cluster.agents[i].link is not None for i in cluster.cordons if i in cluster.agents])
    agents = {
        "active": len(cluster.agents) - away - held,
        "deactivated": held,
        "disconnected": away + len(cluster.agents_in(AgentState.RECOVERED)),
        "unreachable": len(cluster.agents_in(AgentState.UNREACHABLE)),
    }
    yield gauge("agents", "Agents in each state.", by("state", agents))
    connected = sum([framework.session is not None for framework in cluster.frameworks.values()])
    frameworks = {"connected": connected, "disconnected": len(cluster.frameworks) - connected}
    yield gauge("frameworks", "Frameworks in each state.", by("state", frameworks))
    live, ended = (
        by("state", {state[5:].lower(): cluster.stats.task_states[state] for state in states})
        for states in (LIVE_TASK_STATES, sorted(TERMINAL_TASK_STATES))
    )
    yield gauge("tasks", "Tasks that have not ended.", live)
    yield counter("tasks_ended", "Tasks that have ended.", ended)


def _accounts(cluster: ClusterView) -> Iterator[Family]:
    """Yield the amounts of resources: for the cluster, and for the roles that matter most."""
    tree, names = cluster.ledger.roles, figures.resource_names(cluster)
    waiting = figures.waiting_by_role(cluster)
    candidates = sorted(tree.by_name.values(), key=lambda role: role not in waiting)
    roles = figures.largest(cluster, candidates, MOST_ROLES)

    def whole(amounts: Quantities) -> list[tuple[Labels, float]]:
        return by("resource", {name: amounts.get(name, 0) / 1000 for name in names})

    def per_role(read: Callable[[Role], Quantities]) -> Iterator[tuple[Labels, float]]:
        for role in roles:
            for name, amount in read(role).items():
                if name in names:
                    yield {"role": role.name, "resource": name}, amount / 1000

    def with_zeros(account: str) -> Callable[[Role], Quantities]:
        return lambda role: dict.fromkeys(names, 0) | getattr(role, account)

    def demand_of(role: Role) -> Quantities:
        return dict.fromkeys(names, 0) | (waiting[role].amounts if role in waiting else {})

    yield gauge("capacity", f"What all agents have; {_UNITS}", whole(tree.capacity))
    for account, meaning in _ACCOUNTS.items():
        yield gauge(account, f"{meaning}; {_UNITS}", whole(getattr(tree.root, account)))
        yield gauge(f"role_{account}", f"{meaning}; {_UNITS}", per_role(with_zeros(account)))
    yield gauge("demand", f"Requested and not launched; {_UNITS}", whole(demand_of(tree.root)))
    yield gauge("role_demand", f"Requested and not launched; {_UNITS}", per_role(demand_of))
    yield gauge("role_guarantee", f"Its guarantee; {_UNITS}", per_role(lambda r: r.guarantees))
    yield gauge("role_limit", f"Its limit; {_UNITS}", per_role(lambda role: role.limits))
    yield gauge(
        "role_longest_wait_seconds",
        "How long the oldest request has found no room.",
        by("role", {r.name: cluster.now - waiting[r].since if r in waiting else 0 for r in roles}),
    )
    yield gauge("waiting_tasks", "Tasks requested and not launched.", waiting[tree.root].units)
    yield gauge("roles_omitted", "Roles that have no series.", len(tree.by_name) - len(roles))
    yield from _use(cluster, roles)


def _use(cluster: ClusterView, roles: Sequence[Role]) -> Iterator[Family]:
    """Yield what tasks really use. What no agent has measured has no series."""
    sums, idle, root = (
        use.by_role(cluster),
        use.idle_gpus_by_role(cluster),
        cluster.ledger.roles.root,
    )
    for prefix, labelled in (("", {root: {}}), ("role_", {r: {"role": r.name} for r in roles})):
        yield from use_families(prefix, [(labels, sums[r]) for r, labels in labelled.items()])
        yield gauge(
            f"{prefix}idle_gpus",
            "GPUs of the tasks that are flagged for leaving them unused.",
            [(labels, idle[role]) for role, labels in labelled.items()],
        )
    yield counter(
        "idle_gpu_kills",
        "Tasks ended by an --idle-gpu-limit.",
        cluster.stats.counters["tasks_ended_for_idle_gpus"],
    )


def _offers(cluster: ClusterView) -> Iterator[Family]:
    stats, hoarders = cluster.stats, {each.framework_id for each in figures.hoarders(cluster)}
    yield gauge("offers_outstanding", "Offers that await an answer.", len(cluster.offers))
    yield counter("offers_sent", "Offers made to frameworks.", stats.offers_sent)
    yield gauge("hoarding_frameworks", "Frameworks that leave offers unanswered.", len(hoarders))
    yield histogram("offer_answer_seconds", "From an offer to its answer.", stats.offer_answers)
    yield histogram(
        "request_wait_seconds",
        "How long a request had found no room when it was offered some.",
        cluster.request_waits,
    )


def _preemption(cluster: ClusterView) -> Iterator[Family]:
    lost = {n: cluster.stats.work_lost.get(n, 0) for n in figures.resource_names(cluster)}
    yield gauge("preemption_victims", "Tasks that are asked for.", len(cluster.evictions()))
    yield counter(
        "preemptions", "Tasks killed for a claim.", cluster.stats.counters["tasks_preempted"]
    )
    yield counter(
        "preemption_lost_seconds",
        "What those tasks held, times how long they had run.",
        by("resource", lost),
    )
