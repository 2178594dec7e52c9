"""The jobs that wait only to learn their image's digest.

`execution/image_digests.py` has the rules.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.records import Shape


class LookupKey(NamedTuple):
    """Jobs that agree in these can share a lookup."""

    image: str
    shape: Shape
    role: str
    service: int | None  # Its id. A service never gives up, so it backs off alone.


def lookup_key(job: Job) -> LookupKey | None:
    """Return the key of the lookup that the job needs now, if it needs one."""
    spec = job.spec
    if not (spec.image and job.needs_digest):
        return None
    return LookupKey(spec.image, spec.shape, spec.role, job.id if spec.service else None)


@dataclass
class DigestLookup:
    """The jobs that wait for one lookup, and how it has fared."""

    jobs: dict[Job, None] = field(default_factory=dict)
    failures: int = 0  # In a row.
    failing_since: float | None = None
    cause: str | None = None


class DigestLookups:
    """All lookups. Each is due, lacks an agent, has a question out, or has a timer set."""

    def __init__(self) -> None:
        self.by_key: dict[LookupKey, DigestLookup] = {}
        self.due: dict[LookupKey, None] = {}
        self.without_agent: dict[LookupKey, None] = {}
        self._keys: dict[Job, LookupKey] = {}

    def update(self, job: Job) -> None:
        """Put the job in the lookup that it now needs, if any."""
        old, new = self._keys.get(job), lookup_key(job)
        if old == new:
            return
        if old:
            del self._keys[job], self.by_key[old].jobs[job]
            if old in self.without_agent and not self.by_key[old].jobs:
                del self.without_agent[old], self.by_key[old]
        if new:
            if new not in self.by_key:
                self.by_key[new], self.due[new] = DigestLookup(), None
            self._keys[job], self.by_key[new].jobs[job] = new, None

    def note_agents_changed(self) -> None:
        """Make the lookups that lacked an agent due again."""
        self.due |= self.without_agent
        self.without_agent.clear()
