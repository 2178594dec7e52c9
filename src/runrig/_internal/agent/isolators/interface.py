"""What an isolator is given, and what it may do.

As in Mesos, an isolator sets up one aspect of a container, such as its cgroup, image or network. It
does so by amending the container's `Launch` before the process starts, and undoes that after the
process has ended. `pipeline` calls the isolators in order.
"""

import errno
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runrig._internal.agent.container_types import (
    ContainerKind,
    ExecStreams,
    GpuMeasurement,
    Limitation,
    Measurement,
)
from runrig._internal.agent.host.users import Account
from runrig._internal.agent.isolators.devices import DeviceRule
from runrig._internal.agent.isolators.runc_options import RuncOptions
from runrig._internal.resources import Ranges, Resources
from runrig._internal.supervisor.messages import ProcessSetup
from runrig.wire import mesos

Waiting = Awaitable[None] | None  # None when the work is done already, as a plain task's is.

_NO_LINUX_INFO = mesos.LinuxInfo()
_MACHINE_ERRORS = {
    *(errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ESTALE),
    *(errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EAGAIN),
}


class VolumeMount(NamedTuple):
    """A persistent volume of a container. A relative `target` is in the sandbox."""

    source: str
    target: str
    read_only: bool = False


@dataclass(slots=True, kw_only=True, eq=False)
class Launch:
    """A container as the isolators see it, from when its sandbox exists until it is destroyed.

    They amend it in place. It is the base of the containerizer's `LaunchRecord`.
    """

    id: str  # Unique on the agent and fit for a file name: PARENT.CHILD for a nested one.
    kind: ContainerKind
    sandbox: str
    account: Account | None
    parent: "Launch | None" = None
    command: mesos.CommandInfo = field(default_factory=mesos.CommandInfo)  # As its owner wrote it.
    container: mesos.ContainerInfo | None = None
    resources: Resources  # With those of its tasks and nested containers.
    limits: Mapping[str, float] = field(default_factory=dict)  # Of cpus and mem; may be infinite.
    volumes: tuple[
        VolumeMount, ...
    ] = ()  # Persistent. Those with a relative target are linked already.
    terminal: bool = False  # Its standard streams are a terminal.
    job: mesos.JobInfo | None = None
    exec_streams: ExecStreams = ()  # Only of a `runrig exec`.

    program: str = ""
    arguments: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    setup: ProcessSetup = field(default_factory=ProcessSetup)  # For the forked child.
    networks: tuple[mesos.NetworkInfo, ...] = ()  # For its statuses, if it has its own addresses.
    network_namespace: str | None = None
    runc: RuncOptions | None = None  # None for a plain process, which needs no runc.
    writable_layer: str | None = None  # Where its changes to its image are kept.
    devices: tuple[DeviceRule, ...] = ()  # Allowed beside the usual ones, or else denied.
    pid: int | None = None  # Of its first process, once that has started.
    wait_status: int | None = None  # Known before `limitation` is asked, as is the next.
    largest_process_bytes: int | None = None  # The most memory that one of its processes had.
    peak_memory_bytes: int | None = None  # Known after `destroy`, under a memory cgroup.
    output: mesos.JobOutput | None = None  # Known after `destroy`, for a job's task.
    isolators_reached: int = 0  # For `Pipeline`: how many have begun to prepare it.

    @property
    def variables(self) -> tuple[mesos.Environment.Variable, ...]:
        """The environment variables that its owner gave."""
        return self.command.environment.variables if self.command.environment else ()

    @property
    def has_image(self) -> bool:
        return bool(self.runc and self.runc.layers)

    @property
    def inner_sandbox(self) -> str:
        """The path at which its processes see the sandbox."""
        return self.environment["MESOS_SANDBOX"] if self.has_image else self.sandbox

    @property
    def linux(self) -> mesos.LinuxInfo:
        return (self.container and self.container.linux_info) or _NO_LINUX_INFO

    @property
    def docker(self) -> mesos.ContainerInfo.DockerInfo | None:
        container = self.container
        return container.docker if container and container.type == "DOCKER" else None

    def require_runc(self) -> RuncOptions:
        """Have it run by runc."""
        self.runc = self.runc or RuncOptions()
        return self.runc


class LaunchError(Exception):
    """A container cannot be launched. The text is for the task's owner, and says what to change.

    A `machine_fault` might not happen on another agent, so the job queue tries the task there.
    """

    def __init__(
        self,
        message: str,
        reason: mesos.TaskStatusReason = "REASON_CONTAINER_LAUNCH_FAILED",
        *,
        machine_fault: bool = False,
        errno: int | None = None,
    ) -> None:
        super().__init__(message)
        self.reason: mesos.TaskStatusReason = reason
        self.machine_fault = machine_fault
        self.errno = errno  # Of the system call that failed, if one did.


def is_machine_fault(error: Exception) -> bool:
    """Return whether an error means that the machine has run out of something, or is failing."""
    return isinstance(error, OSError) and error.errno in _MACHINE_ERRORS


OnLimitation = Callable[[str, Limitation], None]  # Takes the container's id.


class Isolator:
    """An isolator that does nothing, to subclass.

    All methods but `usage` and `measure` run on the event loop.
    """

    failed_gpus: tuple[str, ...] = ()  # A phrase for each of the agent's GPUs that is unusable.
    taken_ports = Ranges(())  # Those that jobs could be given, and other programs use.
    on_condition: Callable[[], None] = staticmethod(lambda: None)  # Call it when those change.

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        """Called once, first. Take up these containers, and clear up after all others."""

    def prepare(self, launch: Launch) -> Waiting:
        """Set the container up. It may raise `LaunchError`, or be cancelled; `destroy` follows."""
        return None

    def update(self, launch: Launch) -> None:
        """Apply a change of the container's resources or limits."""

    def usage(self, launch: Launch) -> dict[str, Any]:
        """Return fields of `ResourceStatistics`. It runs in a thread, so can overlap `destroy`."""
        return {}

    def measure(self, launch: Launch) -> Measurement | None:
        """Return the container's CPU time and memory, if it counts them. It runs in a thread."""
        return None

    def measure_gpus(self, launch: Launch, since: float, now: float) -> GpuMeasurement | None:
        """Return what the container's GPUs have done between two monotonic times, if it has any."""
        return None

    def limitation(self, launch: Launch) -> Limitation | None:
        """Return the limit that the container exceeded, if any. Asked just before `destroy`."""
        return None

    def destroy(self, launch: Launch) -> Waiting:
        """Undo `prepare`, however far it came."""
        return None

    async def prune_images(self, excluded: Iterable[mesos.Image]) -> None:
        """Remove the images that no container uses."""

    async def close(self) -> None:
        """Stop, perhaps before `recover`. Containers that were not destroyed run on."""
