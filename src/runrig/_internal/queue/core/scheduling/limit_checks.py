"""Keeping one pass over a role's offers within user limits, model limits and budgets.

A class that a limit holds back reserves no agent, so it is in no other user's way. It reserves only
under that limit, as `backfill` has it. Otherwise the smaller tasks that share the limit would take
each bit of it as it came free.
"""

from runrig._internal.queue.core.model.limits import counted_on
from runrig._internal.queue.core.model.pending import SchedulingClass
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.scheduling import backfill
from runrig._internal.resources import Quantities, gpus, quantities
from runrig._internal.scheduling.holdings import PassedLimit

_Limit = tuple[str, str | None, str]  # As in `PassedLimit`: the role, the user and the name.


class LimitChecks:
    """Says which tasks the limits let start, in one pass. Classes must come to it in order."""

    def __init__(self, queue: QueueState) -> None:
        self._queue, self._limits = queue, queue.limits
        # By user, or None for all: the first class that each limit has held back.
        self._first: dict[str | None, dict[_Limit, tuple[SchedulingClass, PassedLimit]]] = {}
        self._reservations: dict[_Limit, backfill.BackfillReservation | None] = {}

    def holds_back(self, job_class: SchedulingClass) -> bool:
        """Return whether a class that has found no place could start nowhere, and note that."""
        if self._limits.is_stopped(job_class):
            return True
        if passed := self._limits.passed_by(job_class):
            limit = (passed.role, passed.user, passed.name)
            self._first.setdefault(passed.user, {}).setdefault(limit, (job_class, passed))
        return passed is not None

    def amounts_on(self, job_class: SchedulingClass, agent_id: str) -> Quantities:
        """Return what one task of the class counts as on the agent."""
        shape = job_class.key.shape
        return counted_on(shape.quantities, shape, self._queue.inventory.agents.get(agent_id))

    def allows(
        self, job_class: SchedulingClass, agent_id: str, beside: Quantities, is_claimed: bool
    ) -> bool:
        """Return whether a task may start on the agent, `beside` the rest of its gang.

        No reservation withholds room that `is_claimed`, since tasks have been preempted for it.
        """
        each = self.amounts_on(job_class, agent_id)
        if self._limits.is_stopped(job_class):
            return False
        if self._limits.passed_with(job_class, quantities.total(each, beside)):
            return False
        reservations = [] if is_claimed else self._reservations_against(job_class, each)
        return all(one.allows(job_class, agent_id, self._queue.now) for one in reservations)

    def note_start(self, job_class: SchedulingClass, agent_id: str) -> None:
        """Record that a task which it allowed has started."""
        each = self.amounts_on(job_class, agent_id)
        for reservation in self._reservations_against(job_class, each):
            reservation.lend(job_class, agent_id, self._queue.now)

    def all_reservations(self) -> list[backfill.BackfillReservation]:
        """Return those of the classes that have been held back so far."""
        firsts = (first for by_limit in self._first.values() for first in by_limit.values())
        return list(filter(None, (self._reserve(*first) for first in firsts)))

    def _reservations_against(
        self, job_class: SchedulingClass, amounts: Quantities
    ) -> list[backfill.BackfillReservation]:
        """Return those under the limits that `amounts` count against. They are made at need."""
        found = []
        for user in (job_class.key.user, None):
            for limit, (first, passed) in self._first.get(user, {}).items():
                if passed.name in amounts:
                    if limit not in self._reservations:
                        self._reservations[limit] = self._reserve(first, passed)
                    if reservation := self._reservations[limit]:
                        found.append(reservation)
        return found

    def _reserve(
        self, job_class: SchedulingClass, passed: PassedLimit
    ) -> backfill.BackfillReservation | None:
        holder = (passed.role, passed.user)
        left = passed.limit - self._limits.in_frameworks.get(holder, {}).get(passed.name, 0)
        resource = gpus.resource_in(passed.name)
        runs = self._limits.runs_of(holder, passed.name)
        return backfill.reserve_under(self._queue, job_class, {resource: max(0, left)}, runs)
