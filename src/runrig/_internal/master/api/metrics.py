"""The master's metrics, under Mesos's names."""

import itertools
import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from runrig._internal.master.api import use
from runrig._internal.master.api.figures import role_snapshots
from runrig._internal.master.core.state.agent_registry import AgentState
from runrig._internal.master.core.state.records import Framework
from runrig._internal.master.core.views import ClusterView
from runrig.wire import mesos, scheduler
from runrig.wire.states import TERMINAL_TASK_STATES

LIVE_TASK_STATES = ("TASK_STAGING", "TASK_STARTING", "TASK_RUNNING", "TASK_KILLING")
_TASK_STATES = (*LIVE_TASK_STATES, *sorted(TERMINAL_TASK_STATES))
_MOST_FRAMEWORKS = 200  # Each has some 60 metrics, and the master stands still to gather them.
_COUNTERS = (
    "tasks_preempted",
    "tasks_ended_for_idle_gpus",
    "slave_registrations",
    "slave_reregistrations",
    "slave_removals",
    "slave_removals/reason_registered",
    "slave_removals/reason_unhealthy",
    "slave_removals/reason_unregistered",
)


def snapshot(cluster: ClusterView) -> dict[str, float]:
    """Return the answer to /metrics/snapshot."""
    frameworks, agents = cluster.frameworks.values(), cluster.agents.values()
    subscribed = sum(framework.session is not None for framework in frameworks)
    connected = len(cluster.agents_in(AgentState.CONNECTED))
    active = sum(map(cluster.is_active, agents))
    own: dict[str, float] = {
        "elected": 1,
        "uptime_secs": cluster.now - cluster.started_at,
        "outstanding_offers": len(cluster.offers),
        "operator_event_stream_subscribers": cluster.watcher_count,
        **dict.fromkeys(("frameworks_active", "frameworks_connected"), subscribed),
        **dict.fromkeys(
            ("frameworks_inactive", "frameworks_disconnected"), len(frameworks) - subscribed
        ),
        "slaves_active": active,
        "slaves_inactive": len(agents) - active,
        "slaves_connected": connected,
        "slaves_disconnected": len(agents) - connected,
        "slaves_unreachable": len(cluster.agents_in(AgentState.UNREACHABLE)),
        **{name: cluster.stats.counters[name] for name in _COUNTERS},
        **{
            f"tasks_{state[5:].lower()}": cluster.stats.task_states[state] for state in _TASK_STATES
        },
        "tasks_unreachable": sum(
            t.state == "TASK_UNREACHABLE" for f in frameworks for t in f.unreachable_tasks.values()
        ),
    }
    if cluster.settings.publish_per_framework_metrics:
        for framework in itertools.islice(frameworks, _MOST_FRAMEWORKS):
            own |= _framework_metrics(cluster, framework)
    roles = cluster.ledger.roles
    own |= use.by_role(cluster)[roles.root].metrics
    own["tasks_with_idle_gpus"] = len(cluster.idle_gpu_tasks)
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


def _framework_metrics(cluster: ClusterView, framework: Framework) -> dict[str, float]:
    stats = framework.stats
    metrics: dict[str, float] = {"subscribed": framework.session is not None}
    for group, counts, kinds in (
        ("calls", stats.calls, scheduler.CallType),
        ("events", stats.events, scheduler.EventType),
        ("operations", stats.operations, mesos.OperationType),
    ):
        metrics[group] = sum(counts.values())
        metrics |= _each(
            group, counts, [kind for kind in get_args(get_args(kinds)[0]) if kind != "UNKNOWN"]
        )
    metrics |= _each("offers", stats.offers, stats.offers)
    metrics |= _each("tasks/active", stats.task_states, LIVE_TASK_STATES)
    metrics["tasks/active/task_unreachable"] = len(framework.unreachable_tasks)
    metrics |= _each("tasks/terminal", stats.task_states, sorted(TERMINAL_TASK_STATES))
    for role, framework_role in cluster.subscribed_roles(framework).items():
        metrics[f"roles/{role}/suppressed"] = framework_role.suppressed
    prefix = f"frameworks/{urllib.parse.quote(framework.info.name, safe='')}/{framework.id}"
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def _each(group: str, counts: Mapping[Any, int], kinds: Iterable[str]) -> dict[str, float]:
    """Return a metric for each of `kinds`, with 0 where nothing was counted."""
    return {f"{group}/{kind.lower()}": counts.get(kind, 0) for kind in kinds}


def _role_metrics(cluster: ClusterView) -> dict[str, float]:
    metrics = {}
    for role in role_snapshots(cluster):
        accounts = role.accounts
        for name in dict.fromkeys(name for amounts in accounts.values() for name in amounts):
            for account, amounts in accounts.items():
                metrics[f"roles/{role.name}/resources/{name}/{account}"] = (
                    amounts.get(name, 0) / 1000
                )
        for name in role.guarantees | role.limits:
            prefix = f"quota/roles/{role.name}/resources/{name}"
            offered, allocated = accounts["offered"], accounts["allocated"]
            offered_or_allocated = offered.get(name, 0) + allocated.get(name, 0)
            metrics[f"{prefix}/offered_or_allocated"] = offered_or_allocated / 1000
            metrics[f"{prefix}/consumed"] = accounts["consumed"].get(name, 0) / 1000
            for bound, amounts in (("guarantee", role.guarantees), ("limit", role.limits)):
                if name in amounts:
                    metrics[f"{prefix}/{bound}"] = amounts[name] / 1000
    return metrics
