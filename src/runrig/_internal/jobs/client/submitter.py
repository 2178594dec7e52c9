"""What a job takes from the process that submits it: variables, limits, a directory and a user."""

import os
import resource
from collections.abc import Iterable, Sequence
from typing import Any

from runrig._internal.base.users import user_name
from runrig._internal.jobs.client.options import Spec, Warn
from runrig._internal.jobs.environment import is_carried, may_be_carried, suits_an_image
from runrig._internal.jobs.options.readers import is_utf8
from runrig._internal.net.discovery.errors import Refused


def surroundings(specs: Sequence[Spec]) -> dict[str, Any]:
    """The fields of a submission that describe its submitter."""
    return {
        "directory": _current_directory(specs),
        "environment": _carried_variables(),
        "umask": _umask(),
        "stack_limit": resource.getrlimit(resource.RLIMIT_STACK)[0],
    }


def asked_variables(spec: Spec, warn: Warn, *, in_image: bool) -> Spec:
    """The spec's `env` and `env_all`, with the values that its patterns and that switch ask for."""
    asked: Spec = {}
    if "env" in spec:
        named = {name: value for name, value in spec["env"].items() if value is not None}
        matched = [name for key in spec["env"] if key not in named for name in _matches(key, warn)]
        suitable = (name for name in matched if not in_image or suits_an_image(name))
        asked["env"] = _values(suitable, warn) | named
    if "env_all" in spec:
        names = filter(may_be_carried if spec["env_all"] else is_carried, os.environ)
        asked["env_all"] = _values(names, warn)
    return asked


def login_name() -> str:
    return user_name(os.geteuid())


def _matches(pattern: str, warn: Warn) -> list[str]:
    import fnmatch

    if not (names := [n for n in fnmatch.filter(os.environ, pattern) if may_be_carried(n)]):
        warn(f"{pattern!r} matches no variable that a job can take from here")
    return names


def _values(names: Iterable[str], warn: Warn) -> dict[str, str]:
    values = {}
    for name in filter(None, names):
        if is_utf8(name + os.environ[name]):
            values[name] = os.environ[name]
        else:
            warn(f"the variable {name!r} is left out: it is not UTF-8 text")
    return values


def _carried_variables() -> dict[str, str]:
    """None is left out, since the job might then run with other tools than were meant."""
    carried = {name: value for name, value in os.environ.items() if is_carried(name)}
    for name, value in carried.items():
        if not is_utf8(name + value):
            raise Refused(f"the variable {name!r} is not UTF-8 text; change it, or unset it")
    return carried


def _umask() -> int | None:
    """Not from `os.umask`, which changes it for a moment, under the feet of other threads."""
    try:
        with open("/proc/self/status", "rb") as status:
            masks = [int(line.split()[1], 8) for line in status if line.startswith(b"Umask:")]
    except OSError:
        return None
    return masks[0] if masks else None


def _current_directory(specs: Sequence[Spec]) -> str | None:
    if all(spec.keys() & {"cwd", "send", "image"} for spec in specs):
        return None
    try:
        directory = os.getcwd()
    except FileNotFoundError:
        raise Refused("the current directory no longer exists; change it, or give --cwd") from None
    if not is_utf8(directory):
        raise Refused("the current directory's name is not UTF-8 text; give --cwd")
    return directory
