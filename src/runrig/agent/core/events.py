"""What can happen to an agent, besides a message from the master."""

from collections.abc import Callable
from dataclasses import dataclass

from runrig.link import messages
from runrig.wire import executor

Then = Callable[[str | None], None]  # Takes the cause of a failure.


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
    pid: int


@dataclass(frozen=True, slots=True)
class ProcessNotStarted:
    container_id: str
    cause: str


@dataclass(frozen=True, slots=True)
class ProcessEnded:
    """So has all that it started. The status is lost if the supervisor was killed."""

    container_id: str
    wait_status: int | None


@dataclass(frozen=True, slots=True)
class ExecutorCalled:
    """A call that `Agent.admit` has let through."""

    container_id: str
    call: executor.Call


@dataclass(frozen=True, slots=True)
class ExecutorDisconnected:
    container_id: str


@dataclass(frozen=True, slots=True)
class Done:
    """Answers an effect that has a `then`."""

    then: Then
    failure: str | None = None


@dataclass(frozen=True, slots=True)
class Stop:
    """End every task. An agent that stops for good gives up its id."""

    for_good: bool = False


Event = (
    messages.ToAgent
    | Tick
    | LinkOpened
    | LinkClosed
    | ProcessStarted
    | ProcessNotStarted
    | ProcessEnded
    | ExecutorCalled
    | ExecutorDisconnected
    | Done
    | Stop
)
