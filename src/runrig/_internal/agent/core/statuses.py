"""What real and emulated agents both report about tasks."""

from collections.abc import Iterable
from typing import NamedTuple

from runrig._internal.net.link.messages import TaskPriority
from runrig.wire import mesos


class Ending(NamedTuple):
    """What to report in place of a plain TASK_KILLED."""

    state: mesos.TaskState = "TASK_KILLED"
    reason: mesos.TaskStatusReason | None = None
    message: str | None = None


KILLED = Ending()
NO_SANDBOX = mesos.JobOutput(has_sandbox=False)


def is_capable(framework: mesos.FrameworkInfo, capability: str) -> bool:
    return any(entry.type == capability for entry in framework.capabilities)


def lost_or(framework: mesos.FrameworkInfo, state: mesos.TaskState) -> mesos.TaskState:
    """Older frameworks know only TASK_LOST."""
    return state if is_capable(framework, "PARTITION_AWARE") else "TASK_LOST"


def preempted(message: str) -> Ending:
    return Ending("TASK_KILLED", "REASON_CONTAINER_PREEMPTED", message)


def standings(tasks: Iterable[tuple[str, mesos.TaskInfo]]) -> tuple[TaskPriority, ...]:
    """Each task comes with its framework's id."""
    return tuple(
        TaskPriority(framework_id, info.task_id.value, info.priority or 0, info.gang_id)
        for framework_id, info in tasks
        if info.priority or info.gang_id
    )


def drained(framework: mesos.FrameworkInfo, config: mesos.DrainConfig) -> Ending:
    gone = config.mark_gone and is_capable(framework, "PARTITION_AWARE")
    return Ending("TASK_GONE_BY_OPERATOR" if gone else "TASK_KILLED", "REASON_AGENT_DRAINING")
