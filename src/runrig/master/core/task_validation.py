"""What a task must be like, whatever is offered. Each check raises `Refusal` with the field."""

import math

from runrig.errors import Refusal
from runrig.resources import ResourceError, Resources, from_wire
from runrig.resources.conversions import mount_problem
from runrig.resources.names import id_problem
from runrig.resources.wire_format import Messages
from runrig.wire import mesos

_LAST_SIGNAL = 64
_PLAIN_CONTAINERS = (
    None,
    mesos.ContainerInfo("MESOS"),
    mesos.ContainerInfo("MESOS", mesos=mesos.ContainerInfo.MesosInfo()),
)


def check_task(task: mesos.TaskInfo, role: str) -> Resources:
    """Return the task's own resources."""
    if problem := id_problem(task.task_id.value, "task_id"):
        raise Refusal(problem)
    resources = checked_resources(task.resources, role, "resources")
    if not resources:
        raise Refusal("resources is empty; a task needs some")
    if task.command and not task.executor:
        _check_command(task.command, "command")
    elif task.command or not task.executor:
        raise Refusal("A task needs either command or executor, and not both")
    if task.kill_policy:
        check_duration(task.kill_policy.grace_period, "kill_policy.grace_period")
    check_duration(task.max_completion_time, "max_completion_time")
    for name, limit in (task.limits or {}).items():
        _check_limit(name, limit.value, resources)
    if task.notice_signal is not None and not 1 <= task.notice_signal <= _LAST_SIGNAL:
        raise Refusal(f"notice_signal must be the number of a signal, from 1 to {_LAST_SIGNAL}")
    if task.container not in _PLAIN_CONTAINERS:
        raise unsupported("container (images, volumes, networks and the like)")
    if task.command and (task.health_check or task.check):  # A custom executor runs its own.
        raise unsupported("health_check" if task.health_check else "check")
    return resources


def check_executor(executor: mesos.ExecutorInfo, framework_id: str, role: str) -> Resources:
    """Return the executor's own resources."""
    if problem := id_problem(executor.executor_id.value, "executor.executor_id"):
        raise Refusal(problem)
    if executor.framework_id and executor.framework_id.value != framework_id:
        raise Refusal(f"executor.framework_id must be {framework_id!r}")
    if executor.type not in (None, "CUSTOM") or not executor.command:
        raise Refusal("A task's executor must be CUSTOM, and have a command")
    _check_command(executor.command, "executor.command")
    check_duration(executor.shutdown_grace_period, "executor.shutdown_grace_period")
    if executor.container not in _PLAIN_CONTAINERS:
        raise unsupported("executor.container (images, volumes, networks and the like)")
    resources = checked_resources(executor.resources, role, "executor.resources")
    if not resources.plain and any(kind.shared for kind in resources):
        raise Refusal("executor.resources has a shared volume, which only a task may use")
    return resources


def unsupported(feature: str) -> Refusal:
    return Refusal(f"{feature} is not supported in this release", 501)


def check_duration(duration: mesos.DurationInfo | None, field: str) -> None:
    if duration and duration.nanoseconds < 0:
        raise Refusal(f"{field} must not be negative")


def check_stamps(resources: Messages, role: str, field: str) -> None:
    for resource in resources:
        if (stamp := resource.allocation_info) and stamp.role not in (role, None):
            raise Refusal(
                f"{field}: allocation_info.role is {stamp.role!r}, but the offer is for {role!r}"
            )


def checked_resources(messages: Messages, role: str, field: str) -> Resources:
    check_stamps(messages, role, field)
    try:
        resources = from_wire(messages)
    except ResourceError as error:
        raise Refusal(f"{field}: {error}") from None
    if resources.scalars.get("gpus", 0) % 1000:
        raise Refusal(f"{field}: gpus must be a whole number")
    for kind in () if resources.plain else resources:
        if kind.volume_id and (problem := mount_problem(kind)):
            raise Refusal(f"{field}: {problem}")
    return resources


def _check_command(command: mesos.CommandInfo, field: str) -> None:
    if command.value is None:
        raise Refusal(f"{field}.value is missing")
    if command.uris:
        raise unsupported(f"{field}.uris (the fetcher)")
    if "\0" in command.value or any("\0" in argument for argument in command.arguments):
        raise Refusal(f"{field} contains a NUL character")
    for variable in command.environment.variables if command.environment else ():
        where = f"{field}.environment: variable {variable.name!r}"
        if variable.type == "SECRET" or variable.secret:
            raise unsupported(f"{where} is a secret, which")
        if variable.value is None:
            raise Refusal(f"{where} has no value")
        if not variable.name or "=" in variable.name or "\0" in variable.name + variable.value:
            raise Refusal(f"{where} needs a name without '=', and must have no NUL character")


def _check_limit(name: str, limit: float, resources: Resources) -> None:
    if name not in ("cpus", "mem"):
        raise Refusal(f"limits may name only cpus and mem, not {name!r}")
    requested = resources.scalars.get(name, 0) / 1000
    if not requested or math.isnan(limit) or limit < requested:
        raise Refusal(f"limits[{name!r}] needs a request for {name}, and must be at least as large")
