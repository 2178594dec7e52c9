"""The parsers with which the queue judges an option's value, and gives it the form that is stored.

Each takes what the request's body decoded to, and raises ValueError with what to write instead.
`runrig submit` loads this module with the table but calls none of it, so nothing is compiled at the
top, and what only a check needs is imported there.
"""

import posixpath
import re
import signal
from collections.abc import Mapping, Sequence

from runrig._internal.jobs import job_layout
from runrig._internal.jobs.constants import MAX_SCRIPT_BYTES, MAX_TASKS_IN_A_JOB
from runrig._internal.jobs.environment import is_carried, may_be_carried, port_variable

MAX_NAME_CHARACTERS = 200
MAX_WORD_BYTES = 128 * 2**10 - 1  # What Linux allows one argument or variable.
MAX_WORDS_BYTES = 2**20
MAX_PATH_BYTES = 4095
MAX_ENTRIES = 64  # Of `on`, `resource`, `port`, `mount` and `volume`, and of GPU models.
# These keep each call to the master within its limits, since one call serves many users.
MAX_ENTRIES_BYTES = 16 * 2**10
MAX_ATTRIBUTE_BYTES = 4 * 2**10
MAX_RESOURCE_NAME_BYTES = 64
MAX_IMAGE_BYTES = 2**10
MAX_VARIABLES = 10_000

MAX_GPUS = 4096
MAX_RESOURCE_AMOUNT = 10**9
MAX_INDEX = 2**31 - 1
MAX_ITEM_BYTES = 64 * 2**10
MAX_LIST_BYTES = 16 * 2**20
MAX_GRID_KEYS = 64
MAX_COLUMNS = 1000

_SANDBOX_ENTRIES = (".", "..", *job_layout.OUTPUT, *job_layout.TRANSIENT, job_layout.METADATA)
_OCCASIONS = ("start", "fail", "end")
_UNCATCHABLE = (signal.SIGKILL, signal.SIGSTOP)


# Numbers


def whole_number(value: int | str, least: int, most: int) -> int:
    try:
        if least <= (number := int(value)) <= most:
            return number
    except ValueError:
        pass
    raise ValueError(f"write a whole number from {least:,} to {most:,}")


def cpus(value: float | str) -> int:
    """Return a number of CPUs in thousandths."""
    if not 0.001 <= (number := _number_or_nan(value)) <= 1e6:
        raise ValueError("write a number from 0.001 to 1,000,000, such as 4 or 0.5")
    return round(number * 1000)


def memory(value: str | float) -> int:
    """Return a size in thousandths of a MiB."""
    from runrig._internal.base.units import parse_size

    if (size := parse_size(str(value).strip())) < 2**20:
        raise ValueError("write at least 1M")
    return round(size * 1000 / 2**20)


def gpus(value: int | str) -> tuple[int, tuple[str, ...]]:
    """Return a number of GPUs, and the models that will do: in lower case, or none for any."""
    listed, colon, count = str(value).lower().rpartition(":")
    try:
        number = whole_number(count, 0, MAX_GPUS)
    except ValueError as error:
        raise ValueError(f"{error}, or a model before it, as in a100:2") from None
    if not colon:
        return number, ()
    models = sorted({model.strip() for model in listed.split(",")})
    if not all(model.isprintable() and re.fullmatch(r"[^\s:;=]+", model) for model in models):
        raise ValueError("write models, and then one number for all, as in a100:2 or a100,h100:2")
    if not number:
        raise ValueError("write at least 1 after a model, or 0 alone for no GPU")
    return number, _entries(models, MAX_ATTRIBUTE_BYTES)


def gpu_memory(value: str | float) -> int:
    """Return a size in MiB. A 0 stays, as a retry drops the option with it."""
    if _number_or_nan(value) == 0:
        return 0
    if (megabytes := memory(value) // 1000) > MAX_RESOURCE_AMOUNT:
        raise ValueError(f"write at most {MAX_RESOURCE_AMOUNT >> 20}T")
    return megabytes


def seconds(value: str | float) -> float:
    from runrig._internal.base.units import parse_duration

    text = str(value).strip().lower()
    if re.fullmatch(r"[0-9]{1,3}-[0-9]{1,2}", text):  # Days and hours. Elsewhere it may be a date.
        text += ":00"
    if not (duration := parse_duration(text)):
        raise ValueError("write a time above 0, such as 90s or 2h")
    return duration


def resources(given: Mapping[str, str | float]) -> dict[str, int]:
    """Return each resource's amount in thousandths. A 0 stays, as a retry drops one with it."""
    _entries(list(given))
    amounts = {}
    for resource, amount in given.items():
        _check_resource_name(resource)
        try:
            amounts[resource] = _resource_amount(resource, amount)
        except ValueError as error:
            raise ValueError(f"{resource}={str(amount)[:40]!r}: {error}") from None
    return amounts


def _check_resource_name(resource: str) -> None:
    if resource in ("cpus", "mem", "gpus"):
        raise ValueError(f"{resource} has an option of its own; use --{resource}")
    if resource.startswith("gpus:"):
        raise ValueError(f"ask for a model with --gpus {resource[5:45]}:N")
    if resource == "ports":
        raise ValueError("ports are ranges, and not a scalar; ask for each with --port NAME")
    # No agent's --resources can give a name with one of these characters.
    if not (resource.isprintable() and re.fullmatch(r"[^\s(),=:;]+", resource)):
        raise ValueError(f"{resource[:40]!r} is not a resource's name; write as in licence=1")
    if len(resource.encode()) > MAX_RESOURCE_NAME_BYTES:
        raise ValueError(f"a resource's name may have at most {MAX_RESOURCE_NAME_BYTES} bytes")


def _resource_amount(resource: str, amount: str | float) -> int:
    if (number := _number_or_nan(amount)) == 0:
        return 0
    if resource == "disk":  # Agents count it in MiB, as they do memory.
        if (thousandths := memory(amount)) > MAX_RESOURCE_AMOUNT * 1000:
            raise ValueError(f"write at most {MAX_RESOURCE_AMOUNT >> 20}T")
        return thousandths
    if not 0.001 <= number <= MAX_RESOURCE_AMOUNT:
        raise ValueError(f"write one number from 0.001 to {MAX_RESOURCE_AMOUNT:,}, or 0 for none")
    return round(number * 1000)


def _number_or_nan(value: str | float) -> float:
    """Return the number, or else NaN, which is within no bounds."""
    try:
        return float(value)
    except ValueError:
        return float("nan")


def notice(value: str | int) -> tuple[int, float | None]:
    """Return a signal's number, and how many seconds before the time limit it comes."""
    text, at, lead = (part.strip() for part in str(value).upper().partition("@"))
    known = {each.name: each.value for each in signal.Signals if each not in _UNCATCHABLE}
    known |= {str(number): number for number in known.values()}
    if not (number := known.get(text) or known.get(f"SIG{text}")):
        raise ValueError("write a signal that a program can catch, such as USR1 or USR1@5m")
    return number, seconds(lead) if at else None


# Text


def word(value: str) -> str:
    """Return a string that is not empty, and that a command can be given."""
    if not value:
        raise ValueError("it is empty")
    return _words([value])[0]


def _words(texts: Sequence[str]) -> tuple[str, ...]:
    sizes = [len(text.encode()) for text in texts]
    if max(sizes, default=0) > MAX_WORD_BYTES or sum(sizes) + len(sizes) > MAX_WORDS_BYTES:
        raise ValueError("it is too long; the limits are 128 KiB for each value and 1 MiB for all")
    if any("\0" in text for text in texts):
        raise ValueError("it holds a NUL character, which no command can be given")
    return tuple(texts)


def _entries(texts: Sequence[str], most_bytes: int = MAX_ENTRIES_BYTES) -> tuple[str, ...]:
    """Return the values of an option that repeats, if they are few and short enough."""
    if len(texts) > MAX_ENTRIES:
        raise ValueError(f"give at most {MAX_ENTRIES}")
    if len("".join(texts).encode()) > most_bytes:
        raise ValueError(f"it is too long; the limit is {most_bytes >> 10} KiB for all")
    return _words(texts)


def name(value: str) -> str:
    if not value.strip() or len(value) > MAX_NAME_CHARACTERS or "\0" in value:
        raise ValueError(f"write 1 to {MAX_NAME_CHARACTERS} characters")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        raise ValueError("a number would be taken for a job's id; add a letter")
    return value


def command(value: tuple[str, ...] | str) -> tuple[str, ...] | str:
    if isinstance(value, str):
        return word(value if value.strip() else "")
    if not (value and value[0]):
        raise ValueError("it names no program")
    return _words(value)


def script(value: bytes) -> bytes:
    if not value.strip():
        raise ValueError("it is empty")
    if len(value) > MAX_SCRIPT_BYTES:
        raise ValueError(f"it is over the limit of {MAX_SCRIPT_BYTES >> 20} MiB")
    return value


def occasions(texts: Sequence[str]) -> tuple[str, ...]:
    """Return the occasions that lists such as `fail,end` name. `none` drops those before it."""
    named: set[str] = set()
    for each in (part.strip().lower() for text in texts for part in text.split(",")):
        if each not in (*_OCCASIONS, "none"):
            raise ValueError("write any of start, fail and end, such as fail,end; or none")
        named = set() if each == "none" else named | {each}
    return tuple(each for each in _OCCASIONS if each in named)


def image(value: str) -> str:
    return _entries([word(value)], MAX_IMAGE_BYTES)[0]


def url_path(path: str) -> str:
    if not re.fullmatch(r"/[!-~]{0,2000}", path):
        raise ValueError("write a URL's path, such as /health")
    return path


def path_pattern(value: str) -> str:
    """Return an absolute path whose placeholders are all known."""
    from runrig._internal.jobs import placeholders

    if not word(value).startswith("/"):
        raise ValueError("write an absolute path")
    if len(value.encode()) > MAX_PATH_BYTES:
        raise ValueError(f"a path may have at most {MAX_PATH_BYTES:,} bytes")
    placeholders.fill_path(value, dict.fromkeys(placeholders.PATH_KEYS, ""))
    return value


# Environment variables


def variables(given: Mapping[str, str]) -> dict[str, str]:
    if any(not key or "=" in key for key in given):
        raise ValueError("a variable's name must not be empty or hold '='")
    if len(given) > MAX_VARIABLES:
        raise ValueError(f"give at most {MAX_VARIABLES:,} variables")
    _words([f"{key}={value}" for key, value in given.items()])
    return dict(given)


def carried_unasked(given: Mapping[str, str]) -> dict[str, str]:
    """Return those of the submitter's variables that go with every job."""
    return variables({key: value for key, value in given.items() if is_carried(key)})


def carried(given: Mapping[str, str]) -> dict[str, str]:
    """Return those of the submitter's variables that `env_all` takes."""
    return variables({key: value for key, value in given.items() if may_be_carried(key)})


# Placement


def attributes(given: Mapping[str, str | float]) -> tuple[tuple[str, str], ...]:
    """Return each key with its values, as they were written: `rack!=a,b` is ("rack!", "a,b")."""
    pairs = sorted((key, str(value)) for key, value in given.items())
    if not all(key.rstrip("!") and all(map(str.strip, text.split(","))) for key, text in pairs):
        raise ValueError("write KEY=VALUE, such as rack=r1, rack=r1,r2 or host!=node3")
    _entries([f"{key}={value}" for key, value in pairs], MAX_ATTRIBUTE_BYTES)
    return tuple(pairs)


def ports(names: Sequence[str]) -> tuple[str, ...]:
    if not all(re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", each) for each in _entries(names)):
        raise ValueError("name each port, such as http; its number is chosen for you")
    if len({port_variable(each) for each in names}) < len(names):
        raise ValueError("two ports have the same name")
    return tuple(names)


def mounts(texts: Sequence[str]) -> list[tuple[str, str, bool]]:
    """Return each mount's path on the agent, its path in the task, and whether it is read-only."""
    found = []
    for text in _entries(texts):
        if not (match := re.fullmatch(r"(/[^:]*):([^:]+)(?::(r[ow]))?", text, re.IGNORECASE)):
            raise ValueError("write HOST:PATH or HOST:PATH:ro, where HOST begins with /")
        found.append((match[1], _mount_point(match[2]), (match[3] or "").lower() == "ro"))
    return found


def volumes(texts: Sequence[str]) -> dict[str, str]:
    """Return each volume's path in the task, by the volume's name."""
    found = {}
    for text in _entries(texts):
        volume, _, path = text.rpartition(":")
        if not (volume and path):
            raise ValueError("write NAME:PATH, such as db:data")
        if volume in found:
            raise ValueError(f"volume {volume!r} is given twice")
        found[volume] = _mount_point(path)
    return found


def _mount_point(path: str) -> str:
    normal = posixpath.normpath(path)
    if normal.partition("/")[0] in _SANDBOX_ENTRIES or normal == "/":
        raise ValueError(f"the task's directory has no place for {path!r}; choose another PATH")
    return normal


# Arrays, lists and grids


def indexes(value: str | int) -> list[range]:
    """Return the ranges of an array such as `1,4,7-9` or `0-90:10`. They may overlap."""
    one_range = re.compile(r"([0-9]{1,10})(?:\s*-\s*([0-9]{1,10})(?::([0-9]{1,10}))?)?")
    parts: list[range] = []
    for part in str(value).split(",", MAX_TASKS_IN_A_JOB):
        if not (match := one_range.fullmatch(part.strip())):
            raise ValueError("write numbers and ranges, such as 1-500, 1,4,7-9 or 0-90:10")
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first or not step:
            raise ValueError(f"{part.strip()} is empty; count upward, as in 1-500")
        parts.append(range(first, last + 1, step))
    _check_task_count(sum(map(len, parts)))
    if max(part[-1] for part in parts) > MAX_INDEX:
        raise ValueError(f"an index may be at most {MAX_INDEX:,}")
    return parts


def items(given: Sequence[str]) -> tuple[str, ...]:
    if not given:
        raise ValueError("the list is empty")
    _check_task_count(len(given))
    if len(whole := "".join(given).encode()) > MAX_LIST_BYTES:
        raise ValueError(f"the list is over the limit of {MAX_LIST_BYTES >> 20} MiB")
    if b"\0" in whole:
        raise ValueError("an item holds a NUL character, which no command can be given")
    long_ones = (item for item in given if len(item) > MAX_ITEM_BYTES / 4)  # Up to 4 bytes each.
    if any(len(item.encode()) > MAX_ITEM_BYTES for item in long_ones):
        raise ValueError(f"an item is over the limit of {MAX_ITEM_BYTES >> 10} KiB")
    return tuple(given)


def column_names(names: Sequence[str]) -> tuple[str, ...]:
    from runrig._internal.jobs import columns

    if not 0 < len(names) <= MAX_COLUMNS:
        raise ValueError(f"a sheet must have 1 to {MAX_COLUMNS:,} columns")
    seen = set()
    for each in names:
        if not 0 < len(each) <= MAX_NAME_CHARACTERS or "\0" in each:
            raise ValueError(
                f"a column's name must be 1 to {MAX_NAME_CHARACTERS} characters of text"
            )
        if (key := columns.key(each)) in seen:
            raise ValueError(f"two columns are named {each!r}")
        seen.add(key)
    return tuple(names)


def grid(
    given: Mapping[str, Sequence[str | float | bool]],
) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """Return each key of a grid with its values, as text."""
    from runrig._internal.jobs import placeholders

    if not 0 < len(given) <= MAX_GRID_KEYS:
        raise ValueError(f"give 1 to {MAX_GRID_KEYS} keys, as in lr=0.1,0.01")
    count = 1
    for key, values in given.items():
        if not placeholders.KEY.fullmatch(key) or key in ("index", "item"):
            raise ValueError(f"{key[:100]!r} cannot be a key; use a name other than index and item")
        if not values:
            raise ValueError(f"{key} has no values")
        count *= len(values)
    _check_task_count(count)
    return tuple((key, items([*map(_grid_text, values)])) for key, values in given.items())


def _grid_text(value: str | float | bool) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _check_task_count(count: int) -> None:
    if count > MAX_TASKS_IN_A_JOB:
        raise ValueError(f"that makes {count:,} tasks, and the limit is {MAX_TASKS_IN_A_JOB:,}")
