"""What leaves the core: the interfaces of its peers, and the effects that its shell carries out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from runrig._internal.base.errors import Refusal
from runrig._internal.net.link import messages
from runrig._internal.store.interface import Writes
from runrig.wire import master, mesos, scheduler

HEARTBEAT_SECONDS = 15.0  # SUBSCRIBED promises it, and each transport keeps the promise.

# The operator's calls that an agent carries out. They are answered when it has, not on a commit.
AGENT_OPERATIONS = frozenset(
    {
        "RESERVE_RESOURCES",
        "UNRESERVE_RESOURCES",
        "CREATE_VOLUMES",
        "DESTROY_VOLUMES",
        "GROW_VOLUME",
        "SHRINK_VOLUME",
    }
)

# Tells a caller how its call ended: with None if it succeeded. It is called once.
Answer = Callable[[Refusal | None], None]


class FrameworkRemoved(Refusal):
    """The refusal of a subscription under an id that can never be used again."""


class WrongSession(Refusal):
    """The refusal of a call that is not of the framework's latest subscription."""


@dataclass(slots=True)
class Batch:
    """Many UPDATE events, each made by `render(item)` only when the reader is ready for it."""

    items: Sequence[Any]
    render: Callable[[Any], scheduler.Event]


def flatten(events: Iterable[scheduler.Event | Batch]) -> Iterator[scheduler.Event]:
    """Yield the events one by one, rendering each batch on the way."""
    for event in events:
        if isinstance(event, Batch):
            yield from map(event.render, event.items)
        else:
            yield event


class SchedulerSession(Protocol):
    """One subscription of a scheduler, over any transport. The core knows it by its identity.

    Its methods are called only by `Outbox.deliver`, so they may call back into the `Master`. They
    may be called after the peer has gone, and must then do nothing.
    """

    def send(self, events: Sequence[scheduler.Event | Batch], /) -> None:
        """Pass events to the scheduler, in order."""

    def close(self, refusal: Refusal | None, /) -> None:
        """End the subscription, once what was sent has left.

        `refusal` is the cause of the ERROR event that was sent last, if there was one.
        """


class OperatorSession(Protocol):
    """One subscription to the operator events. It is used as a `SchedulerSession` is."""

    def send(self, events: Sequence[master.Event], /) -> None:
        """Pass events on. Sessions of one principal get the same object, to encode it once."""

    def close(self, refusal: Refusal | None, /) -> None:
        """End the subscription, once what was sent has left."""


@dataclass(slots=True)
class Commit:
    """Writes to the registry, which the shell makes durable and reports to `Master.commit_done`.

    Commits must end in the order in which they were made.
    """

    writes: Writes
    done: Callable[[str | None], None]


@dataclass(slots=True)
class ClusterChanges:
    """What may have changed, for a peer that mirrors the cluster, as the job queue does."""

    # By id: the agent's state, info, total resources, problem or cordon.
    agents: dict[str, None] = field(default_factory=dict)
    allocations: dict[str, None] = field(default_factory=dict)  # By id: what is held on the agent.
    quotas: bool = False
    # By id: what one of the job queue's tasks uses, with its flag.
    use: dict[str, tuple[mesos.TaskUse, mesos.IdleGpus | None]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.agents or self.allocations or self.use or self.quotas)


@dataclass(slots=True)
class Outbox:
    """The effects of some events. A link or a session is closed after its messages are sent."""

    commits: list[Commit] = field(default_factory=list)

    # For agents, by the number of their link.
    orders: defaultdict[int, list[messages.ToAgent]] = field(
        default_factory=lambda: defaultdict(list)
    )
    channel_traffic: list[tuple[int, messages.ChannelTraffic]] = field(default_factory=list)
    closed_links: list[int] = field(default_factory=list)

    # For sessions.
    events: defaultdict[SchedulerSession, list[scheduler.Event | Batch]] = field(
        default_factory=lambda: defaultdict(list)
    )
    operator_events: list[tuple[OperatorSession, list[master.Event]]] = field(default_factory=list)
    closed_sessions: list[tuple[SchedulerSession | OperatorSession, Refusal | None]] = field(
        default_factory=list
    )

    changes: ClusterChanges = field(default_factory=ClusterChanges)
    change_listeners: Sequence[Callable[[ClusterChanges], None]] = field(default=(), compare=False)

    fatal: str | None = None  # Why the master must exit.

    def deliver(self) -> None:
        """Carry out the effects that are for listeners and sessions."""
        if self.changes:
            for listener in tuple(self.change_listeners):
                listener(self.changes)
        for session, events in self.events.items():
            session.send(events)
        for watcher, operator_events in self.operator_events:
            watcher.send(operator_events)
        for closed, refusal in self.closed_sessions:
            closed.close(refusal)
