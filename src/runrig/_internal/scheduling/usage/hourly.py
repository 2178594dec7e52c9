"""Usage hour by hour, for reports.

It is kept as one encoded record for each day, role and user. That is the form in which it is
stored, so a new master decodes only what somebody asks for. When there is too much of it, the hours
of the oldest days are merged.
"""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from runrig._internal.scheduling.usage.budgets import Usage

HOUR = 3600
DAY = 86400
DAYS_KEPT = 400
_HOURLY_DAYS = 35  # The latest so many are never merged.
_MOST_BYTES = 64 * 2**20


class Hour(msgspec.Struct, array_like=True, gc=False):
    """One user's usage in one role, within one hour of UTC, or one day once that is merged."""

    first: float
    last: float
    allocated: Usage = {}
    used: Usage = {}  # What its tasks really used, as far as that was measured.

    def merge(self, other: "Hour") -> None:
        """Add all of `other`, and widen the times to include its own."""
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
    """Names one record of the hourly usage."""

    day: int  # Since the epoch.
    role: str
    user: str


Owner = tuple[str, str]  # A role and a user.
_DECODER = msgspec.json.Decoder(list[Hour])


def add_usage(target: Usage, amounts: Mapping[str, float], factor: float = 1.0) -> None:
    """Add `amounts` times `factor` to `target`, in place."""
    for name, amount in amounts.items():
        target[name] = target.get(name, 0.0) + amount * factor


def hours_of(record: bytes) -> list[Hour]:
    return _DECODER.decode(record)


class HourlyUsage:
    """The hours that the accounts have finished with."""

    def __init__(self) -> None:
        self._days: dict[int, dict[Owner, bytes]] = {}
        self._open: dict[DayKey, list[Hour]] = {}  # Decoded, and newer than in `_days`.
        self._changed: dict[DayKey, bytes | None] = {}
        self._size = 0  # Of the records in `_days`.
        self._merged_through = -1  # A day.

    def load(self, key: DayKey, record: bytes) -> None:
        records, owner = self._days.setdefault(key.day, {}), (key.role, key.user)
        self._size += len(record) - len(records.get(owner, b""))
        records[owner] = record

    def add(self, role: str, user: str, hour: Hour) -> None:
        """Take over an hour, or merge it with the one that is there."""
        key = DayKey(int(hour.first // DAY), role, user)
        if (hours := self._open.get(key)) is None:
            hours = self._open[key] = hours_of(self._days.get(key.day, {}).get((role, user), b"[]"))
        for known in reversed(hours):
            if known.first // HOUR == hour.first // HOUR:
                known.merge(hour)
                return
        hours.append(hour)

    def days(self, since: float, until: float) -> list[dict[Owner, bytes]]:
        """Return a copy of the records of each day that lies partly between two times."""
        self._encode()
        return [
            records.copy()
            for day, records in self._days.items()
            if since < (day + 1) * DAY and day * DAY <= until
        ]

    def merge_old(self, now: float, most: int) -> None:
        """If it has grown too large, merge the hours of up to `most` records of the oldest day."""
        if self._size <= _MOST_BYTES:
            return
        old = (day for day in self._days if self._merged_through < day < now // DAY - _HOURLY_DAYS)
        if (day := min(old, default=None)) is None:
            return
        self._encode()
        hourly = [each for each in self._days[day].items() if b"],[" in each[1]]
        for owner, record in hourly[:most]:
            whole, *others = hours_of(record)
            for hour in others:
                whole.merge(hour)
            self._open[DayKey(day, *owner)] = [whole]
        if len(hourly) <= most:
            self._merged_through = day

    def take_changes(self, now: float) -> dict[DayKey, bytes | None]:
        """Return the records that have changed since the last call, and None for those too old."""
        self._encode()
        changes, self._changed = self._changed, {}
        oldest = now // DAY - DAYS_KEPT
        if self._days and min(self._days) < oldest:
            for day in [day for day in self._days if day < oldest]:
                records = self._days.pop(day)
                self._size -= sum(map(len, records.values()))
                changes |= dict.fromkeys(DayKey(day, *owner) for owner in records)
        return changes

    def _encode(self) -> None:
        for key, hours in self._open.items():
            self._changed[key] = record = msgspec.json.encode(hours)
            self.load(key, record)
        self._open.clear()
