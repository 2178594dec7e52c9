"""Reading the value of one option. Each raises ValueError with what to write."""

import math
import posixpath
import re
import signal
from collections.abc import Mapping, Sequence

from runrig._internal.base.units import parse_duration, parse_size
from runrig._internal.jobs.api import MAX_SCRIPT_BYTES
from runrig._internal.jobs.environment import is_carried, may_be_carried
from runrig._internal.queue.core.model.records import Mount, Volume
from runrig._internal.queue.core.spec import placeholders

MAX_NAME_CHARACTERS = 200
MAX_WORD_BYTES = 128 * 2**10 - 1  # What Linux allows one argument or variable.
MAX_WORDS_BYTES = 2**20
MAX_PATH_BYTES = 4095
MAX_ENTRIES = 64  # Of `on`, `port`, `mount` and `volume`.
# These keep each call to the master within its limits, since one call serves many users.
MAX_ENTRIES_BYTES = 16 * 2**10
MAX_ATTRIBUTE_BYTES = 4 * 2**10
MAX_IMAGE_BYTES = 2**10
MAX_VARIABLES = 10_000

_PORT_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_TAKEN_PLACES = (".", "..", "out", "stdout", "stderr", "tmp", ".runrig")
_UNCATCHABLE = (signal.SIGKILL, signal.SIGSTOP)


def whole_number(value: int | str, least: int, most: int) -> int:
    try:
        if least <= (number := int(value)) <= most:
            return number
    except ValueError:
        pass
    raise ValueError(f"write a whole number from {least:,} to {most:,}")


def cpus(value: float | str) -> int:
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not 0.001 <= number <= 1e6:
        raise ValueError("write a number from 0.001 to 1,000,000, such as 4 or 0.5")
    return round(number * 1000)


def memory(value: str | float) -> int:
    if (size := parse_size(str(value).strip())) < 2**20:
        raise ValueError("write at least 1M")
    return round(size * 1000 / 2**20)


def seconds(value: str | float) -> float:
    if not (duration := parse_duration(str(value).strip().lower())):
        raise ValueError("write a time above 0, such as 90s or 2h")
    return duration


def notice(value: str | int) -> tuple[int, float | None]:
    """The signal, and how long before the time limit it comes."""
    text, at, lead = (part.strip() for part in str(value).upper().partition("@"))
    known = {each.name: each.value for each in signal.Signals if each not in _UNCATCHABLE}
    known |= {str(number): number for number in known.values()}
    if not (number := known.get(text) or known.get(f"SIG{text}")):
        raise ValueError("write a signal that a program can catch, such as USR1 or USR1@5m")
    return number, seconds(lead) if at else None


def image(value: str) -> str:
    return _few([word(value)], MAX_IMAGE_BYTES)[0]


def path_pattern(value: str) -> str:
    if not word(value).startswith("/"):
        raise ValueError("write an absolute path")
    if len(value.encode()) > MAX_PATH_BYTES:
        raise ValueError(f"a path may have at most {MAX_PATH_BYTES:,} bytes")
    placeholders.fill_path(value, dict.fromkeys(placeholders.PATH_KEYS, ""))
    return value


def script(value: bytes) -> bytes:
    if not value.strip():
        raise ValueError("it is empty")
    if len(value) > MAX_SCRIPT_BYTES:
        raise ValueError(f"it is over the limit of {MAX_SCRIPT_BYTES >> 20} MiB")
    return value


def carried_unasked(given: Mapping[str, str]) -> dict[str, str]:
    return variables({name: value for name, value in given.items() if is_carried(name)})


def carried(given: Mapping[str, str]) -> dict[str, str]:
    return variables({name: value for name, value in given.items() if may_be_carried(name)})


def name(value: str) -> str:
    if not value.strip() or len(value) > MAX_NAME_CHARACTERS or "\0" in value:
        raise ValueError(f"write 1 to {MAX_NAME_CHARACTERS} characters")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        raise ValueError("a number would be taken for a job's id; add a letter")
    return value


def word(value: str) -> str:
    if not value:
        raise ValueError("it is empty")
    return words([value])[0]


def words(texts: Sequence[str]) -> tuple[str, ...]:
    sizes = [len(text.encode()) for text in texts]
    if max(sizes, default=0) > MAX_WORD_BYTES or sum(sizes) + len(sizes) > MAX_WORDS_BYTES:
        raise ValueError("it is too long; the limits are 128 KiB for each value and 1 MiB for all")
    if any("\0" in text for text in texts):
        raise ValueError("it holds a NUL character, which no command can be given")
    return tuple(texts)


def command(value: tuple[str, ...] | str) -> tuple[str, ...] | str:
    if isinstance(value, str):
        return word(value if value.strip() else "")
    if not (value and value[0]):
        raise ValueError("it names no program")
    return words(value)


def variables(given: Mapping[str, str]) -> dict[str, str]:
    if any(not key or "=" in key for key in given):
        raise ValueError("a variable's name must not be empty or hold '='")
    if len(given) > MAX_VARIABLES:
        raise ValueError(f"give at most {MAX_VARIABLES:,} variables")
    words([f"{key}={value}" for key, value in given.items()])
    return dict(given)


def attributes(given: Mapping[str, str | float]) -> tuple[tuple[str, str], ...]:
    pairs = sorted((key, str(value)) for key, value in given.items())
    if not all(key and value for key, value in pairs):
        raise ValueError("write KEY=VALUE, such as rack=r1 or host=node3")
    _few([f"{key}={value}" for key, value in pairs], MAX_ATTRIBUTE_BYTES)
    return tuple(pairs)


def ports(names: Sequence[str]) -> tuple[str, ...]:
    if not all(map(_PORT_NAME.fullmatch, _few(names))):
        raise ValueError("name each port, such as http; its number is chosen for you")
    if len({port_variable(each) for each in names}) < len(names):
        raise ValueError("two ports have the same name")
    return tuple(names)


def port_variable(port_name: str) -> str:
    return "RUNRIG_PORT_" + port_name.upper().replace("-", "_")


def check(path: str) -> str:
    if not re.fullmatch(r"/[!-~]{0,2000}", path):
        raise ValueError("write a URL's path, such as /health")
    return path


def mounts(texts: Sequence[str]) -> tuple[Mount, ...]:
    found = []
    for text in _few(texts):
        if not (match := re.fullmatch(r"(/[^:]*):([^:]+)(?::(r[ow]))?", text, re.IGNORECASE)):
            raise ValueError("write HOST:PATH or HOST:PATH:ro, where HOST begins with /")
        found.append(Mount(match[1], _place(match[2]), (match[3] or "").lower() == "ro"))
    return tuple(found)


def volumes(texts: Sequence[str]) -> tuple[Volume, ...]:
    found = {}
    for text in _few(texts):
        volume_name, _, path = text.rpartition(":")
        if not (volume_name and path):
            raise ValueError("write NAME:PATH, such as db:data")
        if volume_name in found:
            raise ValueError(f"volume {volume_name!r} is given twice")
        found[volume_name] = Volume(volume_name, _place(path))
    return tuple(found.values())


def _place(path: str) -> str:
    normal = posixpath.normpath(path)
    if normal.partition("/")[0] in _TAKEN_PLACES or normal == "/":
        raise ValueError(f"the task's directory has no place for {path!r}; choose another PATH")
    return normal


def _few(texts: Sequence[str], most_bytes: int = MAX_ENTRIES_BYTES) -> tuple[str, ...]:
    if len(texts) > MAX_ENTRIES:
        raise ValueError(f"give at most {MAX_ENTRIES}")
    if len("".join(texts).encode()) > most_bytes:
        raise ValueError(f"it is too long; the limit is {most_bytes >> 10} KiB for all")
    return words(texts)
