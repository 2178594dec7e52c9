"""Telling the master the queue's roles, and what its waiting tasks need."""

from itertools import chain, islice

from msgspec.structs import replace

from runrig._internal.queue.core.model.pending import SchedulingClass
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.scheduling import ports
from runrig.wire import mesos
from runrig.wire.scheduler import AttributeConstraint, Call

FRAMEWORK_NAME = "runrig-jobs"
MAX_REQUESTS = 1000
_ROTATING = 250
_MOST_UNITS = 2**31
_FOR_EVER = 100 * 365 * 86400.0
_IDLE_ROLE_SECONDS = 2.0
_CAPABILITIES: tuple[mesos.FrameworkCapabilityType, ...] = (
    "MULTI_ROLE",
    "PARTITION_AWARE",
    "DEMAND_DRIVEN",
    "PREEMPTION_AWARE",
    "GPU_RESOURCES",
    "SHARED_RESOURCES",
    "RESERVATION_REFINEMENT",
)


def framework_info(queue: QueueState, roles: frozenset[str]) -> mesos.FrameworkInfo:
    return mesos.FrameworkInfo(
        "nobody",  # Each task names its own user.
        FRAMEWORK_NAME,
        mesos.FrameworkID(queue.meta.framework_id),
        failover_timeout=_FOR_EVER,
        checkpoint=True,
        roles=tuple(sorted(roles)),
        principal=queue.settings.principal,
        capabilities=tuple(map(mesos.FrameworkInfo.Capability, _CAPABILITIES)),
    )


def state_roles(queue: QueueState) -> None:
    """A role is left only after a pause, or a run of short jobs would rejoin it each time."""
    stated = queue.connection.roles
    if stated is None or not stated.issuperset(queue.roles):
        _update_roles(queue)
    elif len(stated) > len(queue.roles):
        queue.timers.set((_update_roles, None), queue.now + _IDLE_ROLE_SECONDS)


def _update_roles(queue: QueueState, _: None = None) -> None:
    connection, roles = queue.connection, frozenset(queue.roles)
    if connection.up and connection.roles != roles:
        connection.roles, connection.demand, queue.pending.changed = roles, None, True
        body = Call.UpdateFramework(framework_info(queue, roles))
        queue.send_once_stored(Call(type="UPDATE_FRAMEWORK", update_framework=body))


def state_demand(queue: QueueState) -> None:
    if not queue.pending.changed:
        return
    queue.pending.changed = False
    requests = (request_for(queue, lane) for lane in _lanes_to_state(queue))
    if (wanted := list(filter(None, requests))) != queue.connection.demand:
        queue.connection.demand = wanted
        queue.send_once_stored(Call(type="REQUEST", request=Call.Request(tuple(wanted))))


def launched(queue: QueueState, lane: SchedulingClass) -> None:
    """The master lowers a request by itself. Where it is sure which, there is nothing to send."""
    stated, shape = queue.connection.demand or [], lane.kind.shape
    own = [position for position, request in enumerate(stated) if request.role == lane.role]
    plain = not (shape.nodes or shape.ports or shape.volumes or shape.on or lane.kind.avoided)
    if not (plain and len(own) == 1 and stated[own[0]].resources == shape.amounts.resources()):
        queue.connection.demand = None
    elif (count := stated[own[0]].count or 1) > 1:
        stated[own[0]] = replace(stated[own[0]], count=count - 1)
    else:
        del stated[own[0]]


def _lanes_to_state(queue: QueueState) -> list[SchedulingClass]:
    """All, in order, if the master takes so many. Else each user's first, and others in rotation.

    The first in line may all wait for one busy agent, and must not hide those that could start.
    """
    by_role = [
        queue.pending.in_order(role, queue.inventory.capacity) for role in queue.pending.by_role
    ]
    if len(lanes := _interleaved(by_role)) <= MAX_REQUESTS:
        return lanes
    fair = _interleaved([_interleaved(_by_user(each)) for each in by_role])
    steady, rest = fair[: MAX_REQUESTS - _ROTATING], fair[MAX_REQUESTS - _ROTATING :]
    start = queue.inventory.version * _ROTATING % len(rest)
    chosen = {*steady, *islice(chain(rest[start:], rest), _ROTATING)}
    return [lane for lane in lanes if lane in chosen]


def _by_user(lanes: list[SchedulingClass]) -> list[list[SchedulingClass]]:
    groups: dict[str, list[SchedulingClass]] = {}
    for lane in lanes:
        groups.setdefault(lane.kind.user, []).append(lane)
    return list(groups.values())


def _interleaved(groups: list[list[SchedulingClass]]) -> list[SchedulingClass]:
    """The first of each group, then the second of each, and so on."""
    placed = ((place, lane) for group in groups for place, lane in enumerate(group))
    return [lane for _, lane in sorted(placed, key=lambda pair: pair[0])]


def request_for(queue: QueueState, lane: SchedulingClass) -> mesos.Request | None:
    """None while its volumes or ports are nowhere to be had."""
    shape, agent_id = lane.kind.shape, None
    resources = shape.amounts.resources()
    if shape.volumes:
        if not (agents := queue.inventory.able(shape, lane.role)):
            return None
        agent = max(agents, key=lambda agent: agent.open)
        resources += tuple(filter(None, map(agent.volume, shape.volumes)))
        agent_id = mesos.AgentID(agent.id)
    if shape.ports:
        if not (wanted := ports.requested(queue, lane)):
            return None
        resources += wanted
    one_by_one = shape.nodes or shape.ports or shape.volumes
    return mesos.Request(
        agent_id,
        resources,
        count=shape.width if one_by_one else min(lane.startable, _MOST_UNITS),
        role=lane.role,
        gang=shape.nodes > 1 or None,
        distinct_agents=shape.nodes > 1 or None,
        constraints=tuple(_constraint(key, value) for key, value in shape.on),
        priority=lane.kind.priority,
        avoided_agents=tuple(map(mesos.AgentID, sorted(lane.kind.avoided))),
    )


def _constraint(key: str, value: str) -> AttributeConstraint:
    selector = (
        AttributeConstraint.Selector(pseudoattribute_type="HOSTNAME")
        if key == "host"
        else AttributeConstraint.Selector(attribute_name=key)
    )
    equals = AttributeConstraint.Predicate.TextEquals(value)
    return AttributeConstraint(selector, AttributeConstraint.Predicate(has_value=equals))
