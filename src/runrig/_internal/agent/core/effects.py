"""What an agent does, besides sending a message to the master."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from runrig._internal.agent.container_types import ContainerKind
from runrig._internal.agent.core.events import Leadership, Then
from runrig._internal.net.link import messages
from runrig._internal.resources import ResourceKind, Resources
from runrig._internal.store.interface import Writes
from runrig.wire import executor, mesos


@dataclass(frozen=True, slots=True)
class HangUp:
    """Close the link after what was sent, and dial again."""


@dataclass(frozen=True, slots=True)
class Sandbox:
    directory: str
    user: str


@dataclass(frozen=True, slots=True)
class StartProcess:
    """Make the sandbox, prepare the container once its parent has started, and run the command.

    A group runs nothing, and lasts until it is signalled.
    """

    container_id: str
    kind: ContainerKind
    sandbox: Sandbox
    command: mesos.CommandInfo
    container: mesos.ContainerInfo | None
    environment: dict[str, str]
    resources: Resources
    limits: dict[str, float]
    volumes: tuple[ResourceKind, ...] = ()
    task_id: str | None = None  # Of a group's member.
    executor: tuple[str, str] | None = None  # The ids that a custom executor subscribes with.
    streams: Literal["files", "session", "none"] = "files"  # A session has an input too.
    durable: bool = False  # It is to outlive the agent.
    job: mesos.JobInfo | None = None


@dataclass(frozen=True, slots=True)
class UpdateContainer:
    container_id: str
    resources: Resources
    limits: dict[str, float]


@dataclass(frozen=True, slots=True)
class ForgetProcess:
    """Its end is on record, so no `Surveyed` need tell of it."""

    container_id: str


@dataclass(frozen=True, slots=True)
class SignalProcess:
    """Send SIGTERM (only once), or with `force` SIGKILL, to the process and all that it started."""

    container_id: str
    force: bool


@dataclass(frozen=True, slots=True)
class SignalGroup:
    """Send a signal to the process group of the container's first process."""

    container_id: str
    number: int


@dataclass(frozen=True, slots=True)
class NotifyProcesses:
    """Send a job's notice to each process that catches it, but to no shell that it would kill."""

    container_id: str
    number: int
    seconds: float | None = None  # How long it stands, for those that come to catch it.


@dataclass(frozen=True, slots=True)
class RenewLease:
    """Unless another comes by then, the supervisor pauses each container that is `pausable`."""

    until: float  # By `time.monotonic`. The latest order stands, even if it is sooner.


@dataclass(frozen=True, slots=True)
class AskMasters:
    """Ask these masters, and those of `--master`, who leads. Answered by `MastersAnswered`."""

    masters: tuple[str, ...]
    timeout: float
    then: Callable[[Leadership], None]


@dataclass(frozen=True, slots=True)
class ResumeProcess:
    """Answered by `ProcessPaused` if the lease has run out again, so that it stays paused."""

    container_id: str


@dataclass(frozen=True, slots=True)
class ProbeNetwork:
    """`then` takes the HTTP status (0 for TCP) or the cause of a failure; neither, if late."""

    container_id: str
    url: str
    timeout: float
    then: Callable[[int | None, str | None], None]


@dataclass(frozen=True, slots=True)
class SendToExecutor:
    container_id: str
    event: executor.Event


@dataclass(frozen=True, slots=True)
class CloseExecutorStream:
    container_id: str


@dataclass(frozen=True, slots=True)
class LinkVolumes:
    sandbox: Sandbox
    volumes: tuple[ResourceKind, ...]
    then: Then


@dataclass(frozen=True, slots=True)
class UnlinkVolumes:
    sandbox: Sandbox
    keep: tuple[ResourceKind, ...]


@dataclass(frozen=True, slots=True)
class ChangeStorage:
    """Erase, then create, then resize. These effects are carried out one at a time, in order."""

    then: Then
    erase: tuple[ResourceKind, ...] = ()
    create: tuple[ResourceKind, ...] = ()
    resize: tuple[ResourceKind, int] | None = None  # To thousandths of a MB.
    ownership: mesos.VolumeOwnership | None = None  # Of what is created.
    by_framework: bool = False


@dataclass(frozen=True, slots=True)
class Commit:
    """Commits become durable in order."""

    writes: Writes
    then: Then


@dataclass(frozen=True, slots=True)
class Stopped:
    """No process is left, but those that were to be."""

    reason: str


Effect = (
    messages.ToMaster
    | HangUp
    | StartProcess
    | UpdateContainer
    | ForgetProcess
    | SignalProcess
    | SignalGroup
    | NotifyProcesses
    | RenewLease
    | AskMasters
    | ResumeProcess
    | ProbeNetwork
    | SendToExecutor
    | CloseExecutorStream
    | LinkVolumes
    | UnlinkVolumes
    | ChangeStorage
    | Commit
    | Stopped
)
