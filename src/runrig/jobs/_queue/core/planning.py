"""From a job's options, as its owner wrote them, to its plan."""

import posixpath
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from runrig._errors import Refusal
from runrig.jobs._api import Options, Spec, Submission
from runrig.jobs._queue.core import sweeps, values
from runrig.jobs._queue.core.amounts import Amounts
from runrig.jobs._queue.core.ranges import Ranges
from runrig.jobs._queue.core.records import Plan, Shape

MAX_NODES = 4096
DEFAULT_ROLE = "default"
_MEM_PER_CPU = 1024
_LEAST_DEFAULT_MEM = 128_000
_INT32 = 2**31 - 1
_INHERITED = ("PATH", "LANG")

_Value = TypeVar("_Value")
_PLAIN_OPTIONS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "role": ("role", values.word),
    "parallel": ("parallel", lambda value: values.whole_number(value, 1, _INT32)),
    "time": ("seconds", values.seconds),
    "retries": ("retries", lambda value: values.whole_number(value, 0, 1_000_000)),
    "priority": ("priority", lambda value: values.whole_number(value, -_INT32, _INT32)),
    "notice": ("notice", values.notice),
    "image": ("image", values.word),
    "mount": ("mounts", values.mounts),
    "cwd": ("cwd", values.word),
    "send": ("send", values.word),
}


class BadOption(Refusal):
    def __init__(self, option: str, message: str, status: int = 400) -> None:
        super().__init__(message, status)
        self.option = option
        self.position = 0  # Of its job in the submission.


def new_plan(spec: Spec, submission: Submission, user: str, now: float) -> tuple[Plan, Ranges]:
    """The plan, still without its dependencies, and the indexes of its tasks."""
    command = _read(spec, "command", values.command, spec.command)
    ports: tuple[str, ...] = _read(spec, "port", values.ports, ())
    nodes = _read(spec, "nodes", lambda value: values.whole_number(value, 1, MAX_NODES), 0)
    cpus = _read(spec, "cpus", values.cpus, 1000)
    amounts = Amounts(cpus, max(cpus * _MEM_PER_CPU, _LEAST_DEFAULT_MEM))
    inherited: dict[str, str] = _read(submission, "environment", values.variables, {})
    plan = Plan(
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
        inherited={key: inherited[key] for key in _INHERITED if key in inherited},
        directory=_read(submission, "directory", values.word, None),
    )
    return with_options(plan, spec), _indexes(spec, plan)


def with_options(plan: Plan, options: Options) -> Plan:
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
    plan = replace(plan, shape=shape, env=env, **changes)
    _check_combination(plan)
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


def _indexes(spec: Spec, plan: Plan) -> Ranges:
    if plan.items or plan.grid:
        return Ranges((1, 1 + (len(plan.items) or sweeps.grid_size(plan))))
    whole = Ranges((0, plan.shape.width))
    return _read(spec, "array", lambda value: sweeps.array_indexes(str(value)), whole)


def _check_combination(plan: Plan) -> None:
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
