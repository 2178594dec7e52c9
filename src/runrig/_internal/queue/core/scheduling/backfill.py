"""Holding room for a job that is first in line, and lending it to those that will not delay it."""

import heapq
import math
from collections.abc import Collection
from dataclasses import dataclass

from runrig._internal.queue.core.model.amounts import Amounts, total
from runrig._internal.queue.core.model.inventory import Agent
from runrig._internal.queue.core.model.job import Run
from runrig._internal.queue.core.model.pending import SchedulingClass
from runrig._internal.queue.core.model.state import QueueState

MOST_HOLDS = 4  # In one role at one time.
# While no time limit says when the room will come, holding it may idle it for long. So for
# a while a job lets its owner's smaller ones pass.
_PATIENCE_SECONDS = 5.0
# Room that has just come free may be in several offers, of which only the first has arrived.
_GATHERING_SECONDS = 3.0
_LIMIT = ""  # Stands for the room under the role's limit, among agents' ids.


@dataclass
class BackfillReservation:
    lane: SchedulingClass
    until: float  # When time limits will have made its room.
    spare: dict[str, Amounts]  # What the lane will not need, in each place that it holds.

    def allows(self, other: SchedulingClass, agent_id: str, now: float) -> bool:
        kind = other.kind
        is_peer = (kind.user, kind.priority) == (self.lane.kind.user, self.lane.kind.priority)
        is_patient = self.until == math.inf and now < self.lane.since + _PATIENCE_SECONDS
        if (is_peer and is_patient) or self._ends_in_time(other, now):
            return True
        return all(
            self.spare[place].covers(kind.shape.amounts.times(count))
            for place, count in ((agent_id, 1), (_LIMIT, kind.shape.width))
            if place in self.spare
        )

    def lend(self, other: SchedulingClass, agent_id: str, now: float) -> None:
        for place in () if self._ends_in_time(other, now) else (agent_id, _LIMIT):
            if place in self.spare:
                self.spare[place] = self.spare[place].minus(other.kind.shape.amounts)

    def _ends_in_time(self, other: SchedulingClass, now: float) -> bool:
        return other.kind.seconds is not None and now + other.kind.seconds <= self.until


@dataclass
class _Room:
    capacity: Amounts
    runs: Collection[Run]
    need: Amounts

    def free_at(self, time: float) -> Amounts:
        return self.capacity.minus(total(r.attempt.amounts for r in self.runs if r.due_at > time))

    def ready_at(self, now: float) -> float:
        held = total(run.attempt.amounts for run in self.runs)
        for run in sorted(self.runs, key=lambda run: run.due_at):
            if self.capacity.minus(held).covers(self.need):
                break
            held, now = held.minus(run.attempt.amounts), max(now, run.due_at)
        return now if self.capacity.minus(held).covers(self.need) else math.inf

    def lacking(self) -> float:
        return self.need.minus(self.free_at(-math.inf)).share_of(self.need)

    def spare(self, until: float, now: float) -> Amounts:
        return self.free_at(until if now < until < math.inf else -math.inf).minus(self.need)


def hold_for(queue: QueueState, lane: SchedulingClass) -> BackfillReservation | None:
    """None if it is not room that the lane lacks, or if waiting would never make that room."""
    if lane.held_in != queue.inventory.version:
        lane.held_agents, lane.held_in = _best_agents(queue, lane), queue.inventory.version
    if not lane.held_agents:
        return None
    agents, shape = queue.inventory.agents, lane.kind.shape
    rooms = {each: _room_on(queue, agents[each], lane) for each in lane.held_agents}
    if limits := [limit for _, limit in queue.inventory.limits(lane.role)]:
        runs = [run for run in queue.runs.values() if run.attempt.role == lane.role]
        limit = Amounts(*map(min, zip(*limits, strict=True)))
        rooms[_LIMIT] = _Room(limit, runs, shape.amounts.times(shape.width))
        if not limit.minus(_services(runs)).covers(rooms[_LIMIT].need):
            return None
    if any(room.lacking() for room in rooms.values()):
        lane.lacked_room_at = queue.now
    elif queue.now > lane.lacked_room_at + _GATHERING_SECONDS:
        return None
    until = max(room.ready_at(queue.now) for room in rooms.values())
    return BackfillReservation(
        lane, until, {place: room.spare(until, queue.now) for place, room in rooms.items()}
    )


def _best_agents(queue: QueueState, lane: SchedulingClass) -> tuple[str, ...]:
    """Where the room will come soonest, or most of it is there already."""
    shape = lane.kind.shape

    def remoteness(agent: Agent) -> tuple[float, float]:
        room = _room_on(queue, agent, lane)
        return room.ready_at(queue.now), room.lacking()

    hopeful = [
        agent
        for agent in queue.inventory.able(shape, lane.role)
        if agent.open
        and agent.id not in lane.kind.avoided
        and agent.capacity(lane.role)
        .minus(_services(queue.runs_on.get(agent.id, {}).values()))
        .covers(shape.amounts)
    ]
    best = heapq.nsmallest(shape.width, hopeful, key=remoteness)
    return tuple(agent.id for agent in best) if len(best) == shape.width else ()


def _room_on(queue: QueueState, agent: Agent, lane: SchedulingClass) -> _Room:
    runs = queue.runs_on.get(agent.id, {}).values()
    return _Room(agent.capacity(lane.role).minus(agent.foreign), runs, lane.kind.shape.amounts)


def _services(runs: Collection[Run]) -> Amounts:
    return total(run.attempt.amounts for run in runs if run.job.spec.service)
