"""The answers to the operator's GET calls. Each is a snapshot, which is encoded as it is read."""

from collections.abc import Callable

from msgspec.structs import asdict, replace

from runrig.allocation.roles import Quota
from runrig.master.api import explain
from runrig.master.api.accounts import RoleView, role_views
from runrig.master.core import maintenance
from runrig.master.core.cluster import Cluster
from runrig.master.core.views import AgentView, FrameworkView
from runrig.resources import Quantities, quantities
from runrig.server.documents import Document, Rows
from runrig.wire import mesos
from runrig.wire.master import Response
from runrig.wire.quota import QuotaConfig, QuotaInfo, QuotaStatus

_ROLE_RESOURCES = ("cpus", "mem", "disk", "gpus")


def state(cluster: Cluster) -> Document:
    return {
        "get_tasks": _tasks(cluster),
        "get_executors": _executors(cluster),
        "get_frameworks": _frameworks(cluster),
        "get_agents": _agents(cluster),
    }


def task_lists(cluster: Cluster) -> dict[str, list[mesos.Task]]:
    frameworks = [*cluster.frameworks.values(), *cluster.completed_frameworks]
    return {
        "tasks": [task.message for framework in frameworks for task in framework.tasks.values()],
        "unreachable_tasks": [task for f in frameworks for task in f.unreachable_tasks.values()],
        "completed_tasks": [task for framework in frameworks for task in framework.completed_tasks],
    }


def _tasks(cluster: Cluster) -> Document:
    return {name: Rows(tasks) for name, tasks in task_lists(cluster).items()}


def _executors(cluster: Cluster) -> Document:
    executors = [e for framework in cluster.frameworks.values() for e in framework.executors]
    return {
        "executors": Rows(
            executors, lambda e: Response.GetExecutors.Executor(e.info, mesos.AgentID(e.agent.id))
        )
    }


def _frameworks(cluster: Cluster) -> Document:
    groups = {
        "frameworks": cluster.frameworks.values(),
        "completed_frameworks": cluster.completed_frameworks,
    }
    return {
        name: Rows(
            [FrameworkView.of(cluster, f) for f in group], FrameworkView.message, nested=True
        )
        for name, group in groups.items()
    }


def _agents(cluster: Cluster) -> Document:
    views = [AgentView.of(cluster, agent) for agent in cluster.agents.values()]
    return {
        "agents": Rows(views, AgentView.message, render_json=_agent_in_json),
        "recovered_agents": Rows(list(cluster.expected_agents.values())),
    }


class _AgentInfoInJson(mesos.AgentInfo, frozen=True):
    """Mesos's JSON has this field of the v0 message, although the v1 schema does not."""

    checkpoint: bool = False


def _agent_in_json(view: AgentView) -> Response.GetAgents.Agent:
    return replace(
        view.message(), agent_info=_AgentInfoInJson(**asdict(view.info), checkpoint=True)
    )


def _operations(cluster: Cluster) -> Document:
    return {
        "operations": Rows(
            [o.message for agent in cluster.agents.values() for o in agent.operations.values()]
        )
    }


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


def weights(cluster: Cluster) -> list[mesos.WeightInfo]:
    return [
        mesos.WeightInfo(weight, role)
        for role, weight in cluster.allocator.ledger.roles.weights.items()
    ]


def quota_status(cluster: Cluster) -> QuotaStatus:
    quotas = cluster.allocator.ledger.roles.quotas.items()
    return QuotaStatus(
        tuple(QuotaInfo(role, guarantee=_scalars(quota.guarantees)) for role, quota in quotas),
        tuple(_quota_config(role, quota) for role, quota in quotas),
    )


def _quota_config(role: str, quota: Quota) -> QuotaConfig:
    guarantees, limits = (
        quantities.to_scalars(quota.guarantees),
        quantities.to_scalars(quota.limits),
    )
    return QuotaConfig(
        role, guarantees, limits, quota.preemptible, quota.grace_seconds, quota.min_run_seconds
    )


def _scalars(amounts: Quantities) -> tuple[mesos.Resource, ...]:
    scalars = quantities.to_scalars(amounts) or {}
    return tuple(mesos.Resource(name, "SCALAR", scalar=scalar) for name, scalar in scalars.items())


def _master(cluster: Cluster) -> Document:
    return {
        "master_info": cluster.info,
        "start_time": cluster.started_at,
        "elected_time": cluster.started_at,
    }


BY_CALL: dict[str, Callable[[Cluster], Document]] = {
    "GET_STATE": state,
    "GET_TASKS": _tasks,
    "GET_EXECUTORS": _executors,
    "GET_FRAMEWORKS": _frameworks,
    "GET_AGENTS": _agents,
    "GET_OPERATIONS": _operations,
    "GET_MASTER": _master,
    "GET_PREEMPTION": explain.preemption,
    "GET_ROLES": lambda cluster: {"roles": Rows(role_views(cluster), _role)},
    "GET_ACCOUNTS": lambda cluster: {"roles": Rows(role_views(cluster), _accounts)},
    "GET_WEIGHTS": lambda cluster: {"weight_infos": Rows(weights(cluster))},
    "GET_QUOTA": lambda cluster: {"status": quota_status(cluster)},
    "GET_MAINTENANCE_SCHEDULE": lambda cluster: {"schedule": cluster.maintenance.schedule},
    "GET_MAINTENANCE_STATUS": lambda cluster: {"status": maintenance.status(cluster)},
}
