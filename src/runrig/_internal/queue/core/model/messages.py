"""What enters and leaves the queue's core: the events that it handles, and its effects.

The events that come from the master cross the queue's channel just as they are here.
"""

from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from runrig._internal.base.errors import ErrorCode
from runrig._internal.jobs import agent_api
from runrig._internal.queue.core.model.history_rows import HistoryRow
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.journal import Writes
from runrig._internal.queue.core.model.outbox import Delivery
from runrig._internal.resources import Quantities
from runrig._internal.scheduling.holdings import Holder
from runrig._internal.scheduling.roles import Quota
from runrig._internal.scheduling.usage.budgets import SpentBudget
from runrig.wire import mesos
from runrig.wire.scheduler import Call, Event


class Message(Struct, frozen=True, tag=True, array_like=True):
    """The base of all that crosses the channel. Both ends are always of the same release."""


# The cluster


class AgentAllocation(Struct, frozen=True, array_like=True):
    """What the tasks and executors on one agent hold."""

    agent_id: str
    allocated: tuple[mesos.Resource, ...]
    foreign: Quantities  # The scalars among those that other frameworks hold.
    foreign_parts: tuple[tuple[str, Quantities], ...]  # Each one's user, and what it holds.


class AgentStatus(Struct, frozen=True, array_like=True):
    """An agent that the master has admitted, or awaits after its own restart."""

    id: str
    info: mesos.AgentInfo
    total: tuple[mesos.Resource, ...]
    is_connected: bool = False
    is_cordoned: bool = False  # An operator has deactivated it, or drains it.
    problem: str | None = None  # Why it takes no job.
    former_ids: tuple[str, ...] = ()  # Under which its machine was known before.
    allocation: AgentAllocation | None = None  # None while it is awaited.
    taken_ports: tuple[tuple[int, int], ...] = ()  # As in `AgentCondition`.


class AgentsChanged(Message, frozen=True):
    """The present state of some agents. It precedes any message that depends on that state."""

    present: list[AgentStatus]
    unreachable: dict[str, str]  # Host names, by agent id.
    removed: list[str]  # Agent ids.


class AllocationsChanged(Message, frozen=True):
    """What is held on some agents. It lags, since the master limits how often it is sent."""

    agents: list[AgentAllocation]


class QuotasChanged(Message, frozen=True):
    """The settings of all roles that have any, and the budgets that are spent."""

    quotas: dict[str, Quota]
    excluded_from_shares: frozenset[str]  # --fair_sharing_excluded_resource_names
    spent: list[SpentBudget]
    other_roles: frozenset[str] = frozenset()  # Those that have a weight, or are in --roles.
    weights: dict[str, float] = {}
    lends: bool = False  # Whether the master lends idle guarantees, and preempts for them.
    usage_half_life: float = 0.0


class GroupsFound(Message, frozen=True):
    """Which of the Unix groups that are members of roles some users are in. The shell sends it."""

    by_user: dict[str, frozenset[str]]


class HoldingsChanged(Message, frozen=True):
    """All that other frameworks hold under user limits and model limits."""

    held: list[tuple[Holder, Quantities]]


class UseChanged(Message, frozen=True):
    """What some of the queue's tasks really use, by id, each with its flag if it has one."""

    tasks: dict[str, tuple[mesos.TaskUse, mesos.IdleGpus | None]]


class UserUsage(Struct, frozen=True, array_like=True):
    """What one user's jobs and frameworks hold in a role and its sub-roles, and have held."""

    user: str
    held: Quantities
    past: dict[str, float]  # From `fair_share.past_as_held`.


class UsageChanged(Message, frozen=True):
    """The usage of the users who have jobs waiting, in each role that has several such."""

    by_role: dict[str, list[UserUsage]]


# The subscription


class SchedulerEvents(Message, frozen=True):
    """Events of the scheduler API, in order."""

    events: list[Event]


class SubscriptionEnded(Message, frozen=True):
    """The master has refused or ended the subscription."""

    refusal: str | None = None
    is_framework_removed: bool = False  # Then its id can never be used again.


class CallRefused(Message, frozen=True):
    """The master has refused a scheduler call."""

    call: Call
    code: ErrorCode
    cause: str


# Questions to agents


class AgentQuestion(Message, frozen=True):
    """A question that the master is to put to an agent. One of the last four fields is set."""

    number: int
    agent_id: str
    timeout: float  # After so many seconds nobody waits for the answer.
    start_check: agent_api.StartCheck | None = None
    resolve_image: agent_api.ResolveImage | None = None
    remove_output: agent_api.RemoveOutput | None = None
    volume: agent_api.VolumeQuery | None = None


class AgentAnswer(Message, frozen=True):
    """The answer, in the field that has its question's name, or else a `failure`."""

    number: int
    start_check: bool | None = None
    resolve_image: agent_api.ImageResolution | None = None
    remove_output: agent_api.OutputRemoval | None = None
    volume: agent_api.VolumeAccess | None = None
    failure: Literal["disconnected", "forbidden", "failed"] | None = None
    cause: str = ""  # Of the failure, for people to read.


# Notifications


class Delivered(Message, frozen=True):
    """The outcome of one of `QueueEffects.deliveries`. The shell sends it."""

    delivery: Delivery
    failure: str | None


# Storage


class Committed(Message, frozen=True):
    """The outcome of `QueueEffects.writes`."""

    failure: str | None


class HistoryWritten(Message, frozen=True):
    """The outcome of `QueueEffects.history_rows`."""

    failure: str | None


class HistoryMerged(Message, frozen=True):
    """The history has gained rows from another master's copy."""


QueueEvent = (
    AgentsChanged
    | AllocationsChanged
    | QuotasChanged
    | GroupsFound
    | UsageChanged
    | HoldingsChanged
    | UseChanged
    | SchedulerEvents
    | SubscriptionEnded
    | CallRefused
    | AgentAnswer
    | Delivered
    | Committed
    | HistoryWritten
    | HistoryMerged
)


@dataclass
class QueueEffects:
    """What the core has decided since the last tick, for its shell to carry out."""

    writes: Writes | None = None  # Commit them, and report `Committed`.
    history_rows: list[HistoryRow] | None = None  # Write them, and report `HistoryWritten`.
    subscribe: mesos.FrameworkInfo | None = None
    calls: list[Call] = field(default_factory=list)  # In order. They have no framework id.
    questions: list[AgentQuestion] = field(default_factory=list)
    deliveries: list[Delivery] = field(default_factory=list)  # Report `Delivered` for each.
    changed: set[Job] = field(default_factory=set)  # Jobs whose changes are now stored.
