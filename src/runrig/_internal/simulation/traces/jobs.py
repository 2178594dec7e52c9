"""A trace's jobs, and the checks that every format shares."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from runrig._internal.resources.names import role_problem

MAX_JOBS = 2_000_000
MAX_NAMED_LINES = 100
MAX_SECONDS = 10**10  # Unix times until 2286. Up to here a double still holds milliseconds.
UNKNOWN = -1
UNKNOWN_USER = "unknown"


class TraceError(Exception):
    """A file that cannot be used at all, and why."""


class SkipReason(StrEnum):
    """Why a job did not run. The values are the keys of `jobs_skipped` in --json."""

    UNREADABLE = "unreadable_line"
    UNKNOWN_SUBMIT_TIME = "unknown_submit_time"
    UNKNOWN_RUN_TIME = "unknown_run_time"
    NEGATIVE_RUN_TIME = "negative_run_time"
    NO_PROCESSORS = "no_processors"
    TOO_MANY_PROCESSORS = "more_processors_than_cluster"
    TOO_MUCH_MEMORY = "memory_fits_nowhere"
    OVER_LIMIT = "over_role_limit"
    OVER_USER_LIMIT = "over_user_limit"
    OVER_MAX_TIME = "over_max_time"
    NO_BUDGET = "no_budget"
    NOT_A_MEMBER = "not_a_member"
    HELD_IDLE = "needs_others_guarantees"
    REFUSED = "refused_by_queue"
    NEVER_STARTED = "never_started"


@dataclass(frozen=True, slots=True)
class TraceJob:
    """One job, as the trace recorded it. Times are in seconds."""

    line: int
    user: str
    role: str
    submit_time: float
    run_time: float
    processors: int
    mem_per_processor: float = 0  # In MB.
    priority: int = 0
    time_limit: float | None = None


@dataclass
class Trace:
    """The jobs that a file holds, and a count of those that cannot be replayed."""

    jobs: list[TraceJob] = field(default_factory=list)
    skipped: Counter[SkipReason] = field(default_factory=Counter)
    unreadable: dict[int, str] = field(default_factory=dict)  # The first few lines, and why.
    ignored_columns: list[str] = field(default_factory=list)

    @property
    def jobs_read(self) -> int:
        return len(self.jobs) + self.skipped.total()

    def add(self, line: int, parse: Callable[[], TraceJob]) -> None:
        """Add the job that `parse` returns, or count why not. Its ValueError means unreadable."""
        if self.jobs_read == MAX_JOBS:
            raise TraceError(f"line {line}: more than {MAX_JOBS:,} jobs; replay it in parts")
        try:
            job = parse()
        except ValueError as error:
            self.skipped[SkipReason.UNREADABLE] += 1
            if len(self.unreadable) < MAX_NAMED_LINES:
                self.unreadable[line] = str(error)
        else:
            if reason := _defect(job):
                self.skipped[reason] += 1
            else:
                self.jobs.append(job)


def _defect(job: TraceJob) -> SkipReason | None:
    if job.submit_time < 0:
        return SkipReason.UNKNOWN_SUBMIT_TIME
    if job.run_time < 0:
        return (
            SkipReason.UNKNOWN_RUN_TIME if job.run_time == UNKNOWN else SkipReason.NEGATIVE_RUN_TIME
        )
    return SkipReason.NO_PROCESSORS if job.processors < 1 else None


def parse_number(text: str, what: str, largest: float = MAX_SECONDS) -> float:
    """Return the number, or raise a ValueError that calls it `what`."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise ValueError(f"{what} is {text[:40]!r}, which is not a number")
    if abs(number) > largest:
        raise ValueError(f"{what} is {text[:40]!r}, which is beyond {largest:,}")
    return number


def parse_whole_number(text: str, what: str) -> int:
    if not (number := parse_number(text, what, 2**31 - 1)).is_integer():
        raise ValueError(f"{what} is {text[:40]!r}, which is not a whole number")
    return int(number)


def parse_time_limit(text: str, what: str) -> float | None:
    """Return the seconds, or None for the 0 or -1 with which traces say that there was no limit."""
    return seconds if (seconds := parse_number(text, what, math.inf)) > 0 else None


def parse_role(text: str, what: str) -> str:
    if not text.isprintable():
        raise ValueError(f"{what} is not printable UTF-8 text")
    if problem := role_problem(text):
        raise ValueError(f"{what} cannot name a role: {problem}")
    return text
