"""Backfill: reserving room for a job that is first in line, and lending it to later ones.

When a scheduling class does not fit an offer, it gets a reservation on the agents where the time
limits of running tasks will free its room soonest, and under its role's limits. A later class may
still start there if its own time limit ends it before then, or if it takes only what the first will
not need. A reservation is the queue's own, unknown to the master, and is worked out afresh for each
batch of offers. Only the choice of agents is kept for a while, since that looks at all of them.

The children of running tasks pass a reservation that waits for such a task to end, as
`scheduling/waivers.py` explains.

An agent and a role's limits are treated alike, as a `_Space` with an allowance and tasks in it.
"""

import heapq
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from runrig._internal.queue.core.model.inventory import Agent
from runrig._internal.queue.core.model.job import Run, held_by
from runrig._internal.queue.core.model.limits import counted_on
from runrig._internal.queue.core.model.pending import SchedulingClass, SchedulingKey
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.scheduling import gpu_margin
from runrig._internal.resources import Quantities, gpus, quantities
from runrig._internal.scheduling import quota
from runrig._internal.scheduling.shares import dominant_share

MOST_RESERVATIONS = 4  # In one role at one time.
# While no time limit says when the room will come, reserving it may idle it for long. So for
# this long a job lets its owner's smaller ones pass.
_SAME_USER_SECONDS = 5.0
# Room that has just come free may be in several offers, of which only the first has arrived.
_GATHERING_SECONDS = 3.0
_CHOICE_SECONDS = 2.0
_CHOICE_SECONDS_PER_AGENT = 0.01
_LIMIT = ""  # Stands for the room under limits, among agents' ids.
# After so many renewals of its waiver it lends no more by time. A parent that came in that way
# would wait ever longer for its children, until its time limit ended it.
_MOST_RENEWALS_WHILE_LENDING = 3

# When an agent will have room, whether a parent must end first, and how much it lacks now.
_Remoteness = tuple[float, bool, float]


@dataclass
class BackfillReservation:
    """The room that is reserved for one scheduling class."""

    job_class: SchedulingClass
    spaces: "list[_Space]"
    until: float  # When time limits will have made its room. Infinite if they never will.
    spare: dict[str, quota.Allowance]  # What the class will not need, in each space it reserves.
    margins: dict[str, Quantities]  # What it must leave for free GPUs, which their work may take.
    # Whether it cannot start before parents end: some that its waiver covers, or only later ones.
    waits_for: Literal["covered", "later"] | None

    @property
    def lends_by_time(self) -> bool:
        """Whether a later task may have its room by ending before `until`."""
        own = self.job_class
        return own.waiver.renewals(own.waiting_since) < _MOST_RENEWALS_WHILE_LENDING

    def allows(self, other: SchedulingClass, agent_id: str, now: float) -> bool:
        """Return whether a task of a later class may start on the agent."""
        return self._may_lend(other, agent_id, now) or self._is_waived_for(other, now)

    def lend(self, other: SchedulingClass, agent_id: str, now: float) -> None:
        """Record that a task of a later class has started on the agent."""
        if self._ends_in_time(other, now):
            return
        is_renewal = self.waits_for == "later" and self._is_waived_for(other, now)
        if is_renewal and not self._may_lend(other, agent_id, now):
            own, self.waits_for = self.job_class, "covered"
            own.waiver = own.waiver.renewed(now, own.waiting_since)
        for space in (agent_id, _LIMIT):
            if space in self.spare:
                self.spare[space] = _left(self.spare[space], self._cost(other, space))
        if other.key.shape.amounts.gpus and (margin := self.margins.get(agent_id)):
            self.margins[agent_id] = quantities.excess(margin, other.key.shape.quantities)

    def is_delayed_by(self, due_times: Mapping[str, float]) -> bool:
        """Return whether its room would come later, were these tasks, by id, due at other times."""
        return self.until < math.inf and any(
            not space.fits_beside(
                run for run in space.runs if due_times.get(run.task_id, run.due_at) > self.until
            )
            for space in self.spaces
        )

    def _may_lend(self, other: SchedulingClass, agent_id: str, now: float) -> bool:
        key, own = other.key, self.job_class.key
        is_peer = (key.user, key.priority) == (own.user, own.priority)
        is_new = now < self.job_class.waiting_since + _SAME_USER_SECONDS
        if (is_peer and is_new and self.until == math.inf) or self._ends_in_time(other, now):
            return True
        return all(
            quota.allows(self.spare[space], quantities.times(self._cost(other, space), count))
            for space, count in ((agent_id, 1), (_LIMIT, key.shape.width))
            if space in self.spare
        )

    def _is_waived_for(self, other: SchedulingClass, now: float) -> bool:
        if not (self.waits_for and other.key.is_child):
            return False
        own = self.job_class
        renewable_at = own.waiver.renewable_at(other.waiting_since, own.waiting_since)
        return self.waits_for == "covered" or now >= renewable_at

    def _cost(self, other: SchedulingClass, space: str) -> Quantities:
        """Return what a later task takes of the spare. One with GPUs takes the margin first."""
        need = other.key.shape.quantities
        return quantities.excess(need, self.margins.get(space, {})) if "gpus" in need else need

    def _ends_in_time(self, other: SchedulingClass, now: float) -> bool:
        seconds = other.key.seconds
        return seconds is not None and now + seconds <= self.until and self.lends_by_time


class Reservations:
    """The reservations of one pass over a role's classes, which must come to it in order.

    A class reserves only once a later one could start, since reserving looks at many agents.
    """

    def __init__(self, queue: QueueState) -> None:
        self._queue = queue
        self.made: list[BackfillReservation] = []
        self._unreserved: list[SchedulingClass] = []  # Passed, and so far in nobody's way.
        # Classes that differ only in priority share a reservation, of which a role has few.
        self.tried: set[SchedulingKey] = set()

    def note_passed(self, job_class: SchedulingClass) -> None:
        """Record that a class has found no room."""
        self._unreserved.append(job_class)

    def all(self) -> list[BackfillReservation]:
        """Return those of the classes that have been passed so far."""
        while self._unreserved and len(self.made) < MOST_RESERVATIONS:
            earlier = self._unreserved.pop(0)
            if (kind := earlier.key._replace(priority=0)) not in self.tried:
                self.tried.add(kind)
                if reservation := reserve(self._queue, earlier):
                    self.made.append(reservation)
        return self.made

    def allow(self, job_class: SchedulingClass, agent_id: str) -> bool:
        """Return whether earlier classes let a task of this one start on the agent."""
        return all(each.allows(job_class, agent_id, self._queue.now) for each in self.all())

    def lend(self, job_class: SchedulingClass, agent_id: str) -> None:
        """Record that a task which they allowed has started."""
        for reservation in self.made:
            reservation.lend(job_class, agent_id, self._queue.now)


@dataclass
class _Space:
    """An agent or a role's limits, with the queue's tasks in it, and what a class needs of it."""

    allowance: quota.Allowance
    runs: Collection[Run]
    need: Quantities
    leaves_margin: bool = False  # The class may not take the margin of the GPUs that are free.

    def room(self, held: Quantities) -> quota.Allowance:
        """Return what the class may take while so much is held."""
        free = _left(self.allowance, held)
        return _left(free, gpus.margin_for(free)) if self.leaves_margin else free

    def margin(self) -> Quantities:
        """Return what the class must leave for the GPUs that are free now."""
        return gpus.margin_for(_left(self.allowance, held_by(self.runs)))

    def fits_beside(self, runs: Iterable[Run]) -> bool:
        """Return whether the need would be met if only these stayed."""
        return quota.allows(self.room(held_by(runs)), self.need)

    def ready_at(self, now: float) -> float:
        """Return when time limits will have made room for the need."""
        held = held_by(self.runs)
        for run in sorted(self.runs, key=lambda run: run.due_at):
            if quota.allows(self.room(held), self.need):
                return now
            quantities.subtract(held, run.attempt.quantities)
            now = max(now, run.due_at)
        return now if quota.allows(self.room({}), self.need) else math.inf

    def shortfall(self) -> float:
        """Return the largest fraction of any needed resource that is not free now."""
        free = self.room(held_by(self.runs))
        limited = {name: amount for name, amount in self.need.items() if name in free}
        return dominant_share(quantities.excess(limited, free), self.need)

    def spare(self, until: float, now: float) -> quota.Allowance:
        """Return what will be free at `until` beyond the need. If that is never, what is now."""
        staying = self.runs
        if now < until < math.inf:
            staying = [run for run in self.runs if run.due_at > until]
        return _left(self.room(held_by(staying)), self.need)


def reserve(queue: QueueState, job_class: SchedulingClass) -> BackfillReservation | None:
    """Return a reservation for the class.

    There is none if it is not room that the class lacks, or if waiting would never make that room.
    """
    if not (agents := _reserved_agents(queue, job_class)):
        return None
    spaces = {agent.id: _space_on(queue, agent, job_class) for agent in agents}
    role, shape = job_class.role, job_class.key.shape
    if limits := quota.remaining(queue.inventory.roles.nearest(role), as_if=quota.nothing_consumed):
        runs = [run for run in queue.runs.values() if run.attempt.role == role]
        need = quantities.times(shape.quantities, shape.width)
        if not quota.allows(_left(limits, _held_by_services(runs)), need):
            return None
        spaces[_LIMIT] = _Space(limits, runs, need)
    looked_at, job_class.looked_at = job_class.looked_at, queue.now
    if any(space.shortfall() for space in spaces.values()):
        job_class.lacked_room_at = queue.now
    else:
        # Nothing looks at a class while no offer comes, so the latest end may have made its room.
        ended_at = queue.pending.latest_end_at
        if ended_at > max(looked_at, job_class.waiting_since) + _GATHERING_SECONDS:
            job_class.lacked_room_at = max(job_class.lacked_room_at, ended_at)
        if queue.now > job_class.lacked_room_at + _GATHERING_SECONDS:
            return None
    until = max(space.ready_at(queue.now) for space in spaces.values())
    spare = {name: space.spare(until, queue.now) for name, space in spaces.items()}
    margins = {name: space.margin() for name, space in spaces.items() if space.leaves_margin}
    waits_for = _parents_in_the_way(queue, job_class, spaces.values())
    return BackfillReservation(job_class, [*spaces.values()], until, spare, margins, waits_for)


def reserve_under(
    queue: QueueState, job_class: SchedulingClass, limit: quota.Allowance, runs: Collection[Run]
) -> BackfillReservation | None:
    """Return a reservation under one user limit or model limit, of which `runs` hold some.

    There is none if waiting would never make that room.
    """
    shape, now = job_class.key.shape, queue.now
    space = _Space(limit, runs, quantities.times(shape.quantities, shape.width))
    could_start = quota.allows(_left(limit, _held_by_services(runs)), space.need)
    if not (could_start and _has_agents(queue, job_class)):
        return None
    until, waits_for = space.ready_at(now), _parents_in_the_way(queue, job_class, [space])
    spare = {_LIMIT: space.spare(until, now)}
    return BackfillReservation(job_class, [space], until, spare, {}, waits_for)


def choice_seconds(queue: QueueState) -> float:
    """Return for how long a choice of agents is kept. Choosing then costs alike at any size."""
    return _CHOICE_SECONDS + _CHOICE_SECONDS_PER_AGENT * len(queue.inventory.agents)


def _parents_in_the_way(
    queue: QueueState, job_class: SchedulingClass, spaces: Iterable[_Space]
) -> Literal["covered", "later"] | None:
    """Return which parents must end before the class has its room, if any must."""
    families, found = queue.pending.families, False
    for space in spaces if families else ():
        if not (parents := [run for run in space.runs if families.is_parent(run)]):
            continue
        services = [r for r in space.runs if r.job.spec.service and not families.is_parent(r)]
        waiver, since = job_class.waiver, job_class.waiting_since
        covered = [run for run in parents if waiver.covers(run.attempt.launched_at, since)]
        if covered and not space.fits_beside(covered + services):
            return "covered"
        found |= not space.fits_beside(parents + services)
    return "later" if found else None


def _has_agents(queue: QueueState, job_class: SchedulingClass) -> bool:
    """Return whether enough agents could ever hold the class, and are open."""
    key = job_class.key
    feasible = queue.inventory.feasible(key.shape, job_class.role)
    usable = (agent for agent in feasible if agent.is_open and agent.id not in key.excluded_agents)
    return len(list(islice(usable, key.shape.width))) == key.shape.width


def _reserved_agents(queue: QueueState, job_class: SchedulingClass) -> list[Agent]:
    """Return the agents on which the class reserves room, choosing them again if need be."""
    inventory = queue.inventory
    is_stale = queue.now >= job_class.chosen_at + choice_seconds(queue)
    if not is_stale and job_class.chosen_in_version != inventory.version:
        chosen = [inventory.agents.get(agent_id) for agent_id in job_class.reserved_agents]
        is_stale = not chosen or not all(
            agent and agent.is_open and agent.could_hold(job_class.key.shape, job_class.role)
            for agent in chosen
        )
    if is_stale:
        job_class.reserved_agents = _best_agents(queue, job_class)
        job_class.chosen_at, job_class.chosen_in_version = queue.now, inventory.version
    return [inventory.agents[agent_id] for agent_id in job_class.reserved_agents]


def _best_agents(queue: QueueState, job_class: SchedulingClass) -> tuple[str, ...]:
    """Return the agents where the room will come soonest, or most of it is there already."""
    shape, families = job_class.key.shape, queue.pending.families
    # Agents of one make with the same load are equally remote, and most are like some other.
    by_load: dict[object, _Remoteness | None] = {}
    candidates: dict[str, _Remoteness] = {}
    may_be_limited = shape.amounts.gpus and queue.limits
    for agent in queue.inventory.feasible(shape, job_class.role):
        if not agent.is_open or agent.id in job_class.key.excluded_agents:
            continue
        if may_be_limited and queue.limits.passed_with(
            job_class, counted_on(shape.quantities, shape, agent)
        ):
            continue  # Its model's limit would forbid the class there.
        runs = queue.runs_on.get(agent.id, {}).values()
        tasks = [(r.due_at, r.attempt.amounts, r.attempt.scalars, r.job.spec.service) for r in runs]
        parents = tuple(map(families.is_parent, runs)) if families else ()
        load = (agent.total, tuple(agent.foreign.items()), parents, *tasks)
        if load not in by_load:
            by_load[load] = _remoteness(queue, agent, job_class)
        if remoteness := by_load[load]:
            candidates[agent.id] = remoteness
    best = heapq.nsmallest(shape.width, candidates, key=candidates.__getitem__)
    return tuple(best) if len(best) == shape.width else ()


def _remoteness(queue: QueueState, agent: Agent, job_class: SchedulingClass) -> _Remoteness | None:
    """Return how far the agent is from having room, or None if services prevent that."""
    space = _space_on(queue, agent, job_class)
    beside_services = quantities.excess(
        agent.capacity(job_class.role), _held_by_services(space.runs)
    )
    if not quantities.covers(gpu_margin.open_to(queue, job_class, beside_services), space.need):
        return None
    waits_for_parents = _parents_in_the_way(queue, job_class, [space]) is not None
    return space.ready_at(queue.now), waits_for_parents, space.shortfall()


def _space_on(queue: QueueState, agent: Agent, job_class: SchedulingClass) -> _Space:
    allowance = _left(agent.capacity(job_class.role), agent.foreign)
    runs = queue.runs_on.get(agent.id, {}).values()
    leaves_margin = "gpus" in allowance and gpu_margin.binds(queue, job_class)
    return _Space(allowance, runs, job_class.key.shape.quantities, leaves_margin)


def _held_by_services(runs: Iterable[Run]) -> Quantities:
    return held_by(run for run in runs if run.job.spec.service)


def _left(allowance: quota.Allowance, used: Quantities) -> quota.Allowance:
    """Return the allowance less `used`. What runs out stays as a zero, or it would be no limit."""
    return dict.fromkeys(allowance, 0) | quantities.excess(allowance, used)
