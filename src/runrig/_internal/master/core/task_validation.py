"""What a task must be like, whatever is offered. Each check raises `Refusal` with the field."""

import math

from runrig._internal.base.errors import Refusal
from runrig._internal.jobs.ids import JOB_KEY
from runrig._internal.resources import ResourceError, Resources, from_wire
from runrig._internal.resources.conversions import mount_problem
from runrig._internal.resources.names import id_problem
from runrig._internal.resources.wire_format import Messages
from runrig._internal.validation.command import check_command, check_probe
from runrig._internal.validation.container import check_container, names_image
from runrig.wire import mesos

_LAST_SIGNAL = 64


def check_task(task: mesos.TaskInfo, role: str, *, in_group: bool = False) -> Resources:
    """Return the task's own resources."""
    if problem := id_problem(task.task_id.value, "task_id"):
        raise Refusal(problem)
    resources = checked_resources(task.resources, role, "resources")
    if not resources:
        raise Refusal("resources is empty; a task needs some")
    if task.command and not task.executor:
        check_command(task.command, "command", has_image=names_image(task.container))
    elif not in_group and (task.command or not task.executor):
        raise Refusal("A task needs either command or executor, and not both")
    if task.kill_policy:
        check_duration(task.kill_policy.grace_period, "kill_policy.grace_period")
    check_duration(task.max_completion_time, "max_completion_time")
    for name, limit in (task.limits or {}).items():
        _check_limit(name, limit.value, resources)
    if task.notice_signal is not None and not 1 <= task.notice_signal <= _LAST_SIGNAL:
        raise Refusal(f"notice_signal must be the number of a signal, from 1 to {_LAST_SIGNAL}")
    if task.container:
        check_container(task.container, "container")
    if task.health_check:
        check_probe(task.health_check, "health_check")
    if task.check:
        check_probe(task.check, "check")
    return resources


def check_job(task: mesos.TaskInfo, *, by_queue: bool, in_group: bool) -> None:
    """The mark reaches into a job's kept output, so it is not for other frameworks to give."""
    if task.job is None:
        return
    if not by_queue:
        raise Refusal("job: only the job queue may launch a task of a job")
    if in_group or task.executor:
        raise Refusal("job: a task of a job must be a command task, with no executor or group")
    if not JOB_KEY.fullmatch(task.job.key):
        raise Refusal(f"job.key must have the form ID-HEX, not {task.job.key[:100]!r}")


def check_executor(executor: mesos.ExecutorInfo, framework_id: str, role: str) -> Resources:
    """Return the executor's own resources."""
    if problem := id_problem(executor.executor_id.value, "executor.executor_id"):
        raise Refusal(problem)
    if executor.framework_id and executor.framework_id.value != framework_id:
        raise Refusal(f"executor.framework_id must be {framework_id!r}")
    if executor.type == "DEFAULT":
        if executor.command or names_image(executor.container):
            raise Refusal("The DEFAULT executor must have no command and no image")
    elif executor.type in (None, "CUSTOM") and executor.command:
        check_command(
            executor.command, "executor.command", has_image=names_image(executor.container)
        )
    else:
        raise Refusal("An executor must be DEFAULT, or be CUSTOM and have a command")
    check_duration(executor.shutdown_grace_period, "executor.shutdown_grace_period")
    if executor.container:
        check_container(executor.container, "executor.container")
    resources = checked_resources(executor.resources, role, "executor.resources")
    if not resources.plain and any(kind.shared for kind in resources):
        raise Refusal("executor.resources has a shared volume, which only a task may use")
    return resources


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


def _check_limit(name: str, limit: float, resources: Resources) -> None:
    if name not in ("cpus", "mem"):
        raise Refusal(f"limits may name only cpus and mem, not {name!r}")
    requested = resources.scalars.get(name, 0) / 1000
    if not requested or math.isnan(limit) or limit < requested:
        raise Refusal(f"limits[{name!r}] needs a request for {name}, and must be at least as large")
