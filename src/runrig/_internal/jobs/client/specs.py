"""Turning a job's options, as a command line, a file or a program gives them, into a request.

`spec_of` reads each option as its entry in `jobs/options/table.py` says, and stores a script. The
queue judges the values. `submitter_fields` and `asked_variables` add what a job takes from the
process that submits it: variables, limits and a directory.
"""

import binascii
import codecs
import os
import resource
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from runrig._internal.base.spelling import suggestion
from runrig._internal.jobs.client.shells import bare_program
from runrig._internal.jobs.constants import MAX_SCRIPT_BYTES
from runrig._internal.jobs.environment import is_carried, may_be_carried, suits_an_image
from runrig._internal.jobs.options.readers import STDIN, is_utf8
from runrig._internal.jobs.options.table import WHAT_TO_RUN, Option, keywords
from runrig._internal.net.errors import Refused

Spec = dict[str, Any]  # One job's options by name, on their way to becoming an `api.Spec`.
Warn = Callable[[str], None]


_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class OptionError(ValueError):
    """An option that is malformed, or names something that this machine lacks."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(f"{option}: {problem}")
        self.option, self.problem = option, problem


class NotAScript(ValueError):
    """A file that cannot be stored as a script. It may be a program, to give as a command."""


def python_warning(text: str) -> None:
    """Issue a Python warning. The commands print theirs on stderr instead."""
    warnings.warn(text, stacklevel=2)


def spec_of(
    given: Mapping[str, object],
    base: str = "",
    *,
    known: Iterable[Option] | None = None,
    runs_elsewhere: bool = False,
    has_input: bool = False,
    warn: Warn = python_warning,
) -> Spec:
    """Read the `given` options, which must be `known` ones: by default, those of a job file.

    Paths are relative to `base`. The exception is the `cwd` of a job that `runs_elsewhere`, or is
    now given an image or an upload. `has_input` says that the task's stdin will be a terminal or
    the submitter's. In the result `send` is still a directory, `env_all` a switch, and `force` an
    option.
    """
    types = {option.name: option.type for option in known or keywords()}
    spec: Spec = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in types:
            raise OptionError(key, f"unknown option; {suggestion(name, types, '')}")
        if name in spec:
            raise OptionError(key, "is given twice")
        if value is not None:
            spec[name] = _parse(key, types[name].read, value)
    if "%" in spec.get("array", ""):
        _split_throttle(spec)
    if given.keys() & WHAT_TO_RUN:
        _settle_what_to_run(spec, base, has_input, warn)
    runs_elsewhere = runs_elsewhere or "send" in spec or "image" in spec
    for name, value in spec.items():
        if (resolve := types[name].resolve) and not (name == "cwd" and runs_elsewhere):
            spec[name] = _parse(name, resolve, value, base)
    return spec


def _parse(option: str, parser: Callable[..., object], *arguments: object) -> object:
    try:
        return parser(*arguments)
    except ValueError as error:
        raise OptionError(option, str(error)) from None


def _split_throttle(spec: Spec) -> None:
    """Read the array `1-10%2` as `1-10` with a `parallel` of 2."""
    spec["array"], _, most = (part.strip() for part in spec["array"].partition("%"))
    if not (most.isascii() and most.isdigit() and most.strip("0")):
        raise OptionError("array", "after % write how many tasks may run at once, as in 1-10%2")
    if spec.setdefault("parallel", most) != most:
        raise OptionError("array", f"%{most} sets parallel, which is given too; keep one")


def _settle_what_to_run(spec: Spec, base: str, has_input: bool, warn: Warn) -> None:
    """Leave the spec with one command that has something to do, or raise OptionError."""
    if "script" in spec:
        _store_script(spec, base, warn)
    elif "args" in spec:
        raise OptionError("args", "they are for a script; a command holds its own arguments")
    elif "command" not in spec:
        raise OptionError("command", "give a command or a script")
    elif not has_input and (program := bare_program(spec["command"])):
        raise OptionError(
            "command",
            f"{program} would have nothing to read; give it a script, as in `runrig submit job.sh`"
            f" or `runrig submit - < job.sh`, or input, as in `runrig run --stdin -- {program}`"
            f" or `runrig run --tty -- {program}`",
        )


def _store_script(spec: Spec, base: str, warn: Warn) -> None:
    """Put a script's content in place of its path, and make the command its name and arguments."""
    path = spec["script"]
    if "command" in spec:
        raise OptionError("script", "give a command or a script, not both")
    if path == spec.get("each") == STDIN:
        raise OptionError("each", "stdin cannot hold both the list and the script")
    try:
        content = _read_script(path, base)
    except ValueError as error:
        raise OptionError("script", str(error)) from error
    name = _script_name(path)
    if _has_slurm_options(content):
        warn(f"the #SBATCH lines of {name} are not read; give them as options")
    spec["script"] = binascii.b2a_base64(content, newline=False).decode()
    spec["command"] = [name, *spec.pop("args", ())]


def _read_script(path: str, base: str) -> bytes:
    """Return the script as it is now, less what an editor on Windows has added."""
    shown = "stdin" if path == STDIN else repr(path)
    source = 0 if path == STDIN else os.path.join(base, os.path.expanduser(path))
    try:
        with open(source, "rb", closefd=path != STDIN) as file:
            content = file.read(MAX_SCRIPT_BYTES + 1)
    except FileNotFoundError:
        raise NotAScript(f"there is no script {shown}") from None
    except IsADirectoryError:
        raise NotAScript(f"{shown} is a directory, not a script") from None
    except OSError as error:
        raise ValueError(f"cannot read {shown} ({error.strerror})") from None
    if content.startswith(_UTF16_MARKS):
        raise ValueError(f"{shown} is UTF-16 text; save it as UTF-8")
    if b"\0" in content.partition(b"\n")[0]:
        raise NotAScript(f"{shown} is a binary file, not a script")
    if len(content) > MAX_SCRIPT_BYTES:
        limit = f"{MAX_SCRIPT_BYTES >> 20}M"
        raise NotAScript(f"{shown} is over the limit of {limit} for a stored script")
    content = _with_unix_line_ends(content.removeprefix(codecs.BOM_UTF8))
    if not content.strip():
        raise ValueError(f"{shown} is empty, so there is nothing to run")
    return content


def _script_name(path: str) -> str:
    name = "stdin" if path == STDIN else os.path.basename(path)
    return name.encode(errors="replace").decode()


def _has_slurm_options(script: bytes) -> bool:
    return b"\n#SBATCH" in b"\n" + script


def _with_unix_line_ends(content: bytes) -> bytes:
    """Convert CRLF or CR line ends to LF.

    A few carriage returns in a Unix file are data, as in a here-document, and so they stay.
    """
    if b"\n" not in content:
        return content.replace(b"\r", b"\n")
    first_line_has_crlf = content.partition(b"\n")[0].endswith(b"\r")
    if first_line_has_crlf or 2 * content.count(b"\r\n") >= content.count(b"\n"):
        return content.replace(b"\r\n", b"\n")
    return content


def submitter_fields(specs: Sequence[Spec]) -> dict[str, Any]:
    """Return the fields of a submission that describe its submitter."""
    return {
        "directory": _current_directory(specs),
        "environment": _carried_variables(),
        "umask": _umask(),
        "stack_limit": resource.getrlimit(resource.RLIMIT_STACK)[0],
    }


def asked_variables(spec: Spec, warn: Warn, *, in_image: bool) -> Spec:
    """Return the spec's `env` and `env_all`, with the values that they take from this process."""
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


def _matches(pattern: str, warn: Warn) -> list[str]:
    """Return the names of the variables here that match a pattern, and that a job can take."""
    import fnmatch

    if not (names := [n for n in fnmatch.filter(os.environ, pattern) if may_be_carried(n)]):
        warn(f"{pattern!r} matches no variable that a job can take from here")
    return names


def _values(names: Iterable[str], warn: Warn) -> dict[str, str]:
    """Return these variables' values, less any that is not UTF-8 text."""
    values = {}
    for name in filter(None, names):
        if is_utf8(name + os.environ[name]):
            values[name] = os.environ[name]
        else:
            warn(f"the variable {name!r} is left out: it is not UTF-8 text")
    return values


def _carried_variables() -> dict[str, str]:
    """Return the variables that go with every job.

    One that is not text is refused. Without it the job might run with other tools than were meant.
    """
    carried = {name: value for name, value in os.environ.items() if is_carried(name)}
    for name, value in carried.items():
        if not is_utf8(name + value):
            raise Refused(f"the variable {name!r} is not UTF-8 text; change it, or unset it")
    return carried


def _umask() -> int | None:
    """Return this process's umask, or None if /proc does not say.

    `os.umask` would change it for a moment, under the feet of other threads.
    """
    try:
        with open("/proc/self/status", "rb") as status:
            masks = [int(line.split()[1], 8) for line in status if line.startswith(b"Umask:")]
    except OSError:
        return None
    return masks[0] if masks else None


def _current_directory(specs: Sequence[Spec]) -> str | None:
    """Return the working directory, or None if none of these jobs runs in it."""
    if all(spec.keys() & {"cwd", "send", "image"} for spec in specs):
        return None
    try:
        directory = os.getcwd()
    except FileNotFoundError:
        raise Refused("the current directory no longer exists; change it, or give --cwd") from None
    if not is_utf8(directory):
        raise Refused("the current directory's name is not UTF-8 text; give --cwd")
    return directory
