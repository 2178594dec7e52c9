"""What a task's status says, in the cases where that depends on its framework."""

from typing import NamedTuple

from runrig.wire import mesos


class Ending(NamedTuple):
    """What to report in place of a plain TASK_KILLED."""

    state: mesos.TaskState = "TASK_KILLED"
    reason: mesos.TaskStatusReason | None = None
    message: str | None = None


KILLED = Ending()


def is_capable(framework: mesos.FrameworkInfo, capability: str) -> bool:
    return any(entry.type == capability for entry in framework.capabilities)


def lost_or(framework: mesos.FrameworkInfo, state: mesos.TaskState) -> mesos.TaskState:
    """Older frameworks know only TASK_LOST."""
    return state if is_capable(framework, "PARTITION_AWARE") else "TASK_LOST"


def drained(framework: mesos.FrameworkInfo, config: mesos.DrainConfig) -> Ending:
    gone = config.mark_gone and is_capable(framework, "PARTITION_AWARE")
    return Ending("TASK_GONE_BY_OPERATOR" if gone else "TASK_KILLED", "REASON_AGENT_DRAINING")
