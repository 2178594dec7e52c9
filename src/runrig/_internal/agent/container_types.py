"""What both the agent's core and its isolators say about containers. Nothing here does any I/O."""

from typing import Literal, NamedTuple

from runrig.wire import mesos

ContainerKind = Literal[
    "task",  # A command task.
    "executor",  # A custom executor, or a standalone container.
    "group",  # The DEFAULT executor. It has no process, and holds what its children share.
    "nested",  # A task of a group, or another nested container.
    "inside",  # A session, an exec or a COMMAND check, in all of its parent's surroundings.
]
# For each of stdin, stdout and stderr: a path in /proc at which it can be opened, and its inode.
ExecStreams = tuple[tuple[str, int], ...]


class Limitation(NamedTuple):
    """A limit that a container has exceeded, for which it is destroyed and its tasks fail."""

    reason: mesos.TaskStatusReason
    message: str
    resources: tuple[mesos.Resource, ...] = ()
    machine_fault: bool = False  # The container did nothing wrong, as when its GPU fails.


class GpuMeasurement(NamedTuple):
    """What a container's GPUs have done since it was last measured. None is unknown."""

    utilization: float | None = None  # In percent: the mean over that time and its GPUs.
    memory: float | None = None  # Now, in bytes, on them all.


class Measurement(NamedTuple):
    """What a container uses. None is unknown."""

    cpu_seconds: float | None = None  # Since it started.
    memory: float | None = None  # Now, in bytes, without the page cache.
    gpus: GpuMeasurement | None = None
