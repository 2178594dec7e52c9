"""What a replay did, and the figures that follow from it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runrig._internal.simulation.traces import SkipReason, Trace, TraceJob


class Interval(NamedTuple):
    start: float
    end: float


@dataclass(eq=False, slots=True)
class JobRecord:
    """One job's. Times are seconds of the replay's clock."""

    job: TraceJob
    submitted: float
    guaranteed: bool = False  # When submitted, it fitted in what its role's guarantee had left.
    runs: list[Interval] = field(default_factory=list)  # All but the last were preempted.

    @property
    def wait(self) -> float:
        """Until its first start."""
        return self.runs[0].start - self.submitted


@dataclass
class ReplayResult:
    cpus: float
    finished: list[JobRecord] = field(default_factory=list)
    skipped: Counter[SkipReason] = field(default_factory=Counter)

    @property
    def span(self) -> float:
        """From the first submission, at which the clock starts, to the last finish."""
        return max((each.runs[-1].end for each in self.finished), default=0)


def report(trace: Trace, outcome: ReplayResult) -> dict[str, Any]:
    """The document that `--json` prints. Fields are only ever added."""
    skipped = trace.skipped + outcome.skipped
    capacity = outcome.cpus * outcome.span
    by_role: dict[str, list[JobRecord]] = {}
    for history in outcome.finished:
        by_role.setdefault(history.job.role, []).append(history)
    return {
        "jobs_read": trace.jobs_read,
        "jobs_skipped": {reason.value: skipped[reason] for reason in SkipReason if skipped[reason]},
        **_figures(outcome.finished, capacity),
        "utilisation_during_arrivals": _utilisation_during_arrivals(outcome),
        "cpus": outcome.cpus,
        "span_s": round(outcome.span, 3),
        "unreadable_lines": list(trace.unreadable),
        "guaranteed": _figures([each for each in outcome.finished if each.guaranteed], capacity),
        "roles": {role: _figures(by_role[role], capacity) for role in sorted(by_role, key=_order)},
    }


def _percentile(ascending: Sequence[float], percent: int) -> float:
    """By nearest rank, so it is always one of the values."""
    return ascending[math.ceil(len(ascending) * percent / 100) - 1]


def _figures(histories: list[JobRecord], capacity: float) -> dict[str, Any]:
    waits = sorted(round(each.wait, 3) for each in histories)
    useful = math.fsum(each.job.processors * each.job.run_time for each in histories)
    losses = [
        each.job.processors * (run.end - run.start) for each in histories for run in each.runs[:-1]
    ]
    lost = math.fsum(losses)
    return {
        "jobs_finished": len(histories),
        "cpu_seconds": round(useful, 3),
        "utilisation": useful / capacity if capacity else 0.0,
        "wait_p50_s": _percentile(waits, 50) if waits else None,
        "wait_p99_s": _percentile(waits, 99) if waits else None,
        "wait_max_s": max(waits, default=None),
        "preemptions": len(losses),
        "work_lost": lost / (useful + lost) if lost else 0.0,
    }


def _utilisation_during_arrivals(outcome: ReplayResult) -> float | None:
    """One long job can stretch the whole span so far that it hides what a policy does."""
    if not (until := max((each.submitted for each in outcome.finished), default=0)):
        return None
    useful = math.fsum(
        each.job.processors * max(0, min(each.runs[-1].end, until) - each.runs[-1].start)
        for each in outcome.finished
    )
    return useful / (outcome.cpus * until)


def _order(role: str) -> tuple[bool, int, str]:
    """User 7 comes before user 10."""
    return (False, len(role), role) if role.isdecimal() else (True, 0, role)
