"""The parsers that turn an option's value, as a user gave it, into JSON for the queue.

A command line gives strings, and a job file or a program also gives numbers, lists and tables. All
of those must come to mean the same. These settle a value's form, and whatever only the submitter's
machine knows; the queue judges the value itself, with `checks.py`. Each raises ValueError with what
to write instead.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from runrig._internal.base.text_files import read_user_text, undecodable_line

STDIN = "-"  # In place of a file's name.
MAX_LIST_FILE_BYTES = 24 * 2**20


def text(value: object) -> str:
    """Return a string, a number or a path as UTF-8 text."""
    if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike):
        raise ValueError(f"write text or a number, not {_type_name(value)}")
    result = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if not is_utf8(result):
        raise ValueError(f"{result[:40]!r} is not UTF-8 text")
    return result


def is_utf8(string: str) -> bool:
    """Return whether it is free of the surrogates that stand for undecodable bytes."""
    return string.encode(errors="replace").decode() == string


def _type_name(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "a table" if isinstance(value, Mapping) else f"a {type(value).__name__}"


def _text_or_bool(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else text(value)


def duration(value: object) -> str:
    """Return a length of time as text. TOML reads a bare `02:00:00` as a time of day."""
    if not isinstance(value, str):
        from datetime import time, timedelta

        if isinstance(value, time):
            return value.isoformat()
        if isinstance(value, timedelta):
            return f"{value.total_seconds():f}s"
    return text(value)


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("write true or false, without quotes")
    return value


def as_list(value: object) -> list[Any]:
    """Return the members of a collection, or else a list of this one value."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return list(value)
    return [value]


def texts(value: object) -> list[str]:
    return [text(each) for each in as_list(value)]


def _pairs(value: object) -> list[tuple[str, Any]]:
    """Return the pairs of a mapping, or of strings such as `K=V`. A lone `K` has the value None."""
    if isinstance(value, Mapping):
        return [(text(key), each) for key, each in value.items()]
    strings = (each if isinstance(each, str) else text(each) for each in as_list(value))
    parts = (string.partition("=") for string in strings)
    return [(text(key), rest if equals else None) for key, equals, rest in parts]


def _mapping(value: object, example: str) -> dict[str, Any]:
    """Return pairs of which each has a value, and a name of its own."""
    pairs: dict[str, Any] = {}
    for key, each in _pairs(value):
        if each is None or not key:
            raise ValueError(f"write a name and a value, as in {example}")
        if key in pairs:
            raise ValueError(f"{key!r} is given twice")
        pairs[key] = each
    return pairs


def attributes(value: object) -> dict[str, str]:
    """Return each key's values, joined by commas. The key of `KEY!=VALUE` ends with its `!`."""
    found: dict[str, str] = {}
    for key, given in _pairs(value):
        if given is None or not key:
            raise ValueError("write a name and a value, as in rack=a")
        values = ",".join(map(_text_or_bool, as_list(given)))
        if key in found and not key.endswith("!"):
            raise ValueError(f"{key!r} is given twice; for either of two values, write {key}=A,B")
        found[key] = f"{found[key]},{values}" if key in found else values
    return found


def resources(value: object) -> dict[str, str]:
    return {name: text(amount) for name, amount in _mapping(value, "licence=1").items()}


def grid(value: object) -> dict[str, list[str]]:
    return {
        key: [_text_or_bool(each) for each in _grid_values(values)]
        for key, values in _mapping(value, "lr=0.1,0.01").items()
    }


def _grid_values(values: object) -> list[Any]:
    if isinstance(values, str):
        return [each.strip() for each in values.split(",") if each.strip()]
    return as_list(values)


def variables(value: object) -> dict[str, str | None]:
    """Return environment variables by name. One that has no value takes this process's.

    A pattern stays, with the value None: what it takes depends on whether the job has an image.
    """
    result: dict[str, str | None] = {}
    for name, given in _pairs(value):
        if given is None and set(name) & set("*?["):
            result[name] = None
            continue
        if not name or (given is None and name not in os.environ):
            raise ValueError(f"{name!r} is not set; write NAME=VALUE, or a variable that is set")
        try:
            result[name] = _text_or_bool(os.environ[name] if given is None else given)
        except ValueError:  # Its message would show the value.
            raise ValueError(f"the value of {name!r} is not UTF-8 text or a number") from None
    return result


def indexes(value: object) -> str:
    """Return an array's indexes as the command line writes them. A program may give a `range`."""
    if isinstance(value, range) and value and value.step > 0:
        return f"{value[0]}-{value[-1]}:{value.step}"
    return ",".join(texts(value))


def items(value: object) -> str | list[str]:
    """Return the name of a file of items, or the items themselves."""
    return text(value) if isinstance(value, str | os.PathLike) else texts(value)


def command(value: object) -> str | list[str]:
    words = text(value) if isinstance(value, str) else texts(value)
    if not words or not words[0]:
        raise ValueError("the program's name is empty")
    return words


# These take what one of the above has returned, and the directory that paths are relative to.


def absolute(path: str, base: str) -> str:
    if not path:
        raise ValueError("the path is empty")
    try:
        return text(os.path.abspath(os.path.join(base, os.path.expanduser(path))))
    except FileNotFoundError:
        raise ValueError("the current directory no longer exists") from None


def pattern(path: str, base: str) -> str:
    """Make a path with placeholders absolute. Braces in the directory that is added are escaped."""
    if not path:
        raise ValueError("the path is empty")
    if os.path.isabs(path):
        return os.path.normpath(path)
    start, _, rest = path.partition("/")
    if os.path.expanduser(start) == start:
        start, rest = os.curdir, path
    directory = absolute(start, base).replace("{", "{{").replace("}", "}}")
    return os.path.normpath(f"{directory.rstrip('/')}/{rest}")


def log_pattern(path: str, base: str) -> str:
    """Make a pattern absolute, which must name a file."""
    if path and os.path.basename(path) in ("", os.curdir, os.pardir):
        example = os.path.join(path, "{job}.{index}.log")
        raise ValueError(f"{path!r} is a directory; name a file, such as {example}")
    return pattern(path, base)


def mounts(given: list[str], base: str) -> list[str]:
    """Make the HOST of each `HOST:PATH` absolute."""
    parts = (mount.partition(":") for mount in given)
    return [absolute(host, base) + colon + rest for host, colon, rest in parts]


class Lines(list[str]):
    """The lines of a file that are not blank. Its whole text is kept, to be read as a sheet."""

    def __init__(self, path: str, content: str) -> None:
        super().__init__(line for line in content.split("\n") if line.strip())
        self.path, self.content = path, content


def lines(path: str | list[str], base: str) -> list[str]:
    """Return the `Lines` of a file. A list is taken to be those lines."""
    if not isinstance(path, str):
        return path
    try:
        source = 0 if path == STDIN else absolute(path, base)
        content = read_user_text(source, MAX_LIST_FILE_BYTES + 1, "surrogateescape")
    except OSError as error:
        raise ValueError(f"cannot read {path!r} ({error.strerror})") from None
    if line := undecodable_line(content):
        raise ValueError(f"{path!r} is not UTF-8 text, at line {line}; save it as UTF-8")
    if len(content) > MAX_LIST_FILE_BYTES:
        raise ValueError(f"{path!r} is over the limit of {MAX_LIST_FILE_BYTES >> 20}M")
    if not (found := Lines(path, content)):
        raise ValueError(f"{path!r} has no lines")
    return found
