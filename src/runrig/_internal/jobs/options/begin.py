"""The value of `begin`, from what its submitter wrote to a time on the queue's clock.

A date is settled on the submitter's machine, whose zone it is in. A delay travels as it is and
counts from the queue's clock, so it is right even where the two clocks differ.
"""

from typing import NamedTuple

from runrig._internal.jobs.options import readers


class Begin(NamedTuple):
    """A Unix time, or a number of seconds from now."""

    seconds: float
    is_delay: bool

    def at(self, now: float) -> float:
        return now + self.seconds if self.is_delay else self.seconds


def read(value: object, now: float | None = None) -> str:
    """Return a delay with its unit, or an ISO 8601 time with its zone. A submitter calls this."""
    from datetime import date, datetime, time, timedelta

    from runrig._internal.base.moments import parse_future

    if isinstance(value, date | time):  # From TOML or from Python.
        value = value.isoformat()
    if not isinstance(value, timedelta):
        value = parse_future(readers.text(value), now or datetime.now().timestamp())
    if isinstance(value, timedelta):
        return f"{max(value.total_seconds(), 0):f}s"
    return value.isoformat()


def check(value: str) -> Begin:
    from datetime import datetime

    from runrig._internal.base.units import parse_duration

    try:
        moment = datetime.fromisoformat(value)
    except ValueError:
        return Begin(parse_duration(value), is_delay=True)
    if moment.tzinfo is None:
        raise ValueError("write the time with its zone, as in 2027-03-01T22:00+01:00")
    return Begin(moment.timestamp(), is_delay=False)


def has_passed(value: str, now: float) -> bool:
    """Return whether it is a date in the past."""
    begin = check(value)
    return not begin.is_delay and begin.seconds < now
