"""What the core has its shell do, besides sending a message to the master.

Effects are plain data. One that has an `effect_id` is answered by an event with the same id, which
is `EffectDone` unless it says otherwise.
"""

from dataclasses import dataclass
from typing import Literal

from runrig._internal.agent.container_types import ContainerKind, ExecStreams
from runrig._internal.net.link import messages
from runrig._internal.resources import ResourceKind, Resources
from runrig._internal.store.interface import Writes
from runrig.wire import executor, mesos


@dataclass(frozen=True, slots=True)
class HangUp:
    """Close the link after what was sent, and dial again."""


@dataclass(frozen=True, slots=True)
class Sandbox:
    """A container's directory, and the user who owns it."""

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
    exec_streams: ExecStreams = ()  # Of a `runrig exec`, whose `environment` adds to its task's.


@dataclass(frozen=True, slots=True)
class UpdateContainer:
    """Change a container's resources and limits."""

    container_id: str
    resources: Resources
    limits: dict[str, float]


@dataclass(frozen=True, slots=True)
class ForgetProcess:
    """Let the supervisor drop a container's end, which is now on record."""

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
    """Have the supervisor pause each `pausable` container at this time, unless another comes."""

    until: float  # By `time.monotonic`. The latest order stands, even if it is sooner.


@dataclass(frozen=True, slots=True)
class AskMasters:
    """Ask these masters, and those of `--master`, who leads. Answered by `MastersAnswered`."""

    masters: tuple[str, ...]
    timeout: float


@dataclass(frozen=True, slots=True)
class ResumeProcess:
    """Let a paused task run. If the lease has run out again, `ProcessPaused` answers."""

    container_id: str


@dataclass(frozen=True, slots=True)
class ProbeNetwork:
    """Make an HTTP or TCP check in a container's network. Answered by `ProbeAnswered`."""

    container_id: str
    url: str
    timeout: float
    effect_id: int


@dataclass(frozen=True, slots=True)
class SendToExecutor:
    """Send an event on a custom executor's stream."""

    container_id: str
    event: executor.Event


@dataclass(frozen=True, slots=True)
class CloseExecutorStream:
    """Close a custom executor's stream."""

    container_id: str


@dataclass(frozen=True, slots=True)
class LinkVolumes:
    """Link persistent volumes into the sandbox of a running container."""

    sandbox: Sandbox
    volumes: tuple[ResourceKind, ...]
    effect_id: int


@dataclass(frozen=True, slots=True)
class UnlinkVolumes:
    """Remove the links to a sandbox's persistent volumes, except those to `keep`."""

    sandbox: Sandbox
    keep: tuple[ResourceKind, ...]


@dataclass(frozen=True, slots=True)
class ChangeStorage:
    """Erase, then create, then resize volumes. These effects are carried out in order."""

    effect_id: int
    erase: tuple[ResourceKind, ...] = ()
    create: tuple[ResourceKind, ...] = ()
    resize: tuple[ResourceKind, int] | None = None  # To thousandths of a MB.
    ownership: mesos.VolumeOwnership | None = None  # Of what is created.
    by_framework: bool = False


@dataclass(frozen=True, slots=True)
class Commit:
    """Write to the store. Commits become durable in order."""

    writes: Writes
    effect_id: int


@dataclass(frozen=True, slots=True)
class Stopped:
    """Exit. No process is left, except those that were to outlive the agent."""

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
