"""The jobs that wait only to learn their image's digest. `pinning.py` has the rules."""

from dataclasses import dataclass, field
from typing import NamedTuple

from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.records import Shape


class Need(NamedTuple):
    """Jobs that agree in these can share a question."""

    image: str
    shape: Shape
    role: str
    service: int | None  # Its id. It never gives up, so it backs off alone.


def need_of(job: Job) -> Need | None:
    plan = job.spec
    if not (plan.image and job.needs_digest):
        return None
    return Need(plan.image, plan.shape, plan.role, job.id if plan.service else None)


@dataclass
class Search:
    jobs: dict[Job, None] = field(default_factory=dict)
    failures: int = 0  # In a row.
    failing_since: float | None = None
    cause: str | None = None


class Unresolved:
    """A search is due, or else has a question out or a timer set."""

    def __init__(self) -> None:
        self.searches: dict[Need, Search] = {}
        self.due: dict[Need, None] = {}
        self._needs: dict[Job, Need] = {}

    def update(self, job: Job) -> None:
        old, new = self._needs.get(job), need_of(job)
        if old == new:
            return
        if old:
            del self._needs[job], self.searches[old].jobs[job]
        if new:
            if new not in self.searches:
                self.searches[new], self.due[new] = Search(), None
            self._needs[job], self.searches[new].jobs[job] = new, None
