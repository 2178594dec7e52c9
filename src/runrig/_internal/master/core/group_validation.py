"""What a task group must be like, beyond what holds for each of its tasks."""

from collections.abc import Iterable

from runrig._internal.base.errors import Refusal
from runrig._internal.resources import Resources
from runrig.wire import mesos

_LEAST_FOR_EXECUTOR = {"cpus": 10, "mem": 32_000, "disk": 1}


def check_group_executor(executor: mesos.ExecutorInfo, resources: Resources) -> None:
    if executor.type is None:
        raise Refusal("executor.type must be DEFAULT or CUSTOM")
    if executor.container and executor.container.type == "DOCKER":
        raise Refusal("A group's executor cannot have a DOCKER container; use a MESOS one")
    if _cgroup_choice(executor.container):
        raise Refusal("executor.container cannot have share_cgroups")
    if any(resources.scalars.get(name, 0) < least for name, least in _LEAST_FOR_EXECUTOR.items()):
        raise Refusal("A group's executor needs at least 0.01 cpus, 32 of mem, and some disk")


def check_member(task: mesos.TaskInfo, executor: mesos.ExecutorInfo) -> None:
    if task.executor not in (None, executor):
        raise Refusal("executor must be absent, or the group's")
    if executor.type == "DEFAULT" and not task.command:
        raise Refusal("command is needed under the DEFAULT executor")
    if container := task.container:
        if container.type == "DOCKER":
            raise Refusal("A task of a group cannot have a DOCKER container; use a MESOS one")
        if container.network_infos and task.health_check and task.health_check.type != "COMMAND":
            raise Refusal("A task with a network of its own can have no HTTP or TCP health_check")
    if task.limits and _cgroup_choice(task.container) is not False:
        raise Refusal("limits needs container.linux_info.share_cgroups to be false")


def check_cgroups_agree(tasks: Iterable[mesos.TaskInfo | mesos.Task]) -> None:
    if len({_cgroup_choice(task.container) is False for task in tasks}) > 1:
        raise Refusal("share_cgroups must be the same for all tasks of an executor")


def _cgroup_choice(container: mesos.ContainerInfo | None) -> bool | None:
    return container.linux_info.share_cgroups if container and container.linux_info else None


def gang_of(tasks: tuple[mesos.TaskInfo, ...]) -> str | None:
    """The gang that any of them names, which all then belong to."""
    named = {task.gang_id for task in tasks if task.gang_id}
    if len(named) > 1:
        raise Refusal("The tasks of a group must have the same gang_id")
    return next(iter(named), None)
