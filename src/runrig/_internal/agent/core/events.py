"""What the shell tells the core, besides the messages from the master. Events are plain data."""

from dataclasses import dataclass
from typing import Literal

from runrig._internal.agent.container_types import ExecStreams, Limitation, Measurement
from runrig._internal.agent.core.stored_state import ContainerRequest
from runrig._internal.net.link import messages
from runrig.wire import executor, mesos

# What the masters say: that one leads; that none does; or nothing, as none could be reached.
Leadership = Literal["led", "vacant", "unknown"]


@dataclass(frozen=True, slots=True)
class Tick:
    """Time has passed."""


@dataclass(frozen=True, slots=True)
class LinkOpened:
    """There is a new connection to the master, on which the agent is to register."""


@dataclass(frozen=True, slots=True)
class LinkClosed:
    """The connection to the master has ended."""


@dataclass(frozen=True, slots=True)
class ProcessStarted:
    """A container's program runs."""

    container_id: str
    pid: int | None  # A group has no process.
    networks: tuple[mesos.NetworkInfo, ...] = ()


@dataclass(frozen=True, slots=True)
class ProcessNotStarted:
    """A container has ended without having run its program."""

    container_id: str
    cause: str
    reason: mesos.TaskStatusReason = "REASON_CONTAINER_LAUNCH_FAILED"
    start_failure: int | None = None  # 127 for a missing program, 126 for one that cannot run.
    output: mesos.JobOutput | None = None
    machine_fault: bool = False  # As in `LaunchError`.
    errno: int | None = None  # Of the system call that failed, if one did.


@dataclass(frozen=True, slots=True)
class ProcessEnded:
    """A container's first process has ended, and so has all that it started.

    The wait status may be lost if the supervisor was killed.
    """

    container_id: str
    wait_status: int | None
    limitation: Limitation | None = None
    peak_memory: int | None = None  # In bytes.
    cpu_seconds: float | None = None
    # The rest is of a job's task.
    exited_at: float | None = None  # The Unix time at which its command ended, if that is known.
    is_done: bool = False  # It created the file $RUNRIG_DONE.
    killed_processes: int = 0  # Those that outlived the command for too long.
    output: mesos.JobOutput | None = None
    # What the supervisor had sent it by then, which the agent may have been unable to store.
    was_terminated: bool = False
    noticed_at: float | None = None  # The Unix time of the last notice.


@dataclass(frozen=True, slots=True)
class ProcessPaused:
    """A job's task was paused as the lease ran out. Each agent that finds it so is told again."""

    container_id: str
    since: float  # A Unix time.


@dataclass(frozen=True, slots=True)
class ConditionChanged:
    """What is wrong with the agent's machine has changed."""

    condition: messages.AgentCondition


@dataclass(frozen=True, slots=True)
class ContainersMeasured:
    """What running containers used, by id, at a time of the core's clock."""

    measurements: dict[str, Measurement]
    at: float


ProcessReport = ProcessStarted | ProcessNotStarted | ProcessEnded


@dataclass(frozen=True, slots=True)
class ContainersRecovered:
    """The first event: the latest report on each container that has not been forgotten."""

    reports: tuple[ProcessReport, ...] = ()
    starting: frozenset[str] = frozenset()  # Those whose first report is still to come.


@dataclass(frozen=True, slots=True)
class LimitExceeded:
    """A running container has exceeded a limit, so it is to be destroyed."""

    container_id: str
    limitation: Limitation


@dataclass(frozen=True, slots=True)
class ContainerRequested:
    """An operator asks for a container. Its parent runs, and no container of its id does."""

    container_id: str
    request: ContainerRequest


@dataclass(frozen=True, slots=True)
class ExecRequested:
    """A user asks to run a command inside a job's task, which runs and is the id's parent."""

    container_id: str
    arguments: tuple[str, ...]
    environment: dict[str, str]
    window: tuple[int, int] | None  # The rows and columns of its terminal, if it has one.
    streams: ExecStreams


@dataclass(frozen=True, slots=True)
class ContainerSignalled:
    """An operator sends a container a signal."""

    container_id: str
    number: int


@dataclass(frozen=True, slots=True)
class ContainerRemoved:
    """An operator removes the record of an ended container."""

    container_id: str


ContainerCall = ContainerRequested | ExecRequested | ContainerSignalled | ContainerRemoved


@dataclass(frozen=True, slots=True)
class ExecutorCalled:
    """A custom executor has made a call, which `Agent.admit` has let through."""

    container_id: str
    call: executor.Call


@dataclass(frozen=True, slots=True)
class ExecutorDisconnected:
    """A custom executor's stream has closed."""

    container_id: str


@dataclass(frozen=True, slots=True)
class EffectDone:
    """Answers an effect that has an `effect_id`, with the cause if it failed."""

    effect_id: int
    failure: str | None = None


@dataclass(frozen=True, slots=True)
class ProbeAnswered:
    """Answers `ProbeNetwork`. With neither a code nor a failure, it timed out."""

    effect_id: int
    code: int | None  # The HTTP status, or 0 for a TCP connection.
    failure: str | None = None


@dataclass(frozen=True, slots=True)
class MastersAnswered:
    """Answers `AskMasters`."""

    leadership: Leadership


@dataclass(frozen=True, slots=True)
class Stop:
    """End the tasks. An agent that stops for good gives up its id."""

    for_good: bool = False
    leave_checkpointed: bool = False
    reason: str = "The agent was stopped"


Event = (
    messages.ToAgent
    | Tick
    | LinkOpened
    | LinkClosed
    | ContainersRecovered
    | ProcessReport
    | ProcessPaused
    | ConditionChanged
    | ContainersMeasured
    | LimitExceeded
    | ContainerCall
    | ExecutorCalled
    | ExecutorDisconnected
    | EffectDone
    | ProbeAnswered
    | MastersAnswered
    | Stop
)
