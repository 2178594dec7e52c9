"""Parsing and printing times and sizes, which always have a unit or a clock's form.

`duration_text` and `size_text` are exact and in Mesos's spelling, for flags and messages. The other
forms are rounded, for people to read.
"""

import re

_NUMBER = r"(\d+\.?\d*|\.\d+)"
_TIME_PART = re.compile(_NUMBER + r"([a-z]+)")
# As Slurm has them: H:MM:SS, D-HH:MM and D-HH:MM:SS. Without days, H:MM could also be M:SS.
_CLOCK = r"(?:(\d{1,6})-)?(\d{1,6}):(\d\d?)(?::(\d\d?))?"
_SIZE = re.compile(_NUMBER + r" ?(?:([KMGT])(?:I?B)?|B)")
_LONGEST_SECONDS = 2**63 / 10**9  # Mesos counts nanoseconds in 64 bits.
_LARGEST_BYTES = 2**64

_NANOSECONDS = {
    "ns": 1,
    "us": 10**3,
    "ms": 10**6,
    "secs": 10**9,
    "mins": 60 * 10**9,
    "hrs": 3600 * 10**9,
    "days": 86400 * 10**9,
    "weeks": 7 * 86400 * 10**9,
}
_OTHER_SPELLINGS = {
    "secs": ("s", "sec", "second", "seconds"),
    "mins": ("m", "min", "minute", "minutes"),
    "hrs": ("h", "hr", "hour", "hours"),
    "days": ("d", "day"),
    "weeks": ("w", "week"),
}
_TIME_UNITS = _NANOSECONDS | {
    word: _NANOSECONDS[unit] for unit, words in _OTHER_SPELLINGS.items() for word in words
}
_SECONDS = {unit: _TIME_UNITS[unit] // 10**9 for unit in "dhms"}
_BYTES = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def parse_duration(text: str) -> float:
    """Return the seconds in the likes of `15secs`, `1h30m` and `01:30:00`. Raises ValueError."""
    if ":" in text:
        text = _with_units(text)
    parts = _TIME_PART.findall(text)
    if not parts or _TIME_PART.sub("", text) or any(unit not in _TIME_UNITS for _, unit in parts):
        raise ValueError("write a time with its unit, such as 50ms, 15secs, 5mins or 1h30m")
    seconds: float = sum(float(number) * _TIME_UNITS[unit] for number, unit in parts) / 10**9
    if seconds > _LONGEST_SECONDS:
        raise ValueError("write a time of at most 15000weeks")
    return seconds


def _with_units(text: str) -> str:
    """Return a time such as `1-12:00:00` with units, and any other text as it is."""
    if not (clock := re.fullmatch(_CLOCK, text)):
        return text
    days, hours, minutes, seconds = clock.groups()
    if days is None and seconds is None:
        first, second = int(hours), int(minutes)
        raise ValueError(
            f"it could be hours or minutes; write {first}h{second}m or {first}m{second}s"
        )
    return f"{days or 0}d{hours}h{minutes}m{seconds or 0}s"


def duration_text(seconds: float) -> str:
    """Return a time exactly, in the largest unit that divides it: `90secs`."""
    return _in_largest_unit(round(seconds * 10**9), _NANOSECONDS)


def short_duration_text(seconds: float) -> str:
    """Return a time in its two largest units, as --time takes it: `1h30m`."""
    if seconds < 10:
        return f"{round(max(seconds, 0), 1):g}s"
    left, parts = round(seconds), list[str]()
    for unit, scale in _SECONDS.items():
        count, left = divmod(left, scale)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])


def exact_duration_text(seconds: float) -> str:
    """Return a time as `short_duration_text` does if that loses nothing, and else exactly."""
    short = short_duration_text(seconds)
    return short if parse_duration(short) == seconds else duration_text(seconds)


def decimal_duration_text(seconds: float) -> str:
    """Return a time in tenths of the largest unit of which it has two, for a table: `2.5h`."""
    for unit in "dhm":
        if seconds >= 2 * _SECONDS[unit]:
            return f"{seconds / _SECONDS[unit]:.1f}{unit}"
    return f"{round(seconds, 1):g}s"


def coarse_duration_text(seconds: float) -> str:
    """Return a time in whole minutes, or in seconds below two minutes, and never as 0: `95m`."""
    return f"{max(1, int(seconds))}s" if seconds < 120 else f"{int(seconds // 60)}m"


def parse_size(text: str) -> int:
    """Return the bytes in the likes of `512M`, `2GB` and `1.5GiB`. All units are binary."""
    if not (match := _SIZE.fullmatch(text.upper())):
        raise ValueError("write a size with its unit, such as 512MB or 1.5GB")
    size = float(match[1]) * _BYTES[match[2] or ""]
    if size > _LARGEST_BYTES:
        raise ValueError("write a size of at most 16000000TB")
    return round(size)


def size_text(size: int) -> str:
    """Return a size in bytes exactly, in the largest unit that divides it: `1536MB`."""
    return _in_largest_unit(size, _BYTES) + "B"


def short_size_text(size: float, units: str = "BKMGT", digits: int = 1) -> str:
    """Return a size in bytes, rounded, in the largest of these units that it fills: `1.5G`."""
    scales = {unit: _BYTES[unit.strip("B")] for unit in units}
    unit = next((unit for unit in reversed(units) if size >= scales[unit]), units[0])
    return f"{round(size / scales[unit], 0 if unit == 'B' else digits):g}{unit}"


def _in_largest_unit(amount: int, units: dict[str, int]) -> str:
    whole = [unit for unit, scale in units.items() if amount % scale == 0]
    unit = whole[-1] if amount else whole[0]
    return f"{amount // units[unit]}{unit}"
