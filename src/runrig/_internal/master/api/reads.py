"""The answers to the operator's GET calls. Each is a snapshot, which is encoded as it is read."""

from collections.abc import Callable

from msgspec.structs import asdict, replace

from runrig._internal.master.api import explain, shares, use
from runrig._internal.master.api.figures import RoleSnapshot, role_snapshots
from runrig._internal.master.core.state.agent_registry import AgentRecord, AgentState
from runrig._internal.master.core.state.records import Cordon, Executor, time_info
from runrig._internal.master.core.state.snapshots import AgentSnapshot, FrameworkSnapshot
from runrig._internal.master.core.views import AuthorizedCluster, ClusterView
from runrig._internal.resources import Quantities, quantities
from runrig._internal.server.api.documents import Document, Rows
from runrig.wire import mesos
from runrig.wire._redaction import without_secrets
from runrig.wire.master import Response
from runrig.wire.quota import QuotaInfo, QuotaStatus

_ROLE_RESOURCES = ("cpus", "mem", "disk", "gpus")


def state(view: AuthorizedCluster) -> Document:
    """Return the answer to GET_STATE, with which a stream of operator events also begins."""
    return {
        "get_tasks": _tasks(view),
        "get_executors": _executors(view),
        "get_frameworks": _frameworks(view),
        "get_agents": _agents(view),
    }


def _tasks(view: AuthorizedCluster) -> Document:
    return {name: Rows(tasks, without_secrets) for name, tasks in view.all_task_lists().items()}


def _executors(view: AuthorizedCluster) -> Document:
    executors = [e for framework in view.frameworks() for e in view.executors(framework)]
    return {"executors": Rows(executors, _executor)}


def _executor(executor: Executor) -> Response.GetExecutors.Executor:
    agent_id = mesos.AgentID(executor.agent.id)
    return Response.GetExecutors.Executor(without_secrets(executor.info), agent_id)


def _frameworks(view: AuthorizedCluster) -> Document:
    groups = {
        "frameworks": view.frameworks(),
        "completed_frameworks": view.completed_frameworks(),
    }
    return {
        name: Rows(
            [view.cluster.framework_snapshot(f) for f in group],
            FrameworkSnapshot.message,
            nested=True,
        )
        for name, group in groups.items()
    }


def _agents(view: AuthorizedCluster) -> Document:
    return {
        "agents": Rows(view.agents(), AgentSnapshot.message, render_json=_agent_in_json),
        "recovered_agents": Rows(list(view.cluster.recovered_agents().values()), view.agent_info),
    }


def _lost_agents(view: AuthorizedCluster) -> Document:
    cluster = view.cluster

    def render(entry: tuple[mesos.AgentInfo, AgentRecord, Cordon | None]) -> object:
        info, record, cordon = entry
        return Response.GetLostAgents.Agent(
            view.agent_info(info),
            time_info(record.since) if record.state is AgentState.UNREACHABLE else None,
            cordon is not None,
            cordon.drain if cordon else None,
            cordon.reason if cordon else None,
        )

    lost = [
        (info, cluster.agent_records[agent_id], cluster.cordons.get(agent_id))
        for agent_id, info in cluster.lost_agents().items()
    ]
    return {"agents": Rows(lost, render)}


class _AgentInfoInJson(mesos.AgentInfo, frozen=True):
    """An `AgentInfo` with a v0 field that Mesos's JSON has, although the v1 schema does not."""

    checkpoint: bool = False


def _agent_in_json(snapshot: AgentSnapshot) -> Response.GetAgents.Agent:
    return replace(
        snapshot.message(), agent_info=_AgentInfoInJson(**asdict(snapshot.info), checkpoint=True)
    )


def _operations(view: AuthorizedCluster) -> Document:
    agents = view.cluster.agents.values()
    messages = (o.message for agent in agents for o in agent.operations.values())
    return {"operations": Rows(list(filter(view.operation, messages)))}


def _role(role: RoleSnapshot) -> mesos.Role:
    offered_or_allocated = quantities.total(role.accounts["offered"], role.accounts["allocated"])
    shown = {name: n for name, n in offered_or_allocated.items() if name in _ROLE_RESOURCES}
    return mesos.Role(
        role.name, role.weight, tuple(map(mesos.FrameworkID, role.frameworks)), _scalars(shown)
    )


def _accounts(role: RoleSnapshot) -> Response.GetAccounts.Role:
    amounts = role.accounts | {"guarantees": role.guarantees, "limits": role.limits}
    scalars = {name: quantities.to_scalars(amount) for name, amount in amounts.items()}
    return Response.GetAccounts.Role(role.name, role.weight, **scalars)


def _all_accounts(view: AuthorizedCluster) -> Document:
    note = {} if view.cluster.settings.preemption.lends else {"lending_is_off": True}
    return {"roles": Rows(roles(view), _accounts), **note}


def weights(view: AuthorizedCluster) -> list[mesos.WeightInfo]:
    return [mesos.WeightInfo(weight, role) for role, weight in view.weights().items()]


def quota_status(view: AuthorizedCluster) -> QuotaStatus:
    """Return the quota that the caller may see, in the older form and the newer."""
    quotas = view.quotas().items()
    return QuotaStatus(
        tuple(
            QuotaInfo(role, guarantee=_scalars(quota.guarantees))
            for role, quota in quotas
            if quota.bears_on_sharing
        ),
        tuple(quota.to_wire(role) for role, quota in quotas),
    )


def _scalars(amounts: Quantities) -> tuple[mesos.Resource, ...]:
    scalars = quantities.to_scalars(amounts) or {}
    return tuple(mesos.Resource(name, "SCALAR", scalar=scalar) for name, scalar in scalars.items())


def _master(cluster: ClusterView) -> Document:
    return {
        "master_info": cluster.info,
        "start_time": cluster.started_at,
        "elected_time": cluster.started_at,
    }


def roles(view: AuthorizedCluster) -> list[RoleSnapshot]:
    return [snapshot for snapshot in role_snapshots(view.cluster) if view.role(snapshot.name)]


BY_CALL: dict[str, Callable[[AuthorizedCluster], Document]] = {
    "GET_STATE": state,
    "GET_TASKS": _tasks,
    "GET_EXECUTORS": _executors,
    "GET_FRAMEWORKS": _frameworks,
    "GET_AGENTS": _agents,
    "GET_OPERATIONS": _operations,
    "GET_MASTER": lambda view: _master(view.cluster),
    "GET_PREEMPTION": explain.preemption,
    "GET_ROLES": lambda view: {"roles": Rows(roles(view), _role)},
    "GET_ACCOUNTS": _all_accounts,
    "GET_LOST_AGENTS": _lost_agents,
    "GET_SHARES": shares.shares,
    "GET_USE": use.answer,
    "GET_WEIGHTS": lambda view: {"weight_infos": Rows(weights(view))},
    "GET_QUOTA": lambda view: {"status": quota_status(view)},
    "GET_MAINTENANCE_SCHEDULE": lambda view: {"schedule": view.maintenance_schedule()},
    "GET_MAINTENANCE_STATUS": lambda view: {"status": view.maintenance_status()},
}
