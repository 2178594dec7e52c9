"""Usage hour by hour, for reports.

It is kept as one encoded record for each day, role and user. That is the form in which it is
stored, so a new master decodes only what somebody asks for.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from runrig._internal.scheduling.usage.budgets import Usage

HOUR = 3600
DAY = 86400
DAYS_KEPT = 400


class Hour(msgspec.Struct, array_like=True, gc=False):
    """One user's usage in one role, from `first` to `last`, which are in one hour of UTC."""

    first: float
    last: float
    allocated: Usage = {}
    used: Usage = {}  # What its tasks really used, as far as that was measured.

    def merge(self, other: "Hour") -> None:
        """Add all of `other`, which is of the same hour."""
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)
        add_usage(self.allocated, other.allocated)
        add_usage(self.used, other.used)

    def add(self, other: "Hour", since: float, until: float) -> None:
        """Add what `other` has between two times. Use within it is taken to have been even."""
        if since <= other.first and other.last <= until:
            part = 1.0
        elif (seconds := min(other.last, until) - max(other.first, since)) > 0:
            part = seconds / (other.last - other.first)
        else:
            return
        add_usage(self.allocated, other.allocated, part)
        add_usage(self.used, other.used, part)


class DayKey(NamedTuple):
    """Names one record of the history."""

    day: int  # Since the epoch.
    role: str
    user: str


Day = bytes | list[Hour]  # Encoded, unless it has changed since.
_decode = functools.partial(msgspec.json.decode, type=list[Hour])


def add_usage(target: Usage, amounts: Mapping[str, float], factor: float = 1.0) -> None:
    """Add `amounts` times `factor` to `target`, in place."""
    for name, amount in amounts.items():
        target[name] = target.get(name, 0.0) + amount * factor


def hours_of(day: Day) -> list[Hour]:
    return _decode(day) if isinstance(day, bytes) else day


class History:
    """The hours that the accounts have finished with."""

    def __init__(self) -> None:
        self._days: dict[int, dict[tuple[str, str], Day]] = {}
        self._changed: dict[DayKey, None] = {}

    def load(self, key: DayKey, encoded: bytes) -> None:
        self._days.setdefault(key.day, {})[key.role, key.user] = encoded

    def add(self, role: str, user: str, hour: Hour) -> None:
        """Take over an hour, or merge it with the one that is there."""
        day = int(hour.first // DAY)
        of_day = self._days.setdefault(day, {})
        hours = of_day[role, user] = hours_of(of_day.get((role, user), []))
        self._changed[DayKey(day, role, user)] = None
        for known in reversed(hours):
            if known.first // HOUR == hour.first // HOUR:
                known.merge(hour)
                return
        hours.append(hour)

    def days(self, since: float, until: float) -> Iterator[tuple[tuple[str, str], Day]]:
        """Yield the role, user and record of all that may have usage between two times."""
        for day, records in self._days.items():
            if since < (day + 1) * DAY and day * DAY <= until:
                yield from records.items()

    def take_changes(self, now: float) -> dict[DayKey, bytes | None]:
        """Return the records that have changed since the last call, and None for those too old."""
        changes: dict[DayKey, bytes | None] = {}
        for key in self._changed:
            records, owner = self._days[key.day], (key.role, key.user)
            records[owner] = changes[key] = msgspec.json.encode(records[owner])
        self._changed.clear()
        oldest = now // DAY - DAYS_KEPT
        if self._days and min(self._days) < oldest:
            for day in [day for day in self._days if day < oldest]:
                changes |= dict.fromkeys(DayKey(day, *owner) for owner in self._days.pop(day))
        return changes
