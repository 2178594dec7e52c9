"""The answers to the operator's GET calls. Each is a snapshot, which is encoded as it is read."""

from collections.abc import Callable

from msgspec.structs import asdict, replace

from runrig._internal.master.api import explain
from runrig._internal.master.api.accounts import RoleView, role_views
from runrig._internal.master.authorized_view import AuthorizedCluster
from runrig._internal.master.core import absent_agents, maintenance
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.records import Executor, Hold, time_info
from runrig._internal.master.core.views import AgentView, FrameworkView
from runrig._internal.resources import Quantities, quantities
from runrig._internal.scheduling.roles import Quota
from runrig._internal.server.api.documents import Document, Rows
from runrig.wire import mesos
from runrig.wire._redaction import without_secrets
from runrig.wire.maintenance import ClusterStatus, Schedule
from runrig.wire.master import Response
from runrig.wire.quota import QuotaConfig, QuotaInfo, QuotaStatus

_ROLE_RESOURCES = ("cpus", "mem", "disk", "gpus")


def state(sight: AuthorizedCluster) -> Document:
    return {
        "get_tasks": _tasks(sight),
        "get_executors": _executors(sight),
        "get_frameworks": _frameworks(sight),
        "get_agents": _agents(sight),
    }


def _tasks(sight: AuthorizedCluster) -> Document:
    return {name: Rows(tasks, without_secrets) for name, tasks in sight.all_task_lists().items()}


def _executors(sight: AuthorizedCluster) -> Document:
    executors = [e for framework in sight.frameworks() for e in sight.executors(framework)]
    return {"executors": Rows(executors, _executor)}


def _executor(executor: Executor) -> Response.GetExecutors.Executor:
    agent_id = mesos.AgentID(executor.agent.id)
    return Response.GetExecutors.Executor(without_secrets(executor.info), agent_id)


def _frameworks(sight: AuthorizedCluster) -> Document:
    groups = {
        "frameworks": sight.frameworks(),
        "completed_frameworks": sight.completed_frameworks(),
    }
    return {
        name: Rows(
            [FrameworkView.of(sight.cluster, f) for f in group], FrameworkView.message, nested=True
        )
        for name, group in groups.items()
    }


def _agents(sight: AuthorizedCluster) -> Document:
    return {
        "agents": Rows(sight.agents(), AgentView.message, render_json=_agent_in_json),
        "recovered_agents": Rows(list(sight.cluster.expected_agents.values()), sight.agent_info),
    }


def _lost_agents(sight: AuthorizedCluster) -> Document:
    cluster = sight.cluster

    def render(entry: tuple[mesos.AgentInfo, float | None, Hold | None]) -> object:
        info, since, hold = entry
        return Response.GetLostAgents.Agent(
            sight.agent_info(info),
            time_info(since) if since else None,
            hold is not None,
            hold.drain if hold else None,
            hold.reason if hold else None,
        )

    lost = [
        (info, cluster.unreachable_agents.get(agent_id), cluster.holds.get(agent_id))
        for agent_id, info in absent_agents.lost(cluster).items()
    ]
    return {"agents": Rows(lost, render)}


class _AgentInfoInJson(mesos.AgentInfo, frozen=True):
    """Mesos's JSON has this field of the v0 message, although the v1 schema does not."""

    checkpoint: bool = False


def _agent_in_json(view: AgentView) -> Response.GetAgents.Agent:
    return replace(
        view.message(), agent_info=_AgentInfoInJson(**asdict(view.info), checkpoint=True)
    )


def _operations(sight: AuthorizedCluster) -> Document:
    agents = sight.cluster.agents.values()
    messages = (o.message for agent in agents for o in agent.operations.values())
    return {"operations": Rows(list(filter(sight.operation, messages)))}


def _role(role: RoleView) -> mesos.Role:
    offered_or_allocated = quantities.total(role.accounts["offered"], role.accounts["allocated"])
    shown = {name: n for name, n in offered_or_allocated.items() if name in _ROLE_RESOURCES}
    return mesos.Role(
        role.name, role.weight, tuple(map(mesos.FrameworkID, role.frameworks)), _scalars(shown)
    )


def _accounts(role: RoleView) -> Response.GetAccounts.Role:
    amounts = role.accounts | {"guarantees": role.guarantees, "limits": role.limits}
    scalars = {name: quantities.to_scalars(amount) for name, amount in amounts.items()}
    return Response.GetAccounts.Role(role.name, role.weight, **scalars)


def _all_accounts(sight: AuthorizedCluster) -> Document:
    note = {} if sight.cluster.preemptor.settings.lends else {"lending_is_off": True}
    return {"roles": Rows(roles(sight), _accounts), **note}


def weights(sight: AuthorizedCluster) -> list[mesos.WeightInfo]:
    return [
        mesos.WeightInfo(weight, role)
        for role, weight in sight.cluster.allocator.ledger.roles.weights.items()
        if sight.role(role)
    ]


def quota_status(sight: AuthorizedCluster) -> QuotaStatus:
    every = sight.cluster.allocator.ledger.roles.quotas.items()
    quotas = [(role, quota) for role, quota in every if sight.caller.may("get_quotas", role)]
    return QuotaStatus(
        tuple(
            QuotaInfo(role, guarantee=_scalars(quota.guarantees))
            for role, quota in quotas
            if quota.bears_on_sharing
        ),
        tuple(_quota_config(role, quota) for role, quota in quotas),
    )


def _quota_config(role: str, quota: Quota) -> QuotaConfig:
    guarantees, limits = map(quantities.to_scalars, (quota.guarantees, quota.limits))
    settings = (quota.preemptible, quota.grace_seconds, quota.min_run_seconds, quota.keep)
    return QuotaConfig(role, guarantees, limits, *settings)


def _scalars(amounts: Quantities) -> tuple[mesos.Resource, ...]:
    scalars = quantities.to_scalars(amounts) or {}
    return tuple(mesos.Resource(name, "SCALAR", scalar=scalar) for name, scalar in scalars.items())


def _master(cluster: Cluster) -> Document:
    return {
        "master_info": cluster.info,
        "start_time": cluster.started_at,
        "elected_time": cluster.started_at,
    }


def roles(sight: AuthorizedCluster) -> list[RoleView]:
    return [view for view in role_views(sight.cluster) if sight.role(view.name)]


def schedule(sight: AuthorizedCluster) -> Schedule:
    allowed = sight.caller.may("get_maintenance_schedules")
    return sight.cluster.maintenance.schedule if allowed else Schedule()


def maintenance_status(sight: AuthorizedCluster) -> ClusterStatus:
    allowed = sight.caller.may("get_maintenance_statuses")
    return maintenance.status(sight.cluster) if allowed else ClusterStatus()


BY_CALL: dict[str, Callable[[AuthorizedCluster], Document]] = {
    "GET_STATE": state,
    "GET_TASKS": _tasks,
    "GET_EXECUTORS": _executors,
    "GET_FRAMEWORKS": _frameworks,
    "GET_AGENTS": _agents,
    "GET_OPERATIONS": _operations,
    "GET_MASTER": lambda sight: _master(sight.cluster),
    "GET_PREEMPTION": explain.preemption,
    "GET_ROLES": lambda sight: {"roles": Rows(roles(sight), _role)},
    "GET_ACCOUNTS": _all_accounts,
    "GET_LOST_AGENTS": _lost_agents,
    "GET_WEIGHTS": lambda sight: {"weight_infos": Rows(weights(sight))},
    "GET_QUOTA": lambda sight: {"status": quota_status(sight)},
    "GET_MAINTENANCE_SCHEDULE": lambda sight: {"schedule": schedule(sight)},
    "GET_MAINTENANCE_STATUS": lambda sight: {"status": maintenance_status(sight)},
}
