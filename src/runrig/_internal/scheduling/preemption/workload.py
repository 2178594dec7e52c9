"""Running tasks and executors, indexed for choosing victims.

The ledger knows only sums, and a round must name tasks. It must not look at each of a hundred
thousand either, so each role's work is kept in a `Bucket` for each priority, in order of age and
with its sums. Work of frameworks that are exempt from preemption is only summed.

The *charge* of some work is what it takes of a guarantee: its unreserved scalars. Reservations are
charged to their role anyway, used or not.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from runrig._internal.resources import Quantities, Resources, quantities, unreserved, unshared
from runrig._internal.scheduling.model import AgentLedger, FrameworkRole, ResourceRequest
from runrig._internal.scheduling.roles import Role


class Standing(NamedTuple):
    """How urgent some work is among its user's own.

    `own_priority` ranks only work of the same role, user and operator's `priority`.
    """

    role: Role
    user: str
    priority: int
    own_priority: int

    @classmethod
    def of(cls, request: ResourceRequest) -> Standing:
        need = request.need
        return cls(request.framework_role.role, request.user, need.priority, need.own_priority)


@dataclass(eq=False, slots=True)
class Work:
    """What is preempted as one: a task, a gang of tasks, or an executor."""

    framework_role: FrameworkRole
    user: str
    priority: int  # An operator's, which ranks it across its role.
    started_at: float
    # Its place in order of age: when it started, and a serial number. See `exchange_places`.
    seniority: tuple[float, int]
    gang_id: str | None = None
    tasks: dict[WorkPart, None] | None = None  # Set for an executor: the tasks that it runs.
    parts: list[WorkPart] = field(default_factory=list)
    bucket: Bucket | None = None  # None if its framework is exempt.
    own_priority: int = 0  # Its user's, which ranks it only among their own work.
    has_displaced: bool = False  # It took its room from other work of its user's.
    # These are replaced and never changed, so that work of one size shares them.
    scalars: Quantities = field(default_factory=dict)
    charge: Quantities = field(default_factory=dict)

    @property
    def standing(self) -> Standing:
        return Standing(self.framework_role.role, self.user, self.priority, self.own_priority)

    def is_below(self, standing: Standing) -> bool:
        """Return whether it is that user's, less urgent by their own priority, and not exempt."""
        return (
            self.own_priority < standing.own_priority
            and (self.framework_role.role, self.user, self.priority) == standing[:3]
            and self.bucket is not None
        )


@dataclass(eq=False, slots=True)
class WorkPart:
    """One task or executor. Only a gang's `Work` has more than one."""

    work: Work
    name: str  # The id of the task or executor.
    agent: AgentLedger
    resources: Resources
    executor: Work | None = None  # The one that runs this task.
    dying: bool = False  # It has been told to end, even if that is no longer counted on.
    idle: bool = False  # It holds GPUs that it has long left unused.


@dataclass(eq=False, slots=True)
class Bucket:
    """A role's work of one operator's priority, oldest first."""

    least: Quantities  # No member's charge is lower.
    charge: Quantities = field(default_factory=dict)  # Of all together.
    works: dict[Work, None] = field(default_factory=dict)
    # The same work by user, and then by that user's own priority. It is None until it is needed.
    _by_user: dict[str, dict[int, dict[Work, None]]] | None = None

    def add(self, work: Work) -> None:
        self.works[work] = None
        if self._by_user is not None:
            self._by_user.setdefault(work.user, {}).setdefault(work.own_priority, {})[work] = None
        elif work.own_priority:
            self._index_by_user()
        self.add_charge(work.charge)

    def remove(self, work: Work) -> None:
        del self.works[work]
        if self._by_user is not None:
            of_user = self._by_user[work.user]
            del of_user[work.own_priority][work]
            if not of_user[work.own_priority]:
                del of_user[work.own_priority]
            if not of_user:
                del self._by_user[work.user]
        quantities.subtract(self.charge, work.charge)

    def below(self, standing: Standing) -> Iterator[dict[Work, None]]:
        """Yield that user's less urgent work by rising priority."""
        if self._by_user is None and standing.own_priority > 0:
            self._index_by_user()
        of_user = self._by_user.get(standing.user, {}) if self._by_user else {}
        return (of_user[each] for each in sorted(of_user) if each < standing.own_priority)

    def _index_by_user(self) -> None:
        self._by_user = {}
        for work in self.works:
            self._by_user.setdefault(work.user, {}).setdefault(work.own_priority, {})[work] = None

    def add_charge(self, charge: Quantities) -> None:
        quantities.add(self.charge, charge)
        if charge is not self.least:
            self.least = quantities.common(self.least, charge)


def age_order(work: Work) -> tuple[float, int]:
    """Return the key that sorts the oldest work first."""
    return work.seniority


class Workload:
    """All running work. `is_exempt` says, of a framework's id, that its work is never a victim."""

    def __init__(self, is_exempt: Callable[[str], bool]) -> None:
        self._is_exempt = is_exempt
        self._serials = itertools.count()
        self._gangs: dict[tuple[FrameworkRole, str], Work] = {}
        self._unsorted: set[Role] = set()  # Those with a bucket that is out of order.
        self.by_role: dict[Role, dict[int, Bucket]] = {}  # Then by priority.
        self.by_agent: dict[AgentLedger, dict[WorkPart, None]] = {}
        self.exempt_charge: dict[Role, Quantities] = {}
        self.leaving: dict[WorkPart, float] = {}  # Until when each is counted on to end.
        self.stand_ins: set[Work] = set()  # Victims in the place of more urgent work of their user.
        self.idle: dict[Work, None] = {}  # That of which every part with GPUs is idle.

    def add_task(
        self,
        framework_role: FrameworkRole,
        name: str,
        agent: AgentLedger,
        resources: Resources,
        started_at: float,
        *,
        user: str = "",
        priority: int = 0,
        own_priority: int = 0,
        has_displaced: bool = False,
        gang_id: str | None = None,
        executor: WorkPart | None = None,
    ) -> WorkPart:
        """Add a task, and return the handle for `remove`."""
        work = self._gangs.get((framework_role, gang_id)) if gang_id else None
        if work is None:
            seniority = started_at, next(self._serials)
            work = Work(framework_role, user, priority, started_at, seniority, gang_id)
            work.own_priority, work.has_displaced = own_priority, has_displaced
            if gang_id:
                self._gangs[framework_role, gang_id] = work
        else:
            self._raise_priority(work, priority, own_priority)
        part = WorkPart(work, name, agent, resources, executor.work if executor else None)
        self._add_part(part)
        if part.executor and part.executor.tasks is not None:
            part.executor.tasks[part] = None
            self._raise_priority(part.executor, priority, own_priority)
        if self.idle:
            self._update_idle(work)
        return part

    def add_executor(
        self,
        framework_role: FrameworkRole,
        name: str,
        agent: AgentLedger,
        resources: Resources,
        started_at: float,
    ) -> WorkPart:
        """Add an executor, and return the handle for `remove` and for its tasks' `add_task`."""
        seniority = started_at, next(self._serials)
        work = Work(framework_role, framework_role.owner, 0, started_at, seniority, tasks={})
        part = WorkPart(work, name, agent, resources)
        self._add_part(part)
        return part

    def remove(self, part: WorkPart) -> None:
        """Forget a task or an executor that has ended."""
        work = part.work
        work.parts.remove(part)
        del self.by_agent[part.agent][part]
        if not self.by_agent[part.agent]:
            del self.by_agent[part.agent]
        self.leaving.pop(part, None)
        if part.executor and part.executor.tasks:
            del part.executor.tasks[part]
        if work.parts:
            scalars = quantities.excess(work.scalars, unshared(part.resources).scalars)
            charge = quantities.excess(work.charge, unreserved(part.resources).scalars)
            self._resize(work, scalars, charge)
        else:
            self._unindex(work)
            self._gangs.pop((work.framework_role, work.gang_id or ""), None)
        if part.idle or work.gang_id:
            self._update_idle(work)

    def set_idle(self, part: WorkPart, is_idle: bool) -> None:
        """Say whether it holds GPUs that it has long left unused. Such work is a cheaper victim."""
        part.idle = is_idle
        self._update_idle(part.work)

    def set_priority(self, work: Work, priority: int, own_priority: int) -> None:
        self._unindex(work)
        work.priority, work.own_priority = priority, own_priority
        self._index(work)

    def mark_leaving(self, part: WorkPart, until: float = math.inf) -> None:
        """Note that it is being killed. Rounds count its resources as free until `until`."""
        part.dying = True
        self.leaving[part] = until

    def exchange_places(self, spared: Work, stand_ins: list[Work]) -> None:
        """Let victims change places, in order of age, with the work for which they stand in.

        Later rounds then find for all other users what they would have found without the exchange.
        The spared work gains a place only from stand-ins that are at least as large together.
        """
        own, theirs = spared.seniority, max(map(age_order, stand_ins))
        if quantities.covers(quantities.total(*(w.scalars for w in stand_ins)), spared.scalars):
            spared.seniority = min(own, theirs)
        for work in stand_ins:
            work.seniority = max(own, work.seniority)
        self.stand_ins.update(stand_ins)
        self._unsorted.add(spared.framework_role.role)

    def end_exemption(self, framework_role: FrameworkRole) -> None:
        """Put its work into buckets, now that its framework has ceased to be exempt."""
        works = dict.fromkeys(
            part.work
            for agent in framework_role.allocated_on
            for part in self.by_agent.get(agent, ())
            if part.work.framework_role is framework_role
        )
        for work in works:
            self._unindex(work)
            self._index(work)

    def buckets(self, role: Role) -> dict[int, Bucket]:
        """Return the buckets of the role's own frameworks by priority, each in order of age."""
        buckets = self.by_role.get(role, {})
        if role in self._unsorted:
            self._unsorted.remove(role)
            for bucket in buckets.values():
                bucket.works = dict.fromkeys(sorted(bucket.works, key=age_order))
        return buckets

    def has_below(self, standing: Standing) -> bool:
        """Return whether `below` would yield anything."""
        return any(self.below(standing))

    def below(self, standing: Standing) -> Iterator[dict[Work, None]]:
        """Yield that user's less urgent work by rising priority, each in the order it was added."""
        bucket = self.by_role.get(standing.role, {}).get(standing.priority)
        return bucket.below(standing) if bucket else iter(())

    def _add_part(self, part: WorkPart) -> None:
        work = part.work
        scalars = charge = part.resources.scalars
        if not part.resources.plain:
            scalars, charge = unshared(part.resources).scalars, unreserved(part.resources).scalars
        if work.parts:
            self._resize(
                work, quantities.total(work.scalars, scalars), quantities.total(work.charge, charge)
            )
        else:
            work.scalars, work.charge = scalars, charge
            self._index(work)
        work.parts.append(part)
        self.by_agent.setdefault(part.agent, {})[part] = None

    def _resize(self, work: Work, scalars: Quantities, charge: Quantities) -> None:
        """Change the size of a gang, which keeps its place in its bucket."""
        if work.bucket is None:
            self._unindex(work)
            work.scalars, work.charge = scalars, charge
            self._index(work)
        else:
            quantities.subtract(work.bucket.charge, work.charge)
            work.scalars, work.charge = scalars, charge
            work.bucket.add_charge(charge)

    def _update_idle(self, work: Work) -> None:
        with_gpus = (part for part in work.parts if "gpus" in part.resources.scalars)
        if "gpus" in work.scalars and work.parts and all(part.idle for part in with_gpus):
            self.idle[work] = None
        else:
            self.idle.pop(work, None)

    def _raise_priority(self, work: Work, priority: int, own_priority: int) -> None:
        """Make a gang or an executor as urgent as its most urgent task."""
        if priority > work.priority or own_priority > work.own_priority:
            self.set_priority(
                work, max(priority, work.priority), max(own_priority, work.own_priority)
            )

    def _index(self, work: Work) -> None:
        role = work.framework_role.role
        if self._is_exempt(work.framework_role.framework_id):
            work.bucket = None
            quantities.add(self.exempt_charge.setdefault(role, {}), work.charge)
            return
        buckets = self.by_role.setdefault(role, {})
        if (bucket := buckets.get(work.priority)) is None:
            bucket = buckets[work.priority] = Bucket(work.charge)
        elif next(reversed(bucket.works)).seniority > work.seniority:
            self._unsorted.add(role)
        work.bucket = bucket
        bucket.add(work)

    def _unindex(self, work: Work) -> None:
        role = work.framework_role.role
        if work.bucket is None:
            charge = self.exempt_charge.pop(role, {})
            quantities.subtract(charge, work.charge)
            if charge:
                self.exempt_charge[role] = charge
            return
        buckets = self.by_role[role]
        bucket = buckets[work.priority]
        bucket.remove(work)
        if not bucket.works:
            del buckets[work.priority]
        if not buckets:
            del self.by_role[role]
            self._unsorted.discard(role)
