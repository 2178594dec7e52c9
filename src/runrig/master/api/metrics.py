"""The master's metrics, under Mesos's names."""

from runrig.master.api.accounts import role_views
from runrig.master.core.cluster import Cluster
from runrig.wire.states import TERMINAL_TASK_STATES

_TASK_STATES = (
    "TASK_STAGING",
    "TASK_STARTING",
    "TASK_RUNNING",
    "TASK_KILLING",
    *sorted(TERMINAL_TASK_STATES),
)
_COUNTERS = (
    "tasks_preempted",
    "slave_registrations",
    "slave_reregistrations",
    "slave_removals",
    "slave_removals/reason_registered",
    "slave_removals/reason_unhealthy",
    "slave_removals/reason_unregistered",
)


def snapshot(cluster: Cluster, watchers: int) -> dict[str, float]:
    frameworks, agents = cluster.frameworks.values(), cluster.agents.values()
    subscribed = sum(framework.stream is not None for framework in frameworks)
    connected = sum(agent.link is not None for agent in agents)
    active = sum(map(cluster.is_active, agents))
    own: dict[str, float] = {
        "elected": 1,
        "uptime_secs": cluster.now - cluster.started_at,
        "outstanding_offers": len(cluster.allocator.offers),
        "operator_event_stream_subscribers": watchers,
        **dict.fromkeys(("frameworks_active", "frameworks_connected"), subscribed),
        **dict.fromkeys(
            ("frameworks_inactive", "frameworks_disconnected"), len(frameworks) - subscribed
        ),
        "slaves_active": active,
        "slaves_inactive": len(agents) - active,
        "slaves_connected": connected,
        "slaves_disconnected": len(agents) - connected,
        "slaves_unreachable": len(cluster.unreachable_agents),
        **{name: cluster.counters[name] for name in _COUNTERS},
        **{f"tasks_{state[5:].lower()}": cluster.task_states[state] for state in _TASK_STATES},
        "tasks_unreachable": sum(
            t.state == "TASK_UNREACHABLE" for f in frameworks for t in f.unreachable_tasks.values()
        ),
    }
    roles = cluster.allocator.ledger.roles
    allocator = _role_metrics(cluster)
    for name in ("cpus", "mem", "disk", "gpus"):
        total, allocated = (
            amounts.get(name, 0) / 1000 for amounts in (roles.capacity, roles.root.allocated)
        )
        own |= {f"{name}_total": total, f"{name}_used": allocated}
        own[f"{name}_percent"] = allocated / total if total else 0
        allocator[f"resources/{name}/total"] = total
        allocator[f"resources/{name}/offered_or_allocated"] = (
            allocated + roles.root.offered.get(name, 0) / 1000
        )
    return {
        **{f"master/{name}": float(value) for name, value in own.items()},
        **{f"allocator/mesos/{name}": value for name, value in allocator.items()},
    }


def _role_metrics(cluster: Cluster) -> dict[str, float]:
    metrics = {}
    for role in role_views(cluster):
        accounts = role.accounts
        for name in dict.fromkeys(name for amounts in accounts.values() for name in amounts):
            for account, amounts in accounts.items():
                metrics[f"roles/{role.name}/resources/{name}/{account}"] = (
                    amounts.get(name, 0) / 1000
                )
        for name in role.guarantees | role.limits:
            prefix = f"quota/roles/{role.name}/resources/{name}"
            offered_or_allocated = accounts["offered"].get(name, 0) + accounts["allocated"].get(
                name, 0
            )
            metrics[f"{prefix}/offered_or_allocated"] = offered_or_allocated / 1000
            metrics[f"{prefix}/consumed"] = accounts["consumed"].get(name, 0) / 1000
            for bound, amounts in (("guarantee", role.guarantees), ("limit", role.limits)):
                if name in amounts:
                    metrics[f"{prefix}/{bound}"] = amounts[name] / 1000
    return metrics
