"""One user's waiting jobs in one role, and which of them the allocator is told of."""

import bisect
import itertools
import math

from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.model import FrameworkRole, ResourceRequest
from runrig._internal.simulation.replay.report import JobRecord
from runrig._internal.simulation.shapes import need_of

WINDOW = 8
MOST_REQUESTS = 1000  # What a master takes.


class UserQueue:
    """Jobs stand by falling priority, then as submitted.

    The first few are asked for together, so a later one may start first. A framework is offered
    the room that gathers for it, so its small jobs could starve its large one. Therefore a job that
    has been first for `--offer_hold` holds back all that a guarantee does not cover.
    """

    def __init__(
        self, allocator: Allocator, framework_role: FrameworkRole, honours_guarantees: bool
    ) -> None:
        self.framework_role = framework_role
        self.waiting: list[JobRecord] = []
        self.asked_for: dict[ResourceRequest, JobRecord] = {}
        self._allocator = allocator
        self._honours_guarantees = honours_guarantees
        self._first: JobRecord | None = None
        self._holds_back_at = math.inf

    def add(self, history: JobRecord) -> None:
        bisect.insort(self.waiting, history, key=_place)

    def take(self, request: ResourceRequest) -> JobRecord:
        history = self.asked_for.pop(request)
        self.waiting.remove(history)
        if history is self._first:
            self._first = None
        return history

    def state_demand(self, now: float) -> float:
        """Return when to do so again, if nothing else changes."""
        if self.waiting and self.waiting[0] is not self._first:
            self._first = self.waiting[0]
            self._holds_back_at = now + self._allocator.settings.offer_hold
        window = 1 if now >= self._holds_back_at else WINDOW
        chosen = self.waiting[:window]
        if self._honours_guarantees:
            further = itertools.islice(self.waiting, window, MOST_REQUESTS)
            chosen += itertools.takewhile(lambda history: history.guaranteed, further)
        wanted = [(need_of(each.job), each.job.processors) for each in chosen]
        self._allocator.set_demand(self.framework_role, wanted, now)
        self.asked_for = dict(zip(self.framework_role.demand.requests, chosen, strict=True))
        return self._holds_back_at if window > 1 and len(chosen) > 1 else math.inf


def _place(history: JobRecord) -> tuple[int, float, int]:
    return -history.job.priority, history.submitted, history.job.line
