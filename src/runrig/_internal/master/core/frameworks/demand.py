"""The REQUEST call, by which a framework states all that it still needs."""

from collections.abc import Mapping

from runrig._internal.base.errors import Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.master.core.state.records import Framework, is_queue
from runrig._internal.master.core.validation import checked_resources
from runrig._internal.resources.constraints import MAX_VALUES, Constraints
from runrig._internal.resources.gpus import GpuKind
from runrig._internal.scheduling.model import FrameworkRole, Requirements
from runrig._internal.scheduling.waivers import Parent
from runrig.wire import mesos

MAX_REQUESTS = 1000

_log = Logger(__name__)


def checked_demand(
    framework: Framework,
    framework_roles: Mapping[str, FrameworkRole],
    requests: tuple[mesos.Request, ...],
) -> dict[FrameworkRole, list[tuple[Requirements, int]]]:
    """Return for each of the framework's roles what it needs, and how many of each."""
    if len(requests) > MAX_REQUESTS:
        raise Refusal(f"requests may have at most {MAX_REQUESTS} entries; give equal ones a count")
    wanted: dict[FrameworkRole, list[tuple[Requirements, int]]] = {
        framework_role: [] for framework_role in framework_roles.values()
    }
    for index, request in enumerate(requests):
        try:
            framework_role, need, count = checked_request(
                framework, framework_roles, request, f"requests[{index}]"
            )
        except Refusal as refusal:
            if not is_queue(framework.info):
                raise
            # It speaks for many users, and one's job must not stop the others'.
            _log.debug("Skipping a request of the job queue: {}", refusal)
        else:
            wanted[framework_role].append((need, count))
    return wanted


def parents_in(
    queue: Framework, requests: tuple[mesos.Request, ...], now: float
) -> dict[str, list[Parent]]:
    """Return the parents that the job queue's requests name, by the id of their agent."""
    found: dict[str, list[Parent]] = {}
    for task_id in (each.value for request in requests for each in request.parents):
        if task := queue.tasks.get(task_id):
            parent = Parent(task_id, task.resources, task.started_at, now)
            found.setdefault(task.agent.id, []).append(parent)
    return found


def checked_request(
    framework: Framework,
    framework_roles: Mapping[str, FrameworkRole],
    request: mesos.Request,
    field: str,
) -> tuple[FrameworkRole, Requirements, int]:
    """Return a request's role, what each of its units needs, and their count."""
    role = request.role
    if role is None:
        if len(framework_roles) != 1:
            raise Refusal(f"{field}.role is needed, unless the framework has exactly one role")
        (role,) = framework_roles
    if role not in framework_roles:
        raise Refusal(f"{field}.role: the framework is not subscribed to {role[:300]!r}")
    owner = framework_roles[role].owner
    if owner and request.user not in (None, owner):
        raise Refusal(f"{field}.user: only the job queue may request for another user")
    if request.count == 0:
        raise Refusal(f"{field}.count must be at least 1")
    if not (resources := checked_resources(request.resources, role, f"{field}.resources")):
        raise Refusal(f"{field}.resources is empty; a request needs some")
    priority, own = framework.split_priority(request.priority or 0, request.priority_by_operator)
    if len(request.gpu_models) > MAX_VALUES:
        raise Refusal(f"{field}.gpu_models may have at most {MAX_VALUES:,} entries")
    gpu_kind = GpuKind(tuple(map(str.lower, request.gpu_models)), request.gpu_mem or 0)
    need = Requirements(
        resources,
        gang=bool(request.gang),
        distinct_agents=bool(request.distinct_agents),
        agent_id=request.agent_id.value if request.agent_id else None,
        constraints=Constraints.of([request.constraints]) if request.constraints else None,
        priority=priority,
        own_priority=own,
        gpu_kind=gpu_kind if any(gpu_kind) else None,
        gpu_margin=bool(request.gpu_margin) and "gpus" not in resources.scalars,
        avoided=frozenset(agent_id.value for agent_id in request.avoided_agents),
        user=owner or request.user or "",
    )
    return framework_roles[role], need, request.count or 1
