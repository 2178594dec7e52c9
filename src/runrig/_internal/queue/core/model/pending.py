"""The jobs that have tasks ready to start, and the order in which each role serves them.

Jobs that are alike to the scheduler share a scheduling class, in which the oldest goes first. Only
classes are ever sorted, so a thousand identical jobs cost what one does.

An operator's priority comes first, and then whose turn it is. A user's own priority only says which
of their jobs takes that turn.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from runrig._internal.queue.core.model.families import Families
from runrig._internal.queue.core.model.inventory import Inventory
from runrig._internal.queue.core.model.job import Job, Run
from runrig._internal.queue.core.model.messages import UserUsage
from runrig._internal.queue.core.model.records import Shape
from runrig._internal.resources import Quantities, quantities
from runrig._internal.scheduling import fair_share
from runrig._internal.scheduling.shares import share_with_past
from runrig._internal.scheduling.waivers import Waiver

# A user's first job goes ahead after this many tasks of others, or a large job could starve.
_MOST_OVERTAKERS = 100
_MOST_SHARES = 200_000


class SchedulingKey(NamedTuple):
    """All that the scheduler knows of a job, but for its role and its age."""

    user: str
    priority: int
    shape: Shape
    seconds: float | None  # The time limit.
    excluded_agents: frozenset[str]
    priority_by_operator: bool
    is_child: bool  # A task that it descends from is running, and may be waiting for it.


@dataclass(eq=False)
class SchedulingClass:
    """The ready jobs of one role that have the same key, oldest first. Only the first can start."""

    role: str
    key: SchedulingKey
    waiting_since: float  # When it last started a task, or else was formed.
    jobs: list[Job] = field(default_factory=list)
    counts: dict[Job, int] = field(default_factory=dict)  # Each job's part of `startable`.
    startable: int = 0  # How many tasks could start now, given room.
    overtaken: int = 0  # How many tasks of other users have started since its last.
    ports: tuple[int, ...] = ()  # Those that its next task asks for.
    # For backfill: the agents on which it would reserve room, and when those were chosen.
    reserved_agents: tuple[str, ...] = ()
    chosen_at: float = -math.inf
    chosen_in_version: int = -1  # Of the inventory.
    lacked_room_at: float = -math.inf
    looked_at: float = -math.inf  # When it was last seen whether it lacks room.
    waiver: Waiver = field(default_factory=Waiver)  # Of its reservations, for children.

    @property
    def operator_priority(self) -> int:
        """What ranks it across its role."""
        return self.key.priority if self.key.priority_by_operator else 0

    def copy_history(self, other: "SchedulingClass") -> None:
        """Take over how long another class has waited, and what it has reserved."""
        self.waiting_since, self.overtaken = other.waiting_since, other.overtaken
        self.lacked_room_at, self.waiver = other.lacked_room_at, other.waiver
        self.reserved_agents, self.chosen_at = other.reserved_agents, other.chosen_at


@dataclass
class UserShare:
    """What one user holds in one role, and has held."""

    held: Quantities = field(default_factory=dict)  # By their jobs in that very role.
    last_start: int = 0  # The serial number of the user's latest start.
    # As the master last said: what their frameworks and sub-roles hold, and the past of it all.
    held_elsewhere: Quantities = field(default_factory=dict)
    past: dict[str, float] = field(default_factory=dict)
    past_at: float | None = None  # When that was.

    def accrue(self, now: float, half_life: float) -> None:
        """Foresee the past that the master will report at a later time."""
        if self.past_at is not None and now > self.past_at:
            held = quantities.total(self.held, self.held_elsewhere)
            self.past = fair_share.past_after(self.past, held, now - self.past_at, half_life)
        self.past_at = now

    def of_cluster(self, inventory: Inventory) -> float:
        """Return what ranks the user. The lowest goes first."""
        held = self.held
        if self.held_elsewhere:
            held = quantities.total(held, self.held_elsewhere)
        capacity, excluded = inventory.capacity, inventory.excluded_from_shares
        return share_with_past(held, self.past, capacity, excluded)


class PendingJobs:
    """The scheduling classes of every role, and the users' shares by which they are ordered."""

    def __init__(self, jobs: Mapping[int, Job]) -> None:
        self.families = Families(jobs)
        self.by_role: dict[str, dict[SchedulingKey, SchedulingClass]] = {}
        # By role and user.
        self.shares: defaultdict[tuple[str, str], UserShare] = defaultdict(UserShare)
        self.changed = False  # Something has happened that may change what starts next.
        self.latest_end_at = -math.inf  # Of any attempt.
        self.version = 0  # Rises whenever a job may have changed.
        self._classes: dict[Job, SchedulingClass] = {}
        self._starts = 0

    def copy_shares(self, other: "PendingJobs") -> None:
        """Take copies of another's shares, by which to order the same users."""
        self._starts = other._starts
        for key, share in other.shares.items():
            self.shares[key] = replace(share, held=dict(share.held))

    def class_of(self, job: Job) -> SchedulingClass | None:
        """Return the job's class, or None if it has no task that is ready to start."""
        return self._classes.get(job)

    def update(self, job: Job, now: float) -> None:
        """Put the job in the class to which it now belongs, if any."""
        spec, count, current = job.spec, job.startable, self._classes.get(job)
        self.version += 1
        if spec.ancestors:
            self.families.update(job, is_ready=count > 0)
        key = SchedulingKey(
            spec.user,
            spec.priority,
            spec.shape,
            job.time_limit,
            job.excluded_agents,
            spec.priority_by_operator,
            self.families.is_child(job) if spec.ancestors else False,
        )
        if current and not (count and current.key == key and current.role == spec.role):
            self._leave(job)
        if count:
            job_class = self._classes.get(job) or self._join(job, key, now)
            job_class.startable += count - job_class.counts.get(job, 0)
            job_class.counts[job] = count
            self.changed = True

    def on_run_changed(self, run: Run, now: float) -> None:
        """Move the children of a task whose attempt has begun or ended to their new classes."""
        for child in self.families.on_run_changed(run):
            self.update(child, now)

    def in_order(self, role: str, inventory: Inventory) -> list[SchedulingClass]:
        """Return the role's classes in the order in which they are to be served."""
        classes = list(self.by_role.get(role, {}).values())
        if len(classes) <= 1:
            return classes
        by_user: dict[str, list[SchedulingClass]] = {}
        for job_class in sorted(classes, key=_own_rank):
            by_user.setdefault(job_class.key.user, []).append(job_class)

        def turn(user: str) -> tuple[float, int, int]:
            share = self.shares[role, user]
            oldest = min(job_class.jobs[0].id for job_class in by_user[user])
            return share.of_cluster(inventory), share.last_start, oldest

        turns = [by_user[user] for user in sorted(by_user, key=turn)]
        starving = {own[0] for own in turns if own[0].overtaken >= _MOST_OVERTAKERS}
        return sorted(
            itertools.chain(*turns),
            key=lambda each: (-each.operator_priority, each not in starving),
        )

    def note_usage(
        self, role: str, usages: list[UserUsage], inventory: Inventory, now: float
    ) -> None:
        """Take the master's figures for the users who wait in a role."""
        before = self.in_order(role, inventory)
        for usage in usages:
            share = self.shares[role, usage.user]
            share.held_elsewhere = quantities.excess(usage.held, share.held)
            share.past, share.past_at = usage.past, now
        self.changed |= self.in_order(role, inventory) != before

    def note_start(self, job_class: SchedulingClass, now: float) -> None:
        """Record that the class has started a task, ahead of those of all other users."""
        self._starts += 1
        self.shares[job_class.role, job_class.key.user].last_start = self._starts
        own = []
        for other in self.by_role[job_class.role].values():
            if other.key.user != job_class.key.user:
                other.overtaken += 1
            elif other.overtaken:
                own.append(other)
        # One turn serves the user, or each kind of job that they have would get its own.
        if job_class.overtaken and min(own, key=_own_rank) is job_class:
            for other in own:
                other.overtaken = 0
        job_class.waiting_since, job_class.overtaken = now, 0
        job_class.ports, job_class.chosen_at = (), -math.inf

    def forget_idle_users(self) -> None:
        """Drop the shares of users who hold nothing, once there are too many."""
        if len(self.shares) > _MOST_SHARES:
            for key in [key for key, share in self.shares.items() if not share.held]:
                del self.shares[key]

    def _join(self, job: Job, key: SchedulingKey, now: float) -> SchedulingClass:
        classes = self.by_role.setdefault(job.spec.role, {})
        job_class = classes.setdefault(key, SchedulingClass(job.spec.role, key, now))
        bisect.insort(job_class.jobs, job, key=_id)
        self._classes[job] = job_class
        return job_class

    def _leave(self, job: Job) -> None:
        job_class = self._classes.pop(job)
        self.changed = True
        job_class.startable -= job_class.counts.pop(job)
        del job_class.jobs[bisect.bisect_left(job_class.jobs, job.id, key=_id)]
        if not job_class.jobs:
            del self.by_role[job_class.role][job_class.key]
            if not self.by_role[job_class.role]:
                del self.by_role[job_class.role]


def _id(job: Job) -> int:
    return job.id


def _own_rank(job_class: SchedulingClass) -> tuple[int, int, int]:
    """Return the class's place among those of its user, lowest first."""
    return -job_class.operator_priority, -job_class.key.priority, job_class.jobs[0].id
