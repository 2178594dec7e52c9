"""Resource hours by role and user, kept hour by hour."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Literal

from runrig._internal.jobs import api
from runrig._internal.queue.core.model.amounts import Amounts
from runrig._internal.queue.core.model.job import Run
from runrig._internal.queue.core.model.journal import QueueJournal
from runrig._internal.queue.core.model.records import HourlyUsage

DAYS_KEPT = 400
_HOUR = 3600


class UsageLedger:
    """What ended attempts have held, by hour, role and user. Each hour is one stored record."""

    def __init__(self, journal: QueueJournal) -> None:
        self._journal = journal
        self._hours: dict[int, dict[tuple[str, str], HourlyUsage]] = {}

    def load(self, hour: int, uses: list[HourlyUsage]) -> None:
        self._hours[hour] = {(use.role, use.user): use for use in uses}

    def charge(self, run: Run, end: float) -> None:
        """Add an ended attempt. It counts from its launch, when it took its resources."""
        oldest = int(end // _HOUR) - DAYS_KEPT * 24
        for hour in range(
            max(oldest, int(run.attempt.launched_at // _HOUR)), int(end // _HOUR) + 1
        ):
            if hour not in self._hours:
                self._forget_before(oldest)
            self._add(hour, _usage_of(run, hour * _HOUR, min(end, (hour + 1) * _HOUR)))

    def report(
        self,
        running: Iterable[Run],
        since: float,
        now: float,
        by: Literal["role", "user"],
        hidden: Container[str],
    ) -> api.Usage:
        """Return the hours since a time, with those of running attempts, but for `hidden` users.

        Use within an hour that is only partly covered is taken to have been even.
        """
        hours: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        for use in (*self._since(since), *(_usage_of(run, since, now) for run in running)):
            if use.user in hidden:
                continue
            part = 1 if use.first >= since else (use.last - since) / (use.last - use.first)
            sums = hours[use.role if by == "role" else use.user]
            for name, amount in (*zip(Amounts._fields, use.used, strict=True), *use.other.items()):
                sums[name] += amount * part / 1000 / _HOUR
        return api.Usage(by=by, rows=tuple(_row(*each) for each in sorted(hours.items())))

    def users(self) -> set[str]:
        return {user for uses in self._hours.values() for _, user in uses}

    def _since(self, since: float) -> Iterator[HourlyUsage]:
        for hour, uses in self._hours.items():
            if (hour + 1) * _HOUR > since:
                yield from (use for use in uses.values() if use.last > since)

    def _add(self, hour: int, use: HourlyUsage) -> None:
        uses = self._hours.setdefault(hour, {})
        if old := uses.get((use.role, use.user)):
            use.first, use.last = min(use.first, old.first), max(use.last, old.last)
            (cpus, mem, gpus), more = old.used, use.used
            use.used = (cpus + more[0], mem + more[1], gpus + more[2])
            for name, amount in old.other.items():
                use.other[name] = use.other.get(name, 0) + amount
        uses[use.role, use.user] = use
        self._journal.put(f"usage/{hour}", lambda: list(uses.values()))

    def _forget_before(self, oldest: int) -> None:
        for hour in [hour for hour in self._hours if hour < oldest]:
            del self._hours[hour]
            self._journal.delete(f"usage/{hour}")


def _usage_of(run: Run, start: float, end: float) -> HourlyUsage:
    """Return what the attempt held between two times."""
    attempt = run.attempt
    first = max(start, attempt.launched_at)
    (cpus, mem, gpus), seconds = attempt.amounts, max(0.0, end - first)
    used = (cpus * seconds, mem * seconds, gpus * seconds)
    other = {name: amount * seconds for name, amount in attempt.scalars}
    return HourlyUsage(attempt.role, run.job.spec.user, first, first + seconds, used, other)


def _row(name: str, hours: dict[str, float]) -> api.Usage.Row:
    other = {key: hours[key] for key in sorted(hours) if key not in Amounts._fields}
    return api.Usage.Row(
        name, hours["cpus"], hours["mem"] / 1024, hours["gpus"], resource_hours=other
    )
