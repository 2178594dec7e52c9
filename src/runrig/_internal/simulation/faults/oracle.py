"""What really happened in a run, recorded apart from the cores, to check them against."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from runrig.wire import mesos

ONCE_ONLY = "once"  # The command of jobs with --no-requeue.


class PossibleValues:
    """The values that a setting may have: the last acknowledged, and any attempted since."""

    def __init__(self) -> None:
        self._tried: list[object] = [None]
        self._acknowledged = 0

    def attempt(self, value: object) -> int:
        """Record that the value may now be stored, and return a number for `acknowledge`."""
        self._tried.append(value)
        return len(self._tried) - 1

    def acknowledge(self, attempt: int) -> None:
        self._acknowledged = max(self._acknowledged, attempt)

    @property
    def possible(self) -> list[object]:
        return self._tried[self._acknowledged :]


@dataclass
class TaskFacts:
    """What one task's process did, and what its framework heard of it."""

    starts: int = 0
    host: str = ""
    agent_id: str = ""
    is_of_job: bool = False
    is_once_only: bool = False
    role: str = ""
    cpus: int = 0  # In thousandths, as is the next.
    executor_cpus: int = 0
    launched_at: float = 0.0  # When its agent was told of it.
    started_at: float = 0.0
    ended_at: float = math.inf
    unwarned_seconds: float = math.inf  # From its start to its time limit, or to the notice of it.
    is_running: bool = False
    is_paused: bool = False
    outcome: mesos.TaskState | None = None  # If its process ended by itself, or said it was done.
    is_owed: bool = False  # Its framework must come to hear of that outcome.
    was_told_to_end: bool = False
    is_given_up: bool = False  # An operator has marked its agent gone.
    heard: list[mesos.TaskStatus] = field(default_factory=list)


@dataclass
class Deferral:
    """A time in which no attempt of a job may begin."""

    reason: str
    since: float
    until: float


class Oracle:
    """Every change that a client attempted, and every task's facts."""

    def __init__(self) -> None:
        # By what is set, such as ("weight", role) or ("volume", host, id).
        self.settings: defaultdict[tuple[str, ...], PossibleValues] = defaultdict(PossibleValues)
        self.tasks: defaultdict[str, TaskFacts] = defaultdict(TaskFacts)
        # By a job's id, or before that is known by its submission's key.
        self.deferrals: defaultdict[int | str, list[Deferral]] = defaultdict(list)
