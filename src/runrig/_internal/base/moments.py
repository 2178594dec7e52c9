"""Moments, as people write them: `7d`, `yesterday`, `2026-09`, `2026-09-01 14:00` or `8pm`.

`parse_moment` looks back, for reports, and `parse_future` looks ahead, for a job's `begin`.
"""

import contextlib
import re
from datetime import UTC, date, datetime, time, timedelta

from runrig._internal.base.units import parse_duration

_DAYS_BACK = {"today": 0, "yesterday": 1}
# Day and month in figures are left out, since 01/09 is two dates.
_DAYS = ("%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_MONTHS = ("%Y-%m", "%Y/%m", "%b %Y", "%B %Y")
_HAS_A_TIME = re.compile(r"\d{4}-\d\d-\d\d[t ]\d")
_FORMS = "write a time with its unit, such as 7d, or a date, such as 2026-09-01 or 2026-09-01T14:00"
_DAYS_AHEAD = {"today": 0, "tomorrow": 1}
_NAMED_TIMES = {"midnight": "00:00", "noon": "12:00"}
_DAY_AND_TIME = re.compile(
    r"(?:(?P<day>.*?)(?: at | |(?<=\d)t))??"
    r"(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.\d+)?)?|(?= ?[ap]m))"
    r" ?(?P<half>[ap]m)? ?(?P<zone>z|utc|gmt|[+-]\d\d(?::?\d\d)?)?"
)
_LONGEST_TEXT = 100
_FUTURE_FORMS = (
    "write a time from now, such as 2h, a time of day, such as 22:00, or a date with its year"
    " first, such as 2027-03-01, 2027-03-01T22:00 or 'tomorrow 8am'"
)


def parse_moment(text: str, now: float, *, is_end: bool = False) -> float:
    """Return the Unix time that a text means, or raise ValueError.

    A duration counts back from `now`. A date is in this machine's zone unless it names one. A day
    or a month means its start, or with `is_end` its end.
    """
    text = text.strip().lower()
    if (age := _age(text)) is not None:
        return now - age
    if text == "now":
        return now
    try:
        return _date_in(text, datetime.fromtimestamp(now), is_end).timestamp()
    except (ValueError, OverflowError, OSError):
        raise ValueError(_FORMS) from None


def portable_moment(text: str, now: float, *, is_end: bool = False) -> str:
    """Return a text that `parse_moment` reads the same on any machine, or raise ValueError."""
    if _age(text.strip().lower()) is not None:
        return text
    return datetime.fromtimestamp(parse_moment(text, now, is_end=is_end), UTC).isoformat()


def _age(text: str) -> float | None:
    """Return the seconds in a duration, unless it could be a time of day, as `14:00:00` could."""
    try:
        return None if ":" in text and "-" not in text else parse_duration(text)
    except ValueError:
        return None


def _date_in(text: str, now: datetime, is_end: bool) -> datetime:
    if _HAS_A_TIME.match(text):
        return datetime.fromisoformat(text.upper())
    if text in _DAYS_BACK:
        return datetime(now.year, now.month, now.day) + timedelta(is_end - _DAYS_BACK[text])
    words = _words(text)
    if day := _day_in(words):
        return day + timedelta(is_end)
    for form in _MONTHS:
        with contextlib.suppress(ValueError):
            first = datetime.strptime(words, form)
            return (first + timedelta(31)).replace(day=1) if is_end else first
    raise ValueError(text)


def _words(text: str) -> str:
    return " ".join(text.lower().replace(",", " ").split())


def _day_in(words: str) -> datetime | None:
    for form in _DAYS:
        with contextlib.suppress(ValueError):
            return datetime.strptime(words, form)
    return None


def parse_future(text: str, now: float) -> timedelta | datetime:
    """Return the delay that a text means, or its moment with a zone. Raises ValueError.

    A date is in this machine's zone unless it names one, and a time of day is the next such.
    """
    if len(text) > _LONGEST_TEXT:
        raise ValueError(_FUTURE_FORMS)
    words = _words(text)
    if words == "now":
        return timedelta(0)
    for name, clock in _NAMED_TIMES.items():
        words = words.replace(name, clock)
    if not (found := _DAY_AND_TIME.fullmatch(words)):
        with contextlib.suppress(ValueError):
            return timedelta(seconds=parse_duration(re.sub(r"^(now ?)?\+ ?", "", words)))
    try:
        moment = _next_in(found, now) if found else datetime.combine(_day(words, now), time())
        first, second = (moment.replace(fold=fold).timestamp() for fold in (0, 1))
    except (ValueError, OverflowError, OSError):
        raise ValueError(_FUTURE_FORMS) from None
    if found and first != second:
        problem = "comes twice" if first < second else "is skipped"
        raise ValueError(
            f"{moment:%Y-%m-%d %H:%M} {problem} here, as the clocks change; add a zone, as in"
            f" {datetime.fromtimestamp(first).astimezone().isoformat(timespec='minutes')}"
        )
    return datetime.fromtimestamp(first, UTC)


def _next_in(found: re.Match[str], now: float) -> datetime:
    """Return the moment in a match of `_DAY_AND_TIME`. It has a zone only if that names one."""
    hour = int(found["hour"])
    if half := found["half"]:
        hour = datetime.strptime(f"{hour}{half}", "%I%p").hour
    zone = re.sub("z|utc|gmt", "Z", found["zone"] or "")
    clock = time.fromisoformat(
        f"{hour:02}:{found['minute'] or '00'}:{found['second'] or '00'}{zone}"
    )
    if found["day"]:
        return datetime.combine(_day(found["day"], now), clock)
    today = datetime.combine(datetime.fromtimestamp(now, clock.tzinfo), clock)
    return today if today.timestamp() > now else today + timedelta(1)


def _day(words: str, now: float) -> date:
    if words in _DAYS_AHEAD:
        return date.fromtimestamp(now) + timedelta(_DAYS_AHEAD[words])
    if day := _day_in(words):
        return day
    raise ValueError(words)
