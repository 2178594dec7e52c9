"""The order in which a role's waiting jobs are served."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from runrig._internal.queue.core.model.amounts import NOTHING, Amounts
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.records import Shape

# A user with a larger share goes first after this many others, or a large job could starve.
_MOST_OVERTAKERS = 100
_MOST_SHARES = 200_000


class SchedulingKey(NamedTuple):
    user: str
    priority: int
    shape: Shape
    seconds: float | None
    avoided: frozenset[str]


@dataclass(eq=False)
class SchedulingClass:
    """Jobs that are all alike to the scheduler, oldest first. Only the first can start."""

    role: str
    kind: SchedulingKey
    since: float  # When it last started a task.
    jobs: list[Job] = field(default_factory=list)
    counts: dict[Job, int] = field(default_factory=dict)
    startable: int = 0
    overtaken: int = 0
    ports: tuple[int, ...] = ()  # Those that its next task asks for.
    held_agents: tuple[str, ...] = ()
    held_in: int = -1  # The version of the inventory in which those were chosen.
    lacked_room_at: float = -math.inf


@dataclass
class UserShare:
    held: Amounts = NOTHING
    last_turn: int = 0


class PendingJobs:
    def __init__(self) -> None:
        self.by_role: dict[str, dict[SchedulingKey, SchedulingClass]] = {}
        self.shares: defaultdict[tuple[str, str], UserShare] = defaultdict(
            UserShare
        )  # By role and user.
        self.changed = False
        self._turns = 0

    def update(self, job: Job, now: float) -> None:
        plan, count, lane = job.spec, job.startable, job.lane
        kind = SchedulingKey(plan.user, plan.priority, plan.shape, plan.seconds, job.avoided)
        if lane and not (count and lane.kind == kind and lane.role == plan.role):
            self.remove(job)
        if count:
            lane = job.lane or self._join(job, kind, now)
            lane.startable += count - lane.counts.get(job, 0)
            lane.counts[job] = count
            self.changed = True

    def remove(self, job: Job) -> None:
        if (lane := job.lane) is None:
            return
        job.lane, self.changed = None, True
        lane.startable -= lane.counts.pop(job)
        del lane.jobs[bisect.bisect_left(lane.jobs, job.id, key=_id)]
        if not lane.jobs:
            del self.by_role[lane.role][lane.kind]
            if not self.by_role[lane.role]:
                del self.by_role[lane.role]

    def in_order(self, role: str, capacity: Amounts) -> list[SchedulingClass]:
        """By priority; then the user who holds least, or has waited longest; then by age."""

        def rank(lane: SchedulingClass) -> tuple[int, bool, float, int, int]:
            share, patient = self.shares[role, lane.kind.user], lane.overtaken < _MOST_OVERTAKERS
            part = share.held.share_of(capacity)
            return -lane.kind.priority, patient, part, share.last_turn, lane.jobs[0].id

        lanes = list(self.by_role.get(role, {}).values())
        return sorted(lanes, key=rank) if len(lanes) > 1 else lanes

    def served(self, lane: SchedulingClass, now: float) -> None:
        self._turns += 1
        self.shares[lane.role, lane.kind.user].last_turn = self._turns
        for other in self.by_role[lane.role].values():
            if other.kind.user != lane.kind.user:
                other.overtaken += 1
        lane.since, lane.overtaken, lane.ports, lane.held_in = now, 0, (), -1

    def forget_idle_users(self) -> None:
        if len(self.shares) > _MOST_SHARES:
            for key in [key for key, share in self.shares.items() if not any(share.held)]:
                del self.shares[key]

    def _join(self, job: Job, kind: SchedulingKey, now: float) -> SchedulingClass:
        lanes = self.by_role.setdefault(job.spec.role, {})
        job.lane = lanes.setdefault(kind, SchedulingClass(job.spec.role, kind, now))
        bisect.insort(job.lane.jobs, job, key=_id)
        return job.lane


def _id(job: Job) -> int:
    return job.id
