"""The agents that each job is kept off for now. `sick_agents.py` has the rules.

None of this is stored. After a restart the queue learns it again.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from runrig._internal.queue.core.model.job import Job

_MOST_SUBJECTS = 10_000
_MOST_WORDS, _LONGEST_WORD = 50, 500
_SCRIPTS = (".py", ".sh", ".R", ".jl", ".pl", ".js", ".rb", ".jar")


class Program(NamedTuple):
    """Jobs that agree in these are taken to need the same of a machine."""

    user: str
    directory: str | None
    image: str | None
    words: tuple[str, ...]  # What is run, and the names of its options, but none of its inputs.


def program_of(job: Job) -> Program:
    plan = job.spec
    command = (plan.command,) if isinstance(plan.command, str) else plan.command
    words = " ".join(word[:_LONGEST_WORD] for word in command[:_MOST_WORDS]).split()[:_MOST_WORDS]
    kept = words[:1] + [
        word.partition("=")[0]
        for before, word in itertools.pairwise(words)
        if word.startswith("-") or word.endswith(_SCRIPTS) or before in ("-c", "-m")
    ]
    return Program(plan.user, plan.cwd or plan.directory, plan.image, tuple(kept))


# Failed launches count against an agent for one job, by its id. Failed runs count for a program.
Subject = int | Program


@dataclass(slots=True)
class Streak:
    """A subject's failures on one agent, since it last succeeded there."""

    host: str
    since: float
    failures: int = 0
    cause: str = ""
    until: float | None = None  # Set while the agent is set aside.
    pause: float = 0.0  # For how long it last was.


@dataclass(slots=True)
class Fortunes:
    """How a subject has fared since its first failure."""

    streaks: dict[str, Streak] = field(default_factory=dict)  # By agent id.
    set_aside: dict[str, Streak] = field(default_factory=dict)  # Those of them with an `until`.
    successes: int = 0
    succeeded_at: float = 0.0
    usual_failures: int = 0  # Those that a success on the same agent followed.


class Avoidance:
    def __init__(self) -> None:
        self.fortunes: dict[Subject, Fortunes] = {}
        self.for_retry: dict[Job, set[str]] = {}  # The agents that its next launch is to leave out.

    def of(self, subject: Subject) -> Fortunes:
        """For noting a failure. The subject that has gone longest without one makes way."""
        found = self.fortunes[subject] = self.fortunes.pop(subject, Fortunes())
        if len(self.fortunes) > _MOST_SUBJECTS:
            del self.fortunes[next(iter(self.fortunes))]
        return found

    def excluded_for(self, job: Job) -> dict[str, Streak]:
        found: dict[str, Streak] = {}
        for subject in (program_of(job), job.id) if self.fortunes else ():
            if fortunes := self.fortunes.get(subject):
                found |= fortunes.set_aside
        return found

    def update(self, job: Job) -> None:
        if self.fortunes or self.for_retry or job.avoided:
            job.avoided = frozenset([*self.excluded_for(job), *self.for_retry.get(job, ())])

    def failing(self, job: Job) -> Collection[str]:
        """The agents on which the last task of its program has failed."""
        fortunes = self.fortunes.get(program_of(job)) if self.fortunes else None
        return fortunes.streaks if fortunes else ()
