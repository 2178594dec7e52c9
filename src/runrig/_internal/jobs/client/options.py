"""From a job's options, as a command line, a file or a program gives them, to what the queue takes.

The queue judges the values. This settles their shapes, and what only the submitter's machine knows.
"""

import binascii
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from runrig._internal.base.spelling import suggestion
from runrig._internal.base.text_files import read_user_text
from runrig._internal.jobs.client import script
from runrig._internal.jobs.client.shells import bare_program

MAX_LIST_BYTES = 24 * 2**20

Spec = dict[str, Any]
Warn = Callable[[str], None]


class OptionError(ValueError):
    def __init__(self, option: str, problem: str) -> None:
        super().__init__(f"{option}: {problem}")
        self.option, self.problem = option, problem


def python_warning(text: str) -> None:
    warnings.warn(text, stacklevel=2)


class Option(NamedTuple):
    read: Callable[[Any], Any]
    placeholder: str  # Empty for a switch.
    help: str
    repeats: bool = False


def _text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike):
        raise ValueError(f"write text or a number, not {_kind(value)}")
    text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if not is_utf8(text):
        raise ValueError(f"{text[:40]!r} is not UTF-8 text")
    return text


def is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def _kind(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "a table" if isinstance(value, Mapping) else f"a {type(value).__name__}"


def _word(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else _text(value)


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("write true or false, without quotes")
    return value


def several(value: object) -> list[Any]:
    is_many = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return list(value) if is_many else [value]  # type: ignore[call-overload]


def _texts(value: object) -> list[str]:
    return [_text(each) for each in several(value)]


def _pairs(value: object) -> Iterable[tuple[str, Any]]:
    """From a mapping, or from texts such as `K=V`. A lone `K` has the value None."""
    if isinstance(value, Mapping):
        return [(_text(key), each) for key, each in value.items()]
    texts = (each if isinstance(each, str) else _text(each) for each in several(value))
    parts = (text.partition("=") for text in texts)
    return [(_text(key), rest if equals else None) for key, equals, rest in parts]


def _once_each(value: object, example: str) -> dict[str, Any]:
    pairs: dict[str, Any] = {}
    for key, each in _pairs(value):
        if each is None or not key:
            raise ValueError(f"write a name and a value, as in {example}")
        if key in pairs:
            raise ValueError(f"{key!r} is given twice")
        pairs[key] = each
    return pairs


def _attributes(value: object) -> dict[str, str]:
    return {key: _word(each) for key, each in _once_each(value, "rack=a").items()}


def _grid(value: object) -> dict[str, list[str]]:
    return {
        key: [_word(each) for each in _grid_values(values)]
        for key, values in _once_each(value, "lr=0.1,0.01").items()
    }


def _grid_values(values: object) -> list[Any]:
    if isinstance(values, str):
        return [each.strip() for each in values.split(",") if each.strip()]
    return several(values)


def _variables(value: object) -> dict[str, str | None]:
    """A pattern has the value None. What it takes depends on whether the job has an image."""
    variables: dict[str, str | None] = {}
    for name, given in _pairs(value):
        if given is None and set(name) & set("*?["):
            variables[name] = None
            continue
        if not name or (given is None and name not in os.environ):
            raise ValueError(f"{name!r} is not set; write NAME=VALUE, or a variable that is set")
        text = os.environ[name] if given is None else given
        try:
            variables[name] = _word(text)
        except ValueError:  # Its message would show the value.
            raise ValueError(f"the value of {name!r} is not UTF-8 text or a number") from None
    return variables


def _indexes(value: object) -> str:
    if isinstance(value, range) and value and value.step > 0:
        return f"{value[0]}-{value[-1]}:{value.step}"
    return ",".join(_texts(value))


def _items(value: object) -> str | list[str]:
    """A file's name, or the items themselves."""
    return _text(value) if isinstance(value, str | os.PathLike) else _texts(value)


def _command(value: object) -> str | list[str]:
    words = _text(value) if isinstance(value, str) else _texts(value)
    if not words or not words[0]:
        raise ValueError("the program's name is empty")
    return words


OPTIONS = {
    "name": Option(_text, "NAME", "stands for the job's id in other commands"),
    "role": Option(_text, "ROLE", "whose share it uses; default: $RUNRIG_ROLE, else 'default'"),
    "cpus": Option(_text, "N", "for each task, such as 0.5; default: 1"),
    "mem": Option(_text, "SIZE", "for each task, such as 1.5G; default: 1G per CPU"),
    "gpus": Option(_text, "N", "for each task"),
    "on": Option(_attributes, "KEY=VALUE", "only on agents with this attribute, or host", True),
    "array": Option(_indexes, "RANGE", "a task per number, such as 1-500; fills {index}"),
    "each": Option(_items, "FILE", "a task per line (- is stdin); fills {item}"),
    "grid": Option(_grid, "KEY=A,B", "a task per combination; fills {KEY}", True),
    "parallel": Option(_text, "N", "at most N tasks at once"),
    "after": Option(_texts, "JOB", "start once JOB has succeeded; else be skipped", True),
    "after_any": Option(_texts, "JOB", "start once JOB has ended", True),
    "time": Option(_text, "TIME", "a limit for each attempt, such as 1h30m"),
    "retries": Option(_text, "N", "run a failed task up to N more times"),
    "priority": Option(_text, "N", "higher starts first and is preempted last, within the role"),
    "notice": Option(_text, "SIGNAL[@TIME]", "sent ahead of a stop; TIME before the time limit"),
    "no_requeue": Option(_switch, "", "never start a second attempt unasked"),
    "output": Option(_text, "PATTERN", "write output here; fills {job} {name} {index} {attempt}"),
    "error": Option(_text, "PATTERN", "write stderr here; default: where --output goes"),
    "results": Option(_text, "DIR", "make DIR/INDEX each task's $RUNRIG_OUT"),
    "nodes": Option(_text, "N", "a gang on N agents, which starts and fails together"),
    "service": Option(_switch, "", "keep it running; submitting its name again replaces it"),
    "port": Option(_texts, "NAME", "a free port, in $RUNRIG_PORT_NAME", True),
    "check": Option(_text, "/PATH", "an HTTP health check, on the first port"),
    "image": Option(_text, "REF", "run in this container image"),
    "mount": Option(_texts, "HOST:PATH[:ro]", "a directory of the agent, seen at PATH", True),
    "volume": Option(_texts, "NAME:PATH", "a persistent volume, which pins the job", True),
    "env": Option(_variables, "K[=V]", "set a variable; K or 'K_*' takes it from here", True),
    "env_all": Option(_switch, "", "take all variables from here, not only those of tools"),
    "cwd": Option(_text, "DIR", "where to run; default: this directory"),
    "send": Option(_text, "DIR", "upload DIR, less what git ignores, and run in a copy"),
    "force": Option(_switch, "", "accept a job that no known agent or limit could hold"),
}
_FIXED = {
    "name",
    "array",
    "each",
    "grid",
    "after",
    "after_any",
    "nodes",
    "service",
    "port",
    "check",
}
RETRY_OPTIONS = [name for name in OPTIONS if name not in _FIXED]
WHAT_TO_RUN = {"command": _command, "script": _text, "args": _texts}
_READERS = WHAT_TO_RUN | {name: option.read for name, option in OPTIONS.items()}


def spec_of(
    given: Mapping[str, object],
    base: str = "",
    *,
    runs_elsewhere: bool = False,
    has_input: bool = False,
    warn: Warn = python_warning,
) -> Spec:
    """Paths are relative to `base`, but for the `cwd` of a job that has, or is now given, an image
    or an upload. `send` is still a directory, `env_all` a switch, and `force` an option.
    `has_input` says that the task's stdin will be a terminal or the submitter's.
    """
    spec: Spec = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in _READERS:
            raise OptionError(key, f"unknown option; {suggestion(name, _READERS, '')}")
        if name in spec:
            raise OptionError(key, "is given twice")
        try:
            if value is not None:
                spec[name] = _READERS[name](value)
        except ValueError as error:
            raise OptionError(key, str(error)) from None
    if given.keys() & WHAT_TO_RUN:
        _settle_what_to_run(spec, base, has_input, warn)
    paths_here = spec.keys() & _PATHS
    if runs_elsewhere or spec.keys() & {"send", "image"}:
        paths_here.discard("cwd")
    for name in paths_here:
        try:
            spec[name] = _PATHS[name](spec, base)
        except ValueError as error:
            raise OptionError(name, str(error)) from None
    return spec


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
    if path == spec.get("each") == script.STDIN:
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


def _absolute(path: str, base: str) -> str:
    if not path:
        raise ValueError("the path is empty")
    try:
        return _text(os.path.abspath(os.path.join(base, os.path.expanduser(path))))
    except FileNotFoundError:
        raise ValueError("the current directory no longer exists") from None


def _pattern(path: str, base: str) -> str:
    """Made absolute. Braces in the name of the directory that this adds are no placeholders."""
    if not path:
        raise ValueError("the path is empty")
    if os.path.isabs(path):
        return os.path.normpath(path)
    start, _, rest = path.partition("/")
    if os.path.expanduser(start) == start:
        start, rest = os.curdir, path
    directory = _absolute(start, base).replace("{", "{{").replace("}", "}}")
    return os.path.normpath(f"{directory.rstrip('/')}/{rest}")


def _log_pattern(path: str, base: str) -> str:
    if path and os.path.basename(path) in ("", os.curdir, os.pardir):
        example = os.path.join(path, "{job}.{index}.log")
        raise ValueError(f"{path!r} is a directory; name a file, such as {example}")
    return _pattern(path, base)


def _mounts(spec: Spec, base: str) -> list[str]:
    parts = (mount.partition(":") for mount in spec["mount"])
    return [_absolute(host, base) + colon + rest for host, colon, rest in parts]


def _lines(spec: Spec, base: str) -> list[str]:
    if not isinstance(path := spec["each"], str):
        return list(path)
    try:
        source = 0 if path == "-" else _absolute(path, base)
        text = read_user_text(source, MAX_LIST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path!r} ({error.strerror})") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path!r} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_LIST_BYTES:
        raise ValueError(f"{path!r} is over the limit of {MAX_LIST_BYTES >> 20}M")
    if not (lines := [line for line in text.split("\n") if line.strip()]):
        raise ValueError(f"{path!r} has no lines")
    return lines


_PATHS: dict[str, Callable[[Spec, str], object]] = {
    "cwd": lambda spec, base: _absolute(spec["cwd"], base),
    "mount": _mounts,
    "each": _lines,
    "send": lambda spec, base: _absolute(spec["send"], base),
    "output": lambda spec, base: _log_pattern(spec["output"], base),
    "error": lambda spec, base: _log_pattern(spec["error"], base),
    "results": lambda spec, base: _pattern(spec["results"], base),
}
