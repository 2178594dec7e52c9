"""Times and sizes, which always have a unit. Mesos's spellings are read and written."""

import re

_NUMBER = r"(\d+\.?\d*|\.\d+)"
_TIME_PART = re.compile(_NUMBER + r"([a-z]+)")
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
_TIME_UNITS = _NANOSECONDS | {
    unit[0]: _NANOSECONDS[unit] for unit in ("secs", "mins", "hrs", "days", "weeks")
}
_BYTES = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def parse_duration(text: str) -> float:
    """Seconds, from the likes of `15secs`, `90s` and `1h30m`."""
    parts = _TIME_PART.findall(text)
    if not parts or _TIME_PART.sub("", text) or any(unit not in _TIME_UNITS for _, unit in parts):
        raise ValueError("write a time with its unit, such as 50ms, 15secs, 5mins or 1h30m")
    seconds: float = sum(float(number) * _TIME_UNITS[unit] for number, unit in parts) / 10**9
    if seconds > _LONGEST_SECONDS:
        raise ValueError("write a time of at most 15000weeks")
    return seconds


def duration_text(seconds: float) -> str:
    return _in_largest_unit(round(seconds * 10**9), _NANOSECONDS)


def parse_size(text: str) -> int:
    """Bytes, from the likes of `512M`, `2GB` and `1.5GiB`. All units are binary."""
    if not (match := _SIZE.fullmatch(text.upper())):
        raise ValueError("write a size with its unit, such as 512MB or 1.5GB")
    size = float(match[1]) * _BYTES[match[2] or ""]
    if size > _LARGEST_BYTES:
        raise ValueError("write a size of at most 16000000TB")
    return round(size)


def size_text(size: int) -> str:
    return _in_largest_unit(size, _BYTES) + "B"


def _in_largest_unit(amount: int, units: dict[str, int]) -> str:
    whole = [unit for unit, scale in units.items() if amount % scale == 0]
    unit = whole[-1] if amount else whole[0]
    return f"{amount // units[unit]}{unit}"
