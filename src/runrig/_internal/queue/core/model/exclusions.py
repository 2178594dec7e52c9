"""The agents that each job is kept off for now. The API calls them "set aside".

`execution/agent_health.py` has the rules. None of this is stored: after a restart the queue learns
it again.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from runrig._internal.base.backoff import backoff_delay
from runrig._internal.queue.core.model.job import Job

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 30.0, 600.0
_MOST_SUBJECTS = 10_000
_MOST_WORDS, _LONGEST_WORD = 50, 500
_SCRIPTS = (".py", ".sh", ".R", ".jl", ".pl", ".js", ".rb", ".jar")


class Program(NamedTuple):
    """What a job runs. Jobs that agree in this are taken to need the same of a machine."""

    user: str
    directory: str | None
    image: str | None
    words: tuple[str, ...]  # What is run, and the names of its options, but none of its inputs.


def program_of(job: Job) -> Program:
    """Return the job's program: its first word, its scripts and the names of its options."""
    spec = job.spec
    command = (spec.command,) if isinstance(spec.command, str) else spec.command
    words = " ".join(word[:_LONGEST_WORD] for word in command[:_MOST_WORDS]).split()[:_MOST_WORDS]
    kept = words[:1] + [
        word.partition("=")[0]
        for before, word in itertools.pairwise(words)
        if word.startswith("-") or word.endswith(_SCRIPTS) or before in ("-c", "-m")
    ]
    return Program(spec.user, spec.cwd or spec.directory, spec.image, tuple(kept))


# Failed launches count against an agent for one job, by its id. Failed runs count for a program.
Subject = int | Program


@dataclass(slots=True)
class FailureStreak:
    """A subject's failures on one agent, since it last succeeded there."""

    host: str
    since: float
    failures: int = 0
    cause: str = ""
    until: float | None = None  # Set while the agent is excluded.
    exclusions: int = 0  # How often it has been.

    @property
    def pause(self) -> float:
        """For how many seconds the agent was last excluded, or 0 if it never was."""
        if not self.exclusions:
            return 0.0
        return backoff_delay(self.exclusions, FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)


@dataclass(slots=True)
class FailureRecord:
    """How a subject has fared since its first failure."""

    streaks: dict[str, FailureStreak] = field(default_factory=dict)  # By agent id.
    excluded: dict[str, FailureStreak] = field(
        default_factory=dict
    )  # Those of them with an `until`.
    successes: int = 0
    succeeded_at: float = 0.0
    usual_failures: int = 0  # Those that a success on the same agent followed.


class Exclusions:
    """The recent failures of programs and jobs, and the agents that are excluded for them."""

    def __init__(self) -> None:
        self.records: dict[Subject, FailureRecord] = {}
        self.for_retry: dict[Job, set[str]] = {}  # The agents that its next launch is to leave out.

    def record_for(self, subject: Subject) -> FailureRecord:
        """Return a subject's record, to note a failure in. Too many push out the stalest."""
        found = self.records[subject] = self.records.pop(subject, FailureRecord())
        if len(self.records) > _MOST_SUBJECTS:
            del self.records[next(iter(self.records))]
        return found

    def excluded_for(self, job: Job) -> dict[str, FailureStreak]:
        """Return the agents that are excluded for the job or its program, by id."""
        found: dict[str, FailureStreak] = {}
        if not self.records:
            return found
        for subject in (program_of(job), job.id):
            if record := self.records.get(subject):
                found |= record.excluded
        return found

    def update(self, job: Job) -> None:
        """Bring the job's `excluded_agents` up to date."""
        if self.records or self.for_retry or job.excluded_agents:
            job.excluded_agents = frozenset([*self.excluded_for(job), *self.for_retry.get(job, ())])

    def failing(self, job: Job) -> Collection[str]:
        """Return the agents on which the last task of the job's program has failed."""
        record = self.records.get(program_of(job)) if self.records else None
        return record.streaks if record else ()
