"""Moments in the past, as people write them: `7d`, `yesterday`, `2026-09` or `2026-09-01 14:00`."""

import contextlib
import re
from datetime import UTC, datetime, timedelta

from runrig._internal.base.units import parse_duration

_DAYS_BACK = {"today": 0, "yesterday": 1}
# Day and month in figures are left out, since 01/09 is two dates.
_DAYS = ("%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_MONTHS = ("%Y-%m", "%Y/%m", "%b %Y", "%B %Y")
_HAS_A_TIME = re.compile(r"\d{4}-\d\d-\d\d[t ]\d")
_FORMS = "write a time with its unit, such as 7d, or a date, such as 2026-09-01 or 2026-09-01T14:00"


def parse_moment(text: str, now: float, *, is_end: bool = False) -> float:
    """Return the Unix time that a text means, or raise ValueError.

    A duration counts back from `now`. A date is in this machine's zone unless it names one. A day
    or a month means its start, or with `is_end` its end.
    """
    text = text.strip().lower()
    with contextlib.suppress(ValueError):
        return now - parse_duration(text)
    if text == "now":
        return now
    try:
        return _date_in(text, datetime.fromtimestamp(now), is_end).timestamp()
    except (ValueError, OverflowError, OSError):
        raise ValueError(_FORMS) from None


def portable_moment(text: str, now: float, *, is_end: bool = False) -> str:
    """Return a text that `parse_moment` reads the same on any machine, or raise ValueError."""
    with contextlib.suppress(ValueError):
        parse_duration(text.strip().lower())
        return text
    return datetime.fromtimestamp(parse_moment(text, now, is_end=is_end), UTC).isoformat()


def _date_in(text: str, now: datetime, is_end: bool) -> datetime:
    if _HAS_A_TIME.match(text):
        return datetime.fromisoformat(text.upper())
    if text in _DAYS_BACK:
        return datetime(now.year, now.month, now.day) + timedelta(is_end - _DAYS_BACK[text])
    words = " ".join(text.replace(",", " ").split())
    for form in _DAYS:
        with contextlib.suppress(ValueError):
            return datetime.strptime(words, form) + timedelta(is_end)
    for form in _MONTHS:
        with contextlib.suppress(ValueError):
            first = datetime.strptime(words, form)
            return (first + timedelta(31)).replace(day=1) if is_end else first
    raise ValueError(text)
