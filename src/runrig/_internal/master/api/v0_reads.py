"""The documents of the v0 endpoints that describe the cluster."""

import heapq
import itertools
import math
import operator
from collections import Counter, defaultdict

from runrig._internal.base.errors import Refusal
from runrig._internal.master.api import v0_models
from runrig._internal.master.core.state.agent_registry import AgentState
from runrig._internal.master.core.state.snapshots import AgentSnapshot, FrameworkSnapshot
from runrig._internal.master.core.views import AuthorizedCluster, ClusterView
from runrig._internal.server.api import v0_models as shared_models
from runrig._internal.server.api.documents import Document, Rows, in_batches
from runrig.wire import MESOS_VERSION, mesos

_DEFAULT_TASK_LIMIT = 100
_SUMMARY_STATES = tuple(
    f"TASK_{state}"
    for state in (
        "STAGING",
        "STARTING",
        "RUNNING",
        "KILLING",
        "FINISHED",
        "KILLED",
        "FAILED",
        "LOST",
        "ERROR",
        "UNREACHABLE",
    )
)


def state(view: AuthorizedCluster, flags: dict[str, str]) -> Document:
    """Return /state."""
    cluster, info, snapshots = view.cluster, view.cluster.info, view.agents()
    active = sum(snapshot.active for snapshot in snapshots)
    leader = {"id": info.id, "pid": info.pid, "port": info.port, "hostname": info.hostname}
    domain = {"domain": info.domain} if info.domain else {}
    return {
        "version": MESOS_VERSION,
        "start_time": cluster.started_at,
        "elected_time": cluster.started_at,
        "id": info.id,
        "pid": info.pid,
        **_identity(cluster),
        **domain,
        "capabilities": [capability.type for capability in info.capabilities],
        "activated_slaves": active,
        "deactivated_slaves": len(snapshots) - active,
        "unreachable_slaves": len(cluster.agents_in(AgentState.UNREACHABLE)),
        "leader": info.pid,
        "leader_info": leader | domain,
        **({"flags": flags} if view.shows_flags() else {}),
        "slaves": Rows(snapshots, v0_models.agent),
        "recovered_slaves": Rows(list(cluster.recovered_agents().values()), v0_models.agent_info),
        **frameworks(view, None),
        "orphan_tasks": [],
    }


def _identity(cluster: ClusterView) -> Document:
    name = {"cluster": cluster.settings.cluster} if cluster.settings.cluster else {}
    return {"hostname": cluster.info.hostname} | name


def frameworks(view: AuthorizedCluster, only: str | None) -> Document:
    """Return /frameworks, or of it `only` the framework with that id."""
    groups = {
        "frameworks": view.frameworks(),
        "completed_frameworks": view.completed_frameworks(),
    }
    document: Document = {"unregistered_frameworks": []}
    for name, group in groups.items():
        snapshots = [v0_models.framework_snapshot(view, f) for f in group if only in (None, f.id)]
        document[name] = Rows(snapshots, operator.call, nested=True)
    return document


def agents(view: AuthorizedCluster, only: str | None) -> Document:
    """Return /slaves, or of it `only` the agent with that id."""
    cluster, snapshots = view.cluster, view.agents(only)
    expected = [info for name, info in cluster.recovered_agents().items() if only in (None, name)]
    return {
        "slaves": Rows(snapshots, v0_models.agent_in_full),
        "recovered_slaves": Rows(expected, v0_models.agent_info),
    }


async def summary(view: AuthorizedCluster) -> Document:
    """Return /state-summary."""
    cluster, agent_snapshots = view.cluster, view.agents()
    framework_snapshots = [cluster.framework_snapshot(f) for f in view.frameworks()]
    # Both by agent id and by framework id: the tasks' states, and the ids at their other end.
    states: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    partners: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    present = set(cluster.frameworks)
    async for part in in_batches(itertools.chain(*view.all_task_lists().values())):
        for task in [task for task in part if task.framework_id.value in present]:
            agent_id, framework_id = task.agent_id.value, task.framework_id.value
            states["agent", agent_id][task.state] += 1
            states["framework", framework_id][task.state] += 1
            partners["agent", agent_id][framework_id] = None
            partners["framework", framework_id][agent_id] = None

    def counts(end: tuple[str, str], field: str) -> Document:
        return {state: states[end][state] for state in _SUMMARY_STATES} | {
            field: list(partners[end])
        }

    def agent(snapshot: AgentSnapshot) -> Document:
        return v0_models.agent(snapshot) | counts(("agent", snapshot.agent.id), "framework_ids")

    def framework(snapshot: FrameworkSnapshot) -> Document:
        return v0_models.framework_summary(snapshot) | counts(
            ("framework", snapshot.framework.id), "slave_ids"
        )

    return _identity(cluster) | {
        "slaves": Rows(agent_snapshots, agent),
        "frameworks": Rows(framework_snapshots, framework, nested=True),
    }


async def tasks(view: AuthorizedCluster, query: dict[str, str]) -> Document:
    """Return /tasks: newest first, unless `order` is asc. A negative `limit` means all."""
    limit = _integer(query, "limit", _DEFAULT_TASK_LIMIT)
    offset = max(0, _integer(query, "offset", 0))
    newest_first = query.get("order") != "asc"
    framework_id, task_id = query.get("framework_id"), query.get("task_id")
    runs = []
    async for part in in_batches(itertools.chain(*view.all_task_lists().values())):
        wanted = [
            t
            for t in part
            if framework_id in (None, t.framework_id.value) and task_id in (None, t.task_id.value)
        ]
        runs.append(sorted(wanted, key=_started_at, reverse=newest_first))
    merged = heapq.merge(*runs, key=_started_at, reverse=newest_first)
    page = itertools.islice(merged, offset, None if limit < 0 else offset + limit)
    return {
        "tasks": Rows(
            [task async for part in in_batches(page) for task in part], shared_models.task
        )
    }


def _started_at(task: mesos.Task) -> float:
    return (task.statuses[0].timestamp or 0) if task.statuses else -math.inf


def _integer(query: dict[str, str], name: str, default: int) -> int:
    try:
        return min(int(query.get(name, default)), 2**31)
    except ValueError:
        raise Refusal(f"{name} must be a whole number, not {query[name][:40]!r}") from None
