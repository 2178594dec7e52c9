"""What can happen to an agent, besides a message from the master."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from runrig._internal.agent.container_types import Limitation
from runrig._internal.agent.core.stored_state import ContainerRequest
from runrig._internal.net.link import messages
from runrig.wire import executor, mesos

Then = Callable[[str | None], None]  # Takes the cause of a failure.
# What the masters say: that one leads; that none does; or nothing, as none could be reached.
Leadership = Literal["led", "vacant", "unknown"]


@dataclass(frozen=True, slots=True)
class Tick:
    """Time has passed."""


@dataclass(frozen=True, slots=True)
class LinkOpened:
    pass


@dataclass(frozen=True, slots=True)
class LinkClosed:
    pass


@dataclass(frozen=True, slots=True)
class ProcessStarted:
    container_id: str
    pid: int | None  # A group has no process.
    networks: tuple[mesos.NetworkInfo, ...] = ()


@dataclass(frozen=True, slots=True)
class ProcessNotStarted:
    container_id: str
    cause: str
    reason: mesos.TaskStatusReason = "REASON_CONTAINER_LAUNCH_FAILED"
    start_failure: int | None = None  # 127 for a missing program, 126 for one that cannot run.
    output: mesos.JobOutput | None = None
    machine_fault: bool = False  # As in `LaunchError`.
    errno: int | None = None  # Of the system call that failed, if one did.


@dataclass(frozen=True, slots=True)
class ProcessEnded:
    """So has all that it started. The status may be lost if the supervisor was killed."""

    container_id: str
    wait_status: int | None
    limitation: Limitation | None = None
    peak_memory: int | None = None  # In bytes.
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
    """The lease ran out. It is repeated, after recovery, to each agent that finds it so."""

    container_id: str
    since: float  # A Unix time.


@dataclass(frozen=True, slots=True)
class ConditionChanged:
    condition: messages.Condition


ProcessReport = ProcessStarted | ProcessNotStarted | ProcessEnded


@dataclass(frozen=True, slots=True)
class ContainersRecovered:
    """The first event: the latest report on each container that has not been forgotten."""

    reports: tuple[ProcessReport, ...] = ()
    starting: frozenset[str] = frozenset()  # Those whose first report is still to come.


@dataclass(frozen=True, slots=True)
class LimitExceeded:
    container_id: str
    limitation: Limitation


@dataclass(frozen=True, slots=True)
class ContainerRequested:
    """Its parent runs, and no container of its id does."""

    container_id: str
    request: ContainerRequest


@dataclass(frozen=True, slots=True)
class ContainerSignalled:
    container_id: str
    number: int


@dataclass(frozen=True, slots=True)
class ContainerRemoved:
    container_id: str


ContainerCall = ContainerRequested | ContainerSignalled | ContainerRemoved


@dataclass(frozen=True, slots=True)
class ExecutorCalled:
    """A call that `Agent.admit` has let through."""

    container_id: str
    call: executor.Call


@dataclass(frozen=True, slots=True)
class ExecutorDisconnected:
    container_id: str


@dataclass(frozen=True, slots=True)
class EffectDone:
    """Answers an effect that has a `then`."""

    then: Then
    failure: str | None = None


@dataclass(frozen=True, slots=True)
class MastersAnswered:
    then: Callable[[Leadership], None]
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
    | LimitExceeded
    | ContainerCall
    | ExecutorCalled
    | ExecutorDisconnected
    | EffectDone
    | MastersAnswered
    | Stop
)
