"""What can be done with a flag of Mesos that is not a field of the server's config."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from runrig._internal.base import units as units
from runrig._internal.flags.parsers import BOOLEAN, read_value
from runrig._internal.flags.settings import FILE_PREFIX, Setting

UNSUPPORTED = "not supported in this release"


class Rule(NamedTuple):
    """`check` returns a warning or None, and raises ValueError to refuse."""

    check: Callable[[Setting], str | None]
    is_switch: bool = False


def ignored(reason: str, *, is_switch: bool = False) -> Rule:
    return Rule(lambda _: reason, is_switch)


def only(*values: str) -> Rule:
    """Refuse, unless the value is one of these. It is never shown: it may be a secret."""

    def check(setting: Setting) -> None:
        if not values:
            raise ValueError(f"{UNSUPPORTED}; remove it")
        if _meaning(setting.text()) not in map(_meaning, values):
            other_than = " or ".join(map(repr, values))
            raise ValueError(f"a value other than {other_than} is {UNSUPPORTED}")

    return Rule(check, is_switch=bool({"true", "false"} & set(values)))


def _meaning(text: str) -> object:
    """Equal for `1mins` and `60secs`, or for `0` and `false`."""
    for parse in (BOOLEAN.parse, units.parse_duration, units.parse_size, float):
        with contextlib.suppress(ValueError):
            return parse(text)
    return text


def _check_manifest(manifest: str) -> None:
    try:
        libraries = json.loads(manifest or "{}").get("libraries", [])
        names = [module["name"] for library in libraries for module in library.get("modules", [])]
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
        raise ValueError(
            f"this is no JSON list of modules, and modules are {UNSUPPORTED}"
        ) from None
    if names:
        raise ValueError(f"the module {names[0]!r} is {UNSUPPORTED}; remove it")


def _check_modules(setting: Setting) -> None:
    text = setting.text()
    _check_manifest(read_value(Path(text)) if text.startswith("/") else text)


def _check_modules_dir(setting: Setting) -> None:
    for path in _listing(setting):
        _check_manifest(read_value(path))


def _check_empty_dir(setting: Setting) -> str:
    if paths := _listing(setting):
        raise ValueError(f"what {paths[0]} configures is {UNSUPPORTED}; remove it")
    return "has no effect"


def _listing(setting: Setting) -> list[Path]:
    if not (directory := str(setting.value).removeprefix(FILE_PREFIX)):
        return []
    try:
        return sorted(Path(directory).iterdir())
    except OSError as error:
        raise ValueError(f"cannot read {directory!r} ({error.strerror})") from None


NO_MODULES = Rule(_check_modules)
NO_MODULES_IN_DIR = Rule(_check_modules_dir)
EMPTY_DIR = Rule(_check_empty_dir)
