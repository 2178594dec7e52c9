"""How many units of a request fit in some resources, and which part of them they take.

A plain scalar in a request is met by any reservation that the framework role may use, reservations
first.
Anything else must be there exactly.
"""

from runrig._internal.resources import ResourceKind, Resources
from runrig._internal.resources.names import is_within
from runrig._internal.scheduling.model import (
    AgentLedger,
    FrameworkRole,
    Requirements,
    ResourceRequest,
)


def may_use(framework_role: FrameworkRole, kind: ResourceKind) -> bool:
    preferences = framework_role.preferences
    return not kind.role or (
        is_within(framework_role.role.name, kind.role)
        and (preferences.shared_volumes or not kind.shared)
        and (preferences.refined_reservations or len(kind.reservations) == 1)
    )


def units_in(free: Resources, request: ResourceRequest) -> int:
    most, wanted = 2**62, request.need.resources
    for kind, amount in wanted.items():
        if kind.type != "SCALAR" or kind.size:
            there = may_use(request.framework_role, kind) and free.contains(
                Resources({kind: amount})
            )
            units = int(there)
        elif free.plain:
            units = free.amount(kind) // amount
        else:
            units = sum(map(free.amount, _sources(free, request, kind))) // amount
        if units < most:
            if not units:
                return 0
            most = units
    return 1 if request.need.distinct_agents else most


def part_for(free: Resources, request: ResourceRequest, units: int) -> Resources:
    """What so many units take. If they do not fit, as much of it as there is."""
    wanted = request.need.resources
    if units == 1 and free.plain and free.contains(wanted):
        return wanted
    taken: dict[ResourceKind, object] = {}
    for kind, amount in wanted.items():
        if kind.type != "SCALAR" or kind.size:
            whole = Resources({kind: amount})
            taken.update(whole.without(whole.without(free)).items())
            continue
        missing = amount * units
        for source in _sources(free, request, kind):
            if part := min(missing, free.amount(source)):
                taken[source] = part
                missing -= part
    return Resources(taken)


def allows(request: ResourceRequest, agent: AgentLedger) -> bool:
    """Whether the request's own conditions let a further unit go there."""
    if request.need.distinct_agents and (
        agent in request.offered_on
        or (agent in request.launched_on and agent in request.framework_role.allocated_on)
    ):
        return False
    return selects(request.need, agent)


def selects(need: Requirements, agent: AgentLedger) -> bool:
    if (need.agent_id is not None and need.agent_id != agent.id) or agent.id in need.avoided:
        return False
    return not need.constraints or need.constraints.allow(agent.info)


def _sources(free: Resources, request: ResourceRequest, kind: ResourceKind) -> list[ResourceKind]:
    framework_role = request.framework_role
    if kind.role or kind.disk or not request.need.resources.plain:
        return [kind] if may_use(framework_role, kind) else []
    reserved = [
        k for k in free if k.role and k.name == kind.name and k.type == "SCALAR" and not k.disk
    ]
    return [*(source for source in reserved if may_use(framework_role, source)), kind]
