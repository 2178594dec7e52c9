"""Telling the master what the waiting tasks need: one request for each scheduling class.

This is where a job waits for room and for quota. Its request stands until the master's allocator
makes an offer for it, which it does only within the limits of the job's role, and not with what is
held for other roles' guarantees (`runrig._internal.scheduling.quota`). A class at a limit keeps its
request, so that the room which its own tasks free is not first offered to another role. `why` asks
the master to EXPLAIN the same request.
"""

import math
from itertools import chain, islice

from msgspec.structs import replace

from runrig._internal.base.backoff import backoff_delay
from runrig._internal.queue.core.model.inventory import constraints_of, scalars_of
from runrig._internal.queue.core.model.pending import SchedulingClass
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.scheduling import gpu_margin, ports
from runrig._internal.resources import Resources, to_wire
from runrig.wire import mesos
from runrig.wire.scheduler import Call

MAX_REQUESTS = 1000
_ROTATING = 250  # Of those places, when there are more classes.
_ROTATION_SECONDS, _LONGEST_ROTATION_SECONDS = 2.0, 3600.0
_MOST_UNITS = 2**31


def state_demand(queue: QueueState) -> None:
    """Send all requests anew, if they differ from those that the master has."""
    queue.pending.changed = False
    requests = (request_for(queue, job_class) for job_class in _classes_to_state(queue))
    wanted = list(filter(None, requests))
    if wanted and queue.pending.families:
        parents = (mesos.TaskID(run.task_id) for run in queue.pending.families.waiting_parents())
        wanted[0] = replace(wanted[0], parents=tuple(parents))
    if wanted != queue.subscription.demand:
        queue.subscription.demand = wanted
        queue.send_once_stored(Call(type="REQUEST", request=Call.Request(tuple(wanted))))


def note_launch(queue: QueueState, job_class: SchedulingClass) -> None:
    """Lower our copy of a request as the master lowers its own, so that nothing need be sent.

    Where it is not sure which request the master will lower, the copy is given up instead.
    """
    stated, shape = queue.subscription.demand or [], job_class.key.shape
    own = [position for position, request in enumerate(stated) if request.role == job_class.role]
    has_conditions = (
        shape.nodes
        or shape.ports
        or shape.volumes
        or shape.is_selective
        or job_class.key.excluded_agents
        or queue.pending.families
    )
    if has_conditions or len(own) != 1 or stated[own[0]].resources != to_wire(scalars_of(shape)):
        queue.subscription.demand = None
    elif (count := stated[own[0]].count or 1) > 1:
        stated[own[0]] = replace(stated[own[0]], count=count - 1)
    else:
        del stated[own[0]]


def request_for(queue: QueueState, job_class: SchedulingClass) -> mesos.Request | None:
    """Return the class's request, or None while its volumes or ports are nowhere to be had."""
    shape, agent_id = job_class.key.shape, None
    resources, avoided = scalars_of(shape), job_class.key.excluded_agents
    if shape.volumes:
        if not (agents := queue.inventory.feasible(shape, job_class.role)):
            return None
        agent = max(agents, key=lambda agent: agent.is_open)
        volumes = filter(None, map(agent.volume, shape.volumes))
        resources += Resources({volume: volume.size for volume in volumes})
        agent_id = mesos.AgentID(agent.id)
    if shape.ports:
        if not (chosen := ports.choose(queue, job_class)):
            return None
        resources += chosen
        avoided |= ports.agents_to_avoid(queue, job_class)
    one_by_one = shape.nodes or shape.ports or shape.volumes
    return mesos.Request(
        agent_id,
        to_wire(resources),
        count=shape.width if one_by_one else min(job_class.startable, _MOST_UNITS),
        role=job_class.role,
        gang=shape.nodes > 1 or None,
        distinct_agents=shape.nodes > 1 or None,
        constraints=constraints_of(shape),
        gpu_models=shape.gpu_models,
        gpu_mem=shape.gpu_mem or None,
        gpu_margin=gpu_margin.binds(queue, job_class) or None,
        priority=job_class.key.priority,
        priority_by_operator=job_class.key.priority_by_operator or None,
        avoided_agents=tuple(map(mesos.AgentID, sorted(avoided))),
        user=job_class.key.user,
    )


def _classes_to_state(queue: QueueState) -> list[SchedulingClass]:
    """Return all classes in order, or if they are too many, each user's first and some others.

    Those others rotate. The first in line may all wait for one busy agent, and must not hide the
    classes that could start.
    """
    by_role = [queue.pending.in_order(role, queue.inventory) for role in queue.pending.by_role]
    if len(classes := _interleaved(by_role)) <= MAX_REQUESTS:
        return classes
    fair = _interleaved([_interleaved(_by_user(each)) for each in by_role])
    steady, rest = fair[: MAX_REQUESTS - _ROTATING], fair[MAX_REQUESTS - _ROTATING :]
    _plan_rotation(queue, math.ceil(len(rest) / _ROTATING))
    start = queue.subscription.rotation.steps * _ROTATING % len(rest)
    chosen = {*steady, *islice(chain(rest[start:], rest), _ROTATING)}
    return [job_class for job_class in classes if job_class in chosen]


def _plan_rotation(queue: QueueState, steps_in_a_round: int) -> None:
    """Plan the next step. After a whole round in which nothing has changed, steps come ever later.

    They never stop, since room can also appear unseen, as when another framework returns an offer.
    """
    rotation = queue.subscription.rotation
    rotation.quiet_steps = rotation.quiet_steps + 1 if rotation.is_only_change else 0
    rotation.is_only_change = False
    if rotation.is_slowed or (_rotate, None) not in queue.timers:
        idle_steps = max(0, rotation.quiet_steps - steps_in_a_round)
        rotation.is_slowed = idle_steps > 0
        delay = backoff_delay(idle_steps + 1, _ROTATION_SECONDS, _LONGEST_ROTATION_SECONDS, 4)
        queue.timers.set((_rotate, None), queue.now + delay)


def _rotate(queue: QueueState, _: None) -> None:
    rotation = queue.subscription.rotation
    rotation.steps += 1
    rotation.is_only_change, queue.pending.changed = not queue.pending.changed, True


def _by_user(classes: list[SchedulingClass]) -> list[list[SchedulingClass]]:
    groups: dict[str, list[SchedulingClass]] = {}
    for job_class in classes:
        groups.setdefault(job_class.key.user, []).append(job_class)
    return list(groups.values())


def _interleaved(groups: list[list[SchedulingClass]]) -> list[SchedulingClass]:
    """Return the first of each group, then the second of each, and so on."""
    placed = ((place, each) for group in groups for place, each in enumerate(group))
    return [job_class for _, job_class in sorted(placed, key=lambda pair: pair[0])]
