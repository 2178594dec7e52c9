"""Turning a job's options, as a command line, a file or a program gives them, into a request.

Each is read as its entry in `jobs/options/table.py` says. The queue judges the values.
"""

import binascii
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from runrig._internal.base.spelling import suggestion
from runrig._internal.jobs.client import script
from runrig._internal.jobs.client.shells import bare_program
from runrig._internal.jobs.options.readers import STDIN
from runrig._internal.jobs.options.table import WHAT_TO_RUN, Option, keywords

Spec = dict[str, Any]  # One job's options by name, on their way to becoming an `api.Spec`.
Warn = Callable[[str], None]


class OptionError(ValueError):
    """An option that is malformed, or names something that this machine lacks."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(f"{option}: {problem}")
        self.option, self.problem = option, problem


def python_warning(text: str) -> None:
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


def _settle_what_to_run(spec: Spec, base: str, has_input: bool, warn: Warn) -> None:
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
    path = spec["script"]
    if "command" in spec:
        raise OptionError("script", "give a command or a script, not both")
    if path == spec.get("each") == STDIN:
        raise OptionError("each", "stdin cannot hold both the list and the script")
    try:
        content = script.read_script(path, base)
    except ValueError as error:
        raise OptionError("script", str(error)) from error
    name = script.script_name(path)
    if script.has_slurm_options(content):
        warn(f"the #SBATCH lines of {name} are not read; give them as options")
    spec["script"] = binascii.b2a_base64(content, newline=False).decode()
    spec["command"] = [name, *spec.pop("args", ())]
