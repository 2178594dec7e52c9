"""Resource hours by role and user, kept hour by hour."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

from runrig._internal.jobs import api
from runrig._internal.queue.core.model.job import Run
from runrig._internal.queue.core.model.journal import Journal
from runrig._internal.queue.core.model.records import HourlyUsage

DAYS_KEPT = 400
_HOUR = 3600


class Usage:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._hours: dict[int, dict[tuple[str, str], HourlyUsage]] = {}

    def load(self, hour: int, uses: list[HourlyUsage]) -> None:
        self._hours[hour] = {(use.role, use.user): use for use in uses}

    def charge(self, run: Run, end: float) -> None:
        """For the time from its launch, since it has held its resources from then on."""
        oldest = int(end // _HOUR) - DAYS_KEPT * 24
        for hour in range(
            max(oldest, int(run.attempt.launched_at // _HOUR)), int(end // _HOUR) + 1
        ):
            if hour not in self._hours:
                self._forget_before(oldest)
            self._add(hour, _use(run, hour * _HOUR, min(end, (hour + 1) * _HOUR)))

    def report(
        self,
        running: Iterable[Run],
        since: float,
        now: float,
        by: Literal["role", "user"],
        hidden: frozenset[str],
    ) -> api.Usage:
        sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
        for use in (*self._since(since), *(_use(run, since, now) for run in running)):
            if use.user in hidden:
                continue
            part = 1 if use.first >= since else (use.last - since) / (use.last - use.first)
            for position, amount in enumerate(use.used):
                sums[getattr(use, by)][position] += amount * part / 1000 / _HOUR
        rows = (
            api.Usage.Row(name, cpus, mem / 1024, gpus)
            for name, (cpus, mem, gpus) in sorted(sums.items())
        )
        return api.Usage(by=by, rows=tuple(rows))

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
        uses[use.role, use.user] = use
        self._journal.put(f"usage/{hour}", lambda: list(uses.values()))

    def _forget_before(self, oldest: int) -> None:
        for hour in [hour for hour in self._hours if hour < oldest]:
            del self._hours[hour]
            self._journal.delete(f"usage/{hour}")


def _use(run: Run, start: float, end: float) -> HourlyUsage:
    attempt = run.attempt
    first = max(start, attempt.launched_at)
    (cpus, mem, gpus), seconds = attempt.amounts, max(0.0, end - first)
    used = (cpus * seconds, mem * seconds, gpus * seconds)
    return HourlyUsage(attempt.role, run.job.spec.user, first, first + seconds, used)
