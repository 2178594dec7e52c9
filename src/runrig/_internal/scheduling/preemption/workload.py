"""Running work, indexed for choosing victims."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from runrig._internal.resources import Quantities, Resources, quantities, unreserved, unshared
from runrig._internal.scheduling.model import AgentLedger, FrameworkRole
from runrig._internal.scheduling.roles import Role


@dataclass(eq=False, slots=True)
class Bucket:
    """A role's work of one priority, oldest first."""

    least: Quantities  # No member's charge is lower.
    charge: Quantities = field(default_factory=dict)  # Of all together.
    works: dict[Work, None] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Work:
    """What is preempted as one: a task, a gang, or an executor."""

    framework_role: FrameworkRole
    priority: int
    started_at: float
    serial: int
    gang_id: str | None = None
    tasks: dict[WorkPart, None] | None = None  # Set for an executor: the tasks that it runs.
    parts: dict[WorkPart, None] = field(default_factory=dict)
    bucket: Bucket | None = None  # None if its framework is spared.
    # These are replaced and never changed, so that work of one size shares them.
    scalars: Quantities = field(default_factory=dict)
    charge: Quantities = field(default_factory=dict)  # Less what a reservation has paid for.


@dataclass(eq=False, slots=True)
class WorkPart:
    """One task or executor. `name` is its id."""

    work: Work
    name: str
    agent: AgentLedger
    resources: Resources
    executor: Work | None = None
    dying: bool = False


class Workload:
    """`spares` takes a framework's id. Such a framework's work is summed, and is never a victim."""

    def __init__(self, spares: Callable[[str], bool]) -> None:
        self._spares = spares
        self.spared: dict[Role, Quantities] = {}  # The charge of that work.
        self._serials = itertools.count()
        self._gangs: dict[tuple[FrameworkRole, str], Work] = {}
        self.by_role: dict[Role, dict[int, Bucket]] = {}  # Then by priority.
        self.by_agent: dict[AgentLedger, dict[WorkPart, None]] = {}
        self.leaving: dict[
            WorkPart, float
        ] = {}  # Until when each is counted on to free its resources.
        self._unordered: set[Role] = set()

    def add_task(
        self,
        framework_role: FrameworkRole,
        name: str,
        agent: AgentLedger,
        resources: Resources,
        started_at: float,
        *,
        priority: int = 0,
        gang_id: str | None = None,
        executor: WorkPart | None = None,
    ) -> WorkPart:
        work = self._gangs.get((framework_role, gang_id)) if gang_id else None
        if work is None:
            work = Work(framework_role, priority, started_at, next(self._serials), gang_id)
            if gang_id:
                self._gangs[framework_role, gang_id] = work
        part = self._join(
            WorkPart(work, name, agent, resources, executor.work if executor else None)
        )
        if part.executor and part.executor.tasks is not None:
            part.executor.tasks[part] = None
            self._raise_priority(part.executor, priority)
        self._raise_priority(work, priority)
        return part

    def add_executor(
        self,
        framework_role: FrameworkRole,
        name: str,
        agent: AgentLedger,
        resources: Resources,
        started_at: float,
    ) -> WorkPart:
        work = Work(framework_role, 0, started_at, next(self._serials), tasks={})
        return self._join(WorkPart(work, name, agent, resources))

    def remove(self, part: WorkPart) -> None:
        work = part.work
        del work.parts[part], self.by_agent[part.agent][part]
        if not self.by_agent[part.agent]:
            del self.by_agent[part.agent]
        self.leaving.pop(part, None)
        if part.executor and part.executor.tasks:
            del part.executor.tasks[part]
        if work.parts:
            scalars = quantities.excess(work.scalars, unshared(part.resources).scalars)
            self._resize(
                work, scalars, quantities.excess(work.charge, unreserved(part.resources).scalars)
            )
        else:
            self._unfile(work)
            self._gangs.pop((work.framework_role, work.gang_id or ""), None)

    def mark_leaving(self, part: WorkPart, until: float = math.inf) -> None:
        part.dying = True
        self.leaving[part] = until

    def refile(self, framework_role: FrameworkRole) -> None:
        """Call when its framework has ceased to be spared."""
        parts = (
            part for agent in framework_role.allocated_on for part in self.by_agent.get(agent, ())
        )
        for work in dict.fromkeys(
            part.work for part in parts if part.work.framework_role is framework_role
        ):
            self._unfile(work)
            self._file(work)

    def buckets(self, role: Role) -> dict[int, Bucket]:
        buckets = self.by_role.get(role, {})
        if role in self._unordered:
            self._unordered.remove(role)
            for bucket in buckets.values():
                bucket.works = dict.fromkeys(sorted(bucket.works, key=age_order))
        return buckets

    def _join(self, part: WorkPart) -> WorkPart:
        work = part.work
        scalars, charge = unshared(part.resources).scalars, unreserved(part.resources).scalars
        if work.parts:
            self._resize(
                work, quantities.total(work.scalars, scalars), quantities.total(work.charge, charge)
            )
        else:
            work.scalars, work.charge = scalars, charge
            self._file(work)
        work.parts[part] = None
        self.by_agent.setdefault(part.agent, {})[part] = None
        return part

    def _resize(self, work: Work, scalars: Quantities, charge: Quantities) -> None:
        if work.bucket is None:
            self._unfile(work)
            work.scalars, work.charge = scalars, charge
            self._file(work)
            return
        quantities.subtract(work.bucket.charge, work.charge)
        work.scalars, work.charge = scalars, charge
        _count(work.bucket, charge)

    def _raise_priority(self, work: Work, priority: int) -> None:
        """A gang or an executor is as urgent as its most urgent task."""
        if priority > work.priority:
            self._unfile(work)
            work.priority = priority
            self._file(work)

    def _file(self, work: Work) -> None:
        role = work.framework_role.role
        if self._spares(work.framework_role.framework_id):
            work.bucket = None
            quantities.add(self.spared.setdefault(role, {}), work.charge)
            return
        buckets = self.by_role.setdefault(role, {})
        if (bucket := buckets.get(work.priority)) is None:
            bucket = buckets[work.priority] = Bucket(work.charge)
        elif age_order(next(reversed(bucket.works))) > age_order(work):
            self._unordered.add(role)
        bucket.works[work], work.bucket = None, bucket
        _count(bucket, work.charge)

    def _unfile(self, work: Work) -> None:
        role = work.framework_role.role
        if work.bucket is None:
            quantities.subtract(charge := self.spared.pop(role, {}), work.charge)
            if charge:
                self.spared[role] = charge
            return
        buckets = self.by_role[role]
        bucket = buckets[work.priority]
        del bucket.works[work]
        quantities.subtract(bucket.charge, work.charge)
        if not bucket.works:
            del buckets[work.priority]
        if not buckets:
            del self.by_role[role]
            self._unordered.discard(role)


def _count(bucket: Bucket, charge: Quantities) -> None:
    quantities.add(bucket.charge, charge)
    bucket.least = quantities.common(bucket.least, charge)


def age_order(work: Work) -> tuple[float, int]:
    return work.started_at, work.serial
