"""What a replay did, and the figures that follow from it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runrig._internal.simulation.traces import SkipReason, Trace, TraceJob


class Interval(NamedTuple):
    """When one attempt of a job ran."""

    start: float
    end: float


@dataclass(eq=False, slots=True)
class JobRecord:
    """What became of one job. Times are in seconds from the first submission."""

    job: TraceJob
    submitted: float
    run_time: float  # Less than the job's, if its role's time limits ended it.
    guaranteed: bool = False  # When submitted, it fitted in what its role's guarantee had left.
    runs: list[Interval] = field(default_factory=list)  # All but the last were preempted.

    @property
    def wait(self) -> float:
        """The time from its submission to its first start."""
        return self.runs[0].start - self.submitted


@dataclass
class ReplayResult:
    """The jobs that finished on a cluster of `cpus`, and a count of those that did not run."""

    cpus: float
    finished: list[JobRecord] = field(default_factory=list)
    skipped: Counter[SkipReason] = field(default_factory=Counter)
    first_refusal: str | None = None  # Which job the queue refused first, and why.

    @property
    def span(self) -> float:
        """The time from the first submission to the last finish."""
        return max((each.runs[-1].end for each in self.finished), default=0)


def report(trace: Trace, result: ReplayResult) -> dict[str, Any]:
    """Return the document that `--json` prints. Fields are only ever added."""
    skipped = trace.skipped + result.skipped
    capacity = result.cpus * result.span
    return {
        "jobs_read": trace.jobs_read,
        "jobs_skipped": {reason.value: skipped[reason] for reason in SkipReason if skipped[reason]},
        **_figures(result.finished, capacity),
        "utilisation_during_arrivals": _utilisation_during_arrivals(result),
        "cpus": result.cpus,
        "span_s": round(result.span, 3),
        "jobs_with_time_limit": sum(each.job.time_limit is not None for each in result.finished),
        "jobs_over_time_limit": sum(_outlasts_limit(each.job) for each in result.finished),
        "jobs_ended_by_role_time": sum(e.run_time < e.job.run_time for e in result.finished),
        "unreadable_lines": list(trace.unreadable),
        "guaranteed": _figures([each for each in result.finished if each.guaranteed], capacity),
        "roles": _figures_by(lambda job: job.role, result.finished, capacity),
        "users": _figures_by(lambda job: job.user, result.finished, capacity),
    }


def _figures_by(
    name_of: Callable[[TraceJob], str], records: list[JobRecord], capacity: float
) -> dict[str, Any]:
    groups: dict[str, list[JobRecord]] = {}
    for record in records:
        groups.setdefault(name_of(record.job), []).append(record)
    return {name: _figures(groups[name], capacity) for name in sorted(groups, key=_natural_order)}


def _outlasts_limit(job: TraceJob) -> bool:
    return job.time_limit is not None and job.run_time > job.time_limit


def _percentile(ascending: Sequence[float], percent: int) -> float:
    """Return the percentile by nearest rank, so that it is always one of the values."""
    return ascending[math.ceil(len(ascending) * percent / 100) - 1]


def _figures(records: list[JobRecord], capacity: float) -> dict[str, Any]:
    """Return the figures of a group of jobs. `capacity` is the cluster's CPU seconds."""
    waits = sorted(round(each.wait, 3) for each in records)
    useful = math.fsum(each.job.processors * each.run_time for each in records)
    losses = [
        each.job.processors * (run.end - run.start) for each in records for run in each.runs[:-1]
    ]
    lost = math.fsum(losses)
    return {
        "jobs_finished": len(records),
        "cpu_seconds": round(useful, 3),
        "utilisation": useful / capacity if capacity else 0.0,
        "wait_mean_s": round(math.fsum(waits) / len(waits), 3) if waits else None,
        "wait_p50_s": _percentile(waits, 50) if waits else None,
        "wait_p99_s": _percentile(waits, 99) if waits else None,
        "wait_max_s": max(waits, default=None),
        "preemptions": len(losses),
        "work_lost": lost / (useful + lost) if lost else 0.0,
    }


def _utilisation_during_arrivals(result: ReplayResult) -> float | None:
    """Return the utilisation up to the last submission, or None if all came at once.

    One long job can stretch the whole span so far that it hides what a policy does.
    """
    if not (until := max((each.submitted for each in result.finished), default=0)):
        return None
    useful = math.fsum(
        each.job.processors * max(0, min(each.runs[-1].end, until) - each.runs[-1].start)
        for each in result.finished
    )
    return useful / (result.cpus * until)


def _natural_order(name: str) -> tuple[bool, int, str]:
    """Return a sort key that puts user 7 before user 10."""
    return (False, len(name), name) if name.isdecimal() else (True, 0, name)
