"""All that a task, an executor or a task group must be like to be launched.

Each check raises `Refusal`, naming the field, and changes nothing. Whether it fits in the offer is
for `launches`, and whether the framework may run it is for `authorization`.
"""

import math

from msgspec.structs import replace

from runrig._internal.base.errors import Refusal
from runrig._internal.jobs.ids import JOB_KEY
from runrig._internal.master.core.state.records import Agent, Executor, Framework, is_queue
from runrig._internal.master.core.validation import check_duration, checked_resources
from runrig._internal.resources import Resources, quantities
from runrig._internal.resources.names import id_problem
from runrig._internal.validation.command import check_command, check_probe
from runrig._internal.validation.container import check_container, names_image
from runrig.wire import mesos

_LAST_SIGNAL = 64
_LEAST_FOR_GROUP_EXECUTOR = {"cpus": 10, "mem": 32_000, "disk": 1}  # In thousandths.


def check_launch(
    task: mesos.TaskInfo, framework: Framework, agent: Agent, role: str, *, in_group: bool = False
) -> Resources:
    """Check a task that is to start on the agent, and return its own resources."""
    if task.job:
        _check_job(task, task.job, by_queue=is_queue(framework.info), in_group=in_group)
    resources = check_task(task, role, in_group=in_group)
    task_id = task.task_id.value
    if task.agent_id.value != agent.id:
        raise Refusal(f"agent_id is {task.agent_id.value!r}, but the offer is for {agent.id!r}")
    if (
        task_id in framework.tasks
        or task_id in framework.unreachable_tasks
        or (framework.id, task_id) in agent.tasks
    ):
        raise Refusal(f"task_id {task_id!r} is in use until that task's end is acknowledged")
    if task.executor and task.executor.type == "DEFAULT":
        raise Refusal("The DEFAULT executor runs only task groups; use LAUNCH_GROUP")
    return resources


def check_task(task: mesos.TaskInfo, role: str, *, in_group: bool = False) -> Resources:
    """Check a task by itself, and return its own resources."""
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
    if task.max_completion_time:
        check_duration(task.max_completion_time, "max_completion_time")
    for name, limit in task.limits.items() if task.limits else ():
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


def _check_limit(name: str, limit: float, resources: Resources) -> None:
    """Check a limit on cpus or mem against what the task requests."""
    if name not in ("cpus", "mem"):
        raise Refusal(f"limits may name only cpus and mem, not {name!r}")
    requested = resources.scalars.get(name, 0) / 1000
    if not requested or math.isnan(limit) or limit < requested:
        raise Refusal(f"limits[{name!r}] needs a request for {name}, and must be at least as large")


def _check_job(task: mesos.TaskInfo, job: mesos.JobInfo, *, by_queue: bool, in_group: bool) -> None:
    """Check the field `job`. It reaches into a job's kept output, so only the queue may set it."""
    if not by_queue:
        raise Refusal("job: only the job queue may launch a task of a job")
    if in_group or task.executor:
        raise Refusal("job: a task of a job must be a command task, with no executor or group")
    if not JOB_KEY.fullmatch(job.key):
        raise Refusal(f"job.key must have the form ID-HEX, not {job.key[:100]!r}")


def check_executor(executor: mesos.ExecutorInfo, framework_id: str, role: str) -> Resources:
    """Check an executor by itself, and return its own resources."""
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


def check_same_executor(
    running: Executor, info: mesos.ExecutorInfo, resources: Resources, role: str
) -> None:
    """Check that a launch defines an executor just as the one of that id is running."""
    same_resources = resources.as_in(running.resources) == running.resources
    if not same_resources or replace(info, resources=running.info.resources) != running.info:
        raise Refusal(f"executor {info.executor_id.value!r} is running with another definition")
    if running.role != role:
        raise Refusal(f"executor {info.executor_id.value!r} runs in the role {running.role!r}")


def check_group(group: mesos.Offer.Operation.LaunchGroup, executor: Executor) -> list[Resources]:
    """Check a task group that is to run under `executor`, and return each task's own resources."""
    framework, agent, tasks = executor.framework, executor.agent, group.task_group.tasks
    _check_group_executor(group.executor, executor.resources)
    resources = {}
    for task in tasks:
        try:
            _check_member(task, group.executor)
            resources[task.task_id.value] = check_launch(
                replace(task, executor=None), framework, agent, executor.role, in_group=True
            )
        except Refusal as refusal:
            raise Refusal(f"Task {task.task_id.value[:300]!r} is invalid: {refusal}") from None
    if not tasks or len(resources) < len(tasks):
        raise Refusal("task_group needs at least one task, and each an id of its own")
    containers = [task.container for task in tasks] + [
        task.message.container
        for task in agent.tasks.values()
        if task.framework is framework and task.message.executor_id == executor.info.executor_id
    ]
    if len({_share_cgroups(container) is False for container in containers}) > 1:
        raise Refusal("share_cgroups must be the same for all tasks of an executor")
    if len({task.gang_id for task in tasks if task.gang_id}) > 1:
        raise Refusal("The tasks of a group must have the same gang_id")
    return list(resources.values())


def _check_group_executor(executor: mesos.ExecutorInfo, resources: Resources) -> None:
    if executor.type is None:
        raise Refusal("executor.type must be DEFAULT or CUSTOM")
    if executor.container and executor.container.type == "DOCKER":
        raise Refusal("A group's executor cannot have a DOCKER container; use a MESOS one")
    if _share_cgroups(executor.container):
        raise Refusal("executor.container cannot have share_cgroups")
    if not quantities.covers(resources.scalars, _LEAST_FOR_GROUP_EXECUTOR):
        raise Refusal("A group's executor needs at least 0.01 cpus, 32 of mem, and some disk")


def _check_member(task: mesos.TaskInfo, executor: mesos.ExecutorInfo) -> None:
    """Check what holds for a task only in a group."""
    if task.executor not in (None, executor):
        raise Refusal("executor must be absent, or the group's")
    if executor.type == "DEFAULT" and not task.command:
        raise Refusal("command is needed under the DEFAULT executor")
    if container := task.container:
        if container.type == "DOCKER":
            raise Refusal("A task of a group cannot have a DOCKER container; use a MESOS one")
        if container.network_infos and task.health_check and task.health_check.type != "COMMAND":
            raise Refusal("A task with a network of its own can have no HTTP or TCP health_check")
    if task.limits and _share_cgroups(task.container) is not False:
        raise Refusal("limits needs container.linux_info.share_cgroups to be false")


def _share_cgroups(container: mesos.ContainerInfo | None) -> bool | None:
    return container.linux_info.share_cgroups if container and container.linux_info else None
