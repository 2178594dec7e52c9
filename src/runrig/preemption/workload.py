"""Running work, indexed for choosing victims."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field

from runrig.allocation.bidder import Bidder
from runrig.allocation.ledger import AgentLedger, unshared
from runrig.allocation.roles import Role
from runrig.resources import Quantities, Resources, quantities
from runrig.resources.summary import unreserved


@dataclass(eq=False, slots=True)
class Work:
    """What is preempted as one: a task, a gang, or an executor."""

    bidder: Bidder
    priority: int
    started_at: float
    serial: int
    gang_id: str | None = None
    tasks: dict[Part, None] | None = None  # Set for an executor: the tasks that it runs.
    parts: dict[Part, None] = field(default_factory=dict)
    # These are replaced and never changed, so that work of one size shares them.
    scalars: Quantities = field(default_factory=dict)
    charge: Quantities = field(default_factory=dict)  # Less what a reservation has paid for.


@dataclass(eq=False, slots=True)
class Part:
    """One task or executor. `name` is its id."""

    work: Work
    name: str
    agent: AgentLedger
    resources: Resources
    executor: Work | None = None
    dying: bool = False


class Workload:
    def __init__(self) -> None:
        self._serials = itertools.count()
        self._gangs: dict[tuple[Bidder, str], Work] = {}
        self.by_role: dict[
            Role, dict[int, dict[Work, None]]
        ] = {}  # Then by priority, oldest first.
        self.by_agent: dict[AgentLedger, dict[Part, None]] = {}
        self.leaving: dict[Part, float] = {}  # Until when each is counted on to free its resources.
        self.unordered: set[Role] = set()

    def add_task(
        self,
        bidder: Bidder,
        name: str,
        agent: AgentLedger,
        resources: Resources,
        started_at: float,
        *,
        priority: int = 0,
        gang_id: str | None = None,
        executor: Part | None = None,
    ) -> Part:
        work = self._gangs.get((bidder, gang_id)) if gang_id else None
        if work is None:
            work = Work(bidder, priority, started_at, next(self._serials), gang_id)
            self._file(work)
            if gang_id:
                self._gangs[bidder, gang_id] = work
        part = self._join(Part(work, name, agent, resources, executor.work if executor else None))
        if part.executor and part.executor.tasks is not None:
            part.executor.tasks[part] = None
            self._raise_priority(part.executor, priority)
        self._raise_priority(work, priority)
        return part

    def add_executor(
        self, bidder: Bidder, name: str, agent: AgentLedger, resources: Resources, started_at: float
    ) -> Part:
        work = Work(bidder, 0, started_at, next(self._serials), tasks={})
        self._file(work)
        return self._join(Part(work, name, agent, resources))

    def remove(self, part: Part) -> None:
        work = part.work
        del work.parts[part], self.by_agent[part.agent][part]
        if not self.by_agent[part.agent]:
            del self.by_agent[part.agent]
        self.leaving.pop(part, None)
        if part.executor and part.executor.tasks:
            del part.executor.tasks[part]
        if work.parts:
            work.scalars = quantities.excess(work.scalars, unshared(part.resources).scalars)
            work.charge = quantities.excess(work.charge, unreserved(part.resources).scalars)
        else:
            self._unfile(work)
            self._gangs.pop((work.bidder, work.gang_id or ""), None)

    def mark_leaving(self, part: Part, until: float = math.inf) -> None:
        part.dying = True
        self.leaving[part] = until

    def buckets(self, role: Role) -> dict[int, dict[Work, None]]:
        buckets = self.by_role.get(role, {})
        if role in self.unordered:
            self.unordered.remove(role)
            for priority, bucket in buckets.items():
                buckets[priority] = dict.fromkeys(sorted(bucket, key=age_order))
        return buckets

    def _join(self, part: Part) -> Part:
        work = part.work
        scalars, charge = unshared(part.resources).scalars, unreserved(part.resources).scalars
        if work.parts:
            scalars, charge = (
                quantities.total(work.scalars, scalars),
                quantities.total(work.charge, charge),
            )
        work.scalars, work.charge, work.parts[part] = scalars, charge, None
        self.by_agent.setdefault(part.agent, {})[part] = None
        return part

    def _raise_priority(self, work: Work, priority: int) -> None:
        """A gang or an executor is as urgent as its most urgent task."""
        if priority > work.priority:
            self._unfile(work)
            work.priority = priority
            self._file(work)

    def _file(self, work: Work) -> None:
        role = work.bidder.role
        bucket = self.by_role.setdefault(role, {}).setdefault(work.priority, {})
        if bucket and age_order(next(reversed(bucket))) > age_order(work):
            self.unordered.add(role)
        bucket[work] = None

    def _unfile(self, work: Work) -> None:
        role = work.bidder.role
        buckets = self.by_role[role]
        del buckets[work.priority][work]
        if not buckets[work.priority]:
            del buckets[work.priority]
        if not buckets:
            del self.by_role[role]
            self.unordered.discard(role)


def age_order(work: Work) -> tuple[float, int]:
    return work.started_at, work.serial
