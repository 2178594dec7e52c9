"""What an agent does, besides sending a message to the master."""

from dataclasses import dataclass

from runrig.agent.core.events import Then
from runrig.link import messages
from runrig.resources import Kind
from runrig.store import Writes
from runrig.wire import executor


@dataclass(frozen=True, slots=True)
class HangUp:
    """Close the link after what was sent, and dial again."""


@dataclass(frozen=True, slots=True)
class Sandbox:
    directory: str
    user: str


@dataclass(frozen=True, slots=True)
class StartProcess:
    """Make the sandbox, link the volumes into it, and run the program there."""

    container_id: str
    sandbox: Sandbox
    volumes: tuple[Kind, ...]
    program: str
    arguments: tuple[str, ...]
    environment: dict[str, str]


@dataclass(frozen=True, slots=True)
class SignalProcess:
    """Send SIGTERM, or with `force` SIGKILL, to the process and all that it started."""

    container_id: str
    force: bool


@dataclass(frozen=True, slots=True)
class SignalGroup:
    """Send a signal to the process group of the container's first process."""

    container_id: str
    number: int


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
    volumes: tuple[Kind, ...]
    then: Then


@dataclass(frozen=True, slots=True)
class UnlinkVolumes:
    sandbox: Sandbox
    keep: tuple[Kind, ...]


@dataclass(frozen=True, slots=True)
class ChangeStorage:
    """Erase, then create, then resize. These effects are carried out one at a time, in order."""

    then: Then
    erase: tuple[Kind, ...] = ()
    create: tuple[Kind, ...] = ()
    resize: tuple[Kind, int] | None = None  # To thousandths of a MB.


@dataclass(frozen=True, slots=True)
class Commit:
    """Commits become durable in order."""

    writes: Writes
    then: Then


@dataclass(frozen=True, slots=True)
class Stopped:
    """No process is left."""

    reason: str


Effect = (
    messages.ToMaster
    | HangUp
    | StartProcess
    | SignalProcess
    | SignalGroup
    | SendToExecutor
    | CloseExecutorStream
    | LinkVolumes
    | UnlinkVolumes
    | ChangeStorage
    | Commit
    | Stopped
)
