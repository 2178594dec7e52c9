"""Accounts of usage. One is charged only when it changes or is read, so time costs nothing."""

import math
from collections.abc import Mapping

from runrig._internal.resources import Quantities
from runrig._internal.scheduling.usage.budgets import Spending, Usage
from runrig._internal.scheduling.usage.hourly import (
    DAY,
    DAYS_KEPT,
    HOUR,
    Hour,
    HourlyUsage,
    add_usage,
)


class Account:
    """What one user holds and has held in one role, apart from its sub-roles."""

    __slots__ = ("_hourly", "at", "decayed", "held", "hour", "role", "spendings", "sums", "user")

    def __init__(
        self,
        role: str,
        user: str,
        hourly: HourlyUsage | None,
        now: float,
    ) -> None:
        self.role, self.user = role, user
        self.held: Quantities = {}
        self.sums = [self.held]  # All that change with what it holds: this, and some roles' sums.
        self.at = now  # Up to when it has been charged.
        self.decayed: Usage = {}  # What it held, with the weight halved in each half-life.
        self.spendings: tuple[Spending, ...] = ()  # Those that it is charged to.
        self.hour: Hour | None = None  # The latest with usage, which `HourlyUsage` has yet to get.
        self._hourly = hourly

    def accrue(self, now: float, mean_life: float) -> None:
        """Decay what it has, and charge what is held, up to `now`."""
        if (seconds := now - self.at) <= 0:
            return
        held, decayed, hour = self.held, self.decayed, self.hour
        if hour and hour.first <= self.at and hour.first // HOUR == now // HOUR:  # As a rule.
            if held:
                hour.last = now
                add_usage(hour.allocated, held, seconds)
        elif held and self._hourly:
            self.record(held, self.at, now)
        if mean_life:
            lost = -math.expm1(-seconds / mean_life)
            for name in held:
                if name not in decayed:
                    decayed[name] = 0.0
            for name, amount in decayed.items():
                decayed[name] = amount + (held.get(name, 0) * mean_life - amount) * lost
        self.at = now

    def record(self, amounts: Mapping[str, float], start: float, end: float) -> None:
        """Enter in each hour's usage what was held between two times."""
        start = max(start, end - (DAYS_KEPT + 1) * DAY)
        while start < end:
            last = min(end, (start // HOUR + 1) * HOUR)
            self.enter(Hour(start, last, {name: n * (last - start) for name, n in amounts.items()}))
            start = last

    def enter(self, hour: Hour) -> None:
        """Take over some usage within one hour."""
        if self._hourly is None:
            return
        if (latest := self.hour) is None:
            self.hour = hour
        elif latest.first // HOUR == hour.first // HOUR:
            latest.merge(hour)
        elif hour.first < latest.first:
            self._hourly.add(self.role, self.user, hour)
        else:
            self._hourly.add(self.role, self.user, latest)
            self.hour = hour
