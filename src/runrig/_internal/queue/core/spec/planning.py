"""From a job's options, as its owner wrote them, to its plan."""

import posixpath
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs.api import Options, Spec, Submission
from runrig._internal.queue.core.model.amounts import Amounts
from runrig._internal.queue.core.model.index_set import IndexSet
from runrig._internal.queue.core.model.records import JobSpec, Shape
from runrig._internal.queue.core.spec import placeholders, sweeps, values

MAX_NODES = 4096
DEFAULT_ROLE = "default"
_MEM_PER_CPU = 1024
_LEAST_DEFAULT_MEM = 128_000
_INT32 = 2**31 - 1

_Value = TypeVar("_Value")
_PLAIN_OPTIONS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "role": ("role", values.word),
    "parallel": ("parallel", lambda value: values.whole_number(value, 1, _INT32)),
    "time": ("seconds", values.seconds),
    "retries": ("retries", lambda value: values.whole_number(value, 0, 1_000_000)),
    "priority": ("priority", lambda value: values.whole_number(value, -_INT32, _INT32)),
    "no_requeue": ("no_requeue", bool),
    "image": ("image", values.image),
    "mount": ("mounts", values.mounts),
    "cwd": ("cwd", values.word),
    "send": ("send", values.word),
    "output": ("output", values.path_pattern),
    "error": ("error", values.path_pattern),
    "results": ("results", values.path_pattern),
}


class BadOption(Refusal):
    def __init__(self, option: str, message: str, code: ErrorCode = ErrorCode.INVALID) -> None:
        super().__init__(message, code)
        self.option = option
        self.position = 0  # Of its job in the submission.


def new_plan(spec: Spec, submission: Submission, user: str, now: float) -> tuple[JobSpec, IndexSet]:
    """The plan, still without its dependencies, and the indexes of its tasks."""
    command = _read(spec, "command", values.command, spec.command)
    ports: tuple[str, ...] = _read(spec, "port", values.ports, ())
    nodes = _read(spec, "nodes", lambda value: values.whole_number(value, 1, MAX_NODES), 0)
    cpus = _read(spec, "cpus", values.cpus, 1000)
    amounts = Amounts(cpus, max(cpus * _MEM_PER_CPU, _LEAST_DEFAULT_MEM))
    plan = JobSpec(
        name=_read(spec, "name", values.name, _default_name(command)),
        user=user,
        role=DEFAULT_ROLE,
        command=command,
        shape=Shape(amounts, ports=len(ports), nodes=nodes),
        submitted_at=now,
        key=submission.key,
        is_array=_is_array(spec),
        items=_read(spec, "each", sweeps.checked_items, ()),
        grid=_read(spec, "grid", sweeps.checked_grid, ()),
        service=spec.service,
        ports=ports,
        check=_read(spec, "check", values.check, None),
        tty=spec.tty,
        script=_read(spec, "script", values.script, None),
        stdin=spec.stdin,
        inherited=_read(submission, "environment", values.carried_unasked, {}),
        umask=submission.umask,
        stack_limit=submission.stack_limit,
        directory=_read(submission, "directory", values.word, None),
    )
    if plan.script is not None and isinstance(command, str):
        raise BadOption("command", "with a script, command is a list: its name, then its arguments")
    _read(spec, "command", lambda _: sweeps.check_command(plan), None)
    return with_options(plan, spec), _indexes(spec, plan)


def with_options(plan: JobSpec, options: Options) -> JobSpec:
    shape, (cpus, mem, gpus) = plan.shape, plan.shape.amounts
    amounts = Amounts(
        _read(options, "cpus", values.cpus, cpus),
        _read(options, "mem", values.memory, mem),
        _read(options, "gpus", lambda value: 1000 * values.whole_number(value, 0, 4096), gpus),
    )
    shape = replace(
        shape,
        amounts=amounts,
        on=_read(options, "on", values.attributes, shape.on),
        volumes=_read(options, "volume", values.volumes, shape.volumes),
    )
    changes = {
        field: _read(options, option, parse, getattr(plan, field))
        for option, (field, parse) in _PLAIN_OPTIONS.items()
    }
    env = _read(options, "env", lambda given: values.variables(plan.env | given), plan.env)
    inherited = _read(options, "env_all", values.carried, plan.inherited)
    notice, lead = _read(options, "notice", values.notice, (plan.notice, plan.notice_lead))
    plan = replace(
        plan, shape=shape, env=env, inherited=inherited, notice=notice, notice_lead=lead, **changes
    )
    _check_combination(plan)
    _check_outcomes(plan)
    _check_paths(plan)
    return plan


def _read(source: object, option: str, parse: Callable[[Any], _Value], default: _Value) -> _Value:
    if (value := getattr(source, option)) is None:
        return default
    try:
        return parse(value)
    except ValueError as error:
        shown = f" {str(value)[:60]!r}" if isinstance(value, str | int | float) else ""
        raise BadOption(option, f"{option}{shown}: {error}") from None


def _default_name(command: tuple[str, ...] | str) -> str:
    program = posixpath.basename(command.split()[0] if isinstance(command, str) else command[0])
    try:
        return values.name(program)
    except ValueError:
        return "job"


def _is_array(spec: Spec) -> bool:
    given = [o for o in ("array", "each", "grid", "nodes") if getattr(spec, o) is not None]
    if len(given) > 1:
        raise BadOption(given[1], f"{given[0]} and {given[1]} do not go together; give one")
    return given not in ([], ["nodes"])


def _indexes(spec: Spec, plan: JobSpec) -> IndexSet:
    if plan.items or plan.grid:
        return IndexSet((1, 1 + (len(plan.items) or sweeps.grid_size(plan))))
    whole = IndexSet((0, plan.shape.width))
    return _read(spec, "array", lambda value: sweeps.array_indexes(str(value)), whole)


def _check_combination(plan: JobSpec) -> None:
    shape, cwd = plan.shape, posixpath.normpath(plan.cwd or ".")
    if plan.check and not plan.ports:
        raise BadOption("check", "check needs a port to ask; add one, such as http")
    if plan.service and plan.retries:
        raise BadOption("retries", "a service always restarts; leave out retries")
    if shape.nodes and plan.parallel:
        raise BadOption("parallel", "a gang's tasks all run at once; leave out parallel")
    if shape.nodes > 1 and shape.volumes:
        raise BadOption("volume", "a volume is on one agent, so a gang over several cannot use it")
    if plan.tty and (plan.is_array or shape.nodes > 1 or plan.service):
        raise BadOption(
            "tty", "a terminal can be attached only to a job with one attempt at a time"
        )
    if plan.send and cwd.partition("/")[0] in ("", ".."):
        raise BadOption("cwd", "with send, cwd must be a relative path within what is sent")
    if plan.cwd and not plan.send and not cwd.startswith("/"):
        raise BadOption("cwd", f"cwd {plan.cwd[:60]!r}: write an absolute path")


def _check_outcomes(plan: JobSpec) -> None:
    if plan.notice_lead and plan.seconds and plan.notice_lead >= plan.seconds:
        raise BadOption("notice", "the notice would come before the task has run; shorten its lead")
    if plan.notice_lead and not plan.seconds:
        raise BadOption("notice", "a notice's lead counts back from the time limit; give time too")
    if plan.service and plan.no_requeue:
        raise BadOption("no_requeue", "a service always restarts; leave out no_requeue")
    if plan.stdin and (plan.is_array or plan.shape.nodes > 1 or plan.service or plan.retries):
        raise BadOption("stdin", "input can be read only once, so it needs one task and no retries")
    if plan.stdin and plan.tty:
        raise BadOption("stdin", "a terminal already has the input; leave out stdin")


def _check_paths(plan: JobSpec) -> None:
    for option, pattern in (("output", plan.output), ("error", plan.error)):
        if pattern is None:
            continue
        if plan.tty:
            raise BadOption(option, f"a terminal takes the output; leave out {option}")
        if pattern.endswith("/"):
            raise BadOption(option, f"{option} names a directory; add a file's name")
        filling = dict.fromkeys(placeholders.PATH_KEYS, "x")
        paths = {placeholders.fill_path(pattern, filling | {"index": index}) for index in "01"}
        is_shared = len(set(map(posixpath.normpath, paths))) == 1 and pattern != "/dev/null"
        if is_shared and (plan.is_array or plan.shape.nodes > 1):
            raise BadOption(option, f"{option} needs {{index}}, or all tasks would write one file")
