"""What the master knows of each framework, agent, task, executor and operation."""

from __future__ import annotations

import enum
from collections import OrderedDict, deque
from dataclasses import dataclass, field

import msgspec

from runrig._internal.auth.acls import QUEUE_PRINCIPAL
from runrig._internal.master.core.effects import Answer, SchedulerSession
from runrig._internal.master.core.state.stats import FrameworkStats
from runrig._internal.net.link import messages
from runrig._internal.resources import NOTHING, Resources
from runrig._internal.resources.conversions import Conversion
from runrig._internal.scheduling.model import AgentLedger
from runrig._internal.scheduling.preemption.workload import WorkPart
from runrig.wire import mesos, scheduler

# No two live agents have the same, so a new agent at an old one's location is its successor.
AgentLocation = mesos.URL | str


def capabilities_of(info: mesos.FrameworkInfo) -> frozenset[str]:
    """Return the names of the capabilities that a framework declares."""
    return frozenset(capability.type for capability in info.capabilities if capability.type)


def roles_of(info: mesos.FrameworkInfo) -> tuple[str, ...]:
    """Return a framework's roles, from whichever field its capabilities call for."""
    if "MULTI_ROLE" in capabilities_of(info):
        return info.roles
    return ("*" if info.role is None else info.role,)


def is_queue(info: mesos.FrameworkInfo) -> bool:
    """Return whether the framework is the job queue, for whose tasks the rules of jobs hold."""
    return info.principal == QUEUE_PRINCIPAL


def owner_of(info: mesos.FrameworkInfo, local_user: str | None) -> str:
    """Return the user whose work a framework's is, or "" for the job queue.

    A local user comes first, since the principal that one names is not authenticated.
    """
    return "" if is_queue(info) else local_user or info.principal or info.user or "root"


def location_of(agent_id: str, url: mesos.URL, instance: str | None) -> AgentLocation:
    """Return where an agent runs: its URL, or on a loopback address its work directory.

    Every machine has the loopback addresses, so there the URL tells nothing.
    """
    return (instance or agent_id) if (url.address.ip or "").startswith("127.") else url


def time_info(seconds: float) -> mesos.TimeInfo:
    """Return a time since the epoch as the wire has it."""
    return mesos.TimeInfo(int(seconds * 1e9))


class FrameworkState(enum.Enum):
    """Where a framework is in its life. `framework_registry` has the moves."""

    RECOVERED = enum.auto()  # It is on record, but has not subscribed to this master.
    CONNECTED = enum.auto()
    DISCONNECTED = enum.auto()  # It has its `failover_timeout` to subscribe again.
    REMOVED = enum.auto()


@dataclass(eq=False, slots=True)
class Framework:
    """A framework, with its tasks, executors and operations."""

    id: str
    info: mesos.FrameworkInfo
    registered_at: float
    completed_tasks: deque[mesos.Task]
    capabilities: frozenset[str] = frozenset()
    constraints: scheduler.OfferConstraints | None = None
    has_requested: bool = False  # It has sent a REQUEST, to this master or an earlier one.
    # The ordinary user who subscribed it without credentials, and to whom it is confined.
    # Empty if anyone else did, and None if that is not on record.
    local_user: str | None = None
    # The user whose limits and budgets bind it, for as long as it lasts. The job queue has none.
    owner: str = ""
    by_operator: bool = False  # An operator last subscribed it. True for the job queue.

    # Only `FrameworkRegistry` changes these four.
    state: FrameworkState = FrameworkState.RECOVERED
    session: SchedulerSession | None = None  # While it is CONNECTED.
    reregistered_at: float | None = None  # When it last subscribed to this master.
    removed_at: float | None = None

    pending_subscriptions: int = 0  # Those on their way to the disk.
    # Status updates are numbered, to tell a framework that is behind from one that missed one.
    updates_sent: int = 0
    acknowledged_up_to: int = 0
    acknowledged_at: float = 0.0
    tasks: dict[str, Task] = field(default_factory=dict)
    unreachable_tasks: OrderedDict[str, mesos.Task] = field(default_factory=OrderedDict)
    executors: dict[Executor, None] = field(default_factory=dict)
    operations: dict[str, Operation] = field(default_factory=dict)  # Those that have an id.
    inverse_offers: dict[str, mesos.InverseOffer] = field(default_factory=dict)
    stats: FrameworkStats = field(default_factory=FrameworkStats)

    def split_priority(self, priority: int, by_operator: bool | None) -> tuple[int, int]:
        """Return a priority that it gives as two: across the role, and among the user's own work.

        Only the job queue is believed when it says whether an operator gave one.
        """
        is_across_role = self.by_operator if self.owner else by_operator
        return (priority, 0) if is_across_role else (0, priority)


@dataclass(eq=False, slots=True)
class Agent:
    """A registered agent, with all that is on it.

    It exists only while the agent is CONNECTED or DISCONNECTED. The state is in its `AgentRecord`,
    which also lasts through the other states.
    """

    id: str
    info: mesos.AgentInfo
    url: mesos.URL
    ledger: AgentLedger
    registered_at: float
    reregistered_at: float | None = None
    instance: str | None = None  # As in `messages.Register`.
    is_copy: bool = False  # Likewise.
    former_ids: tuple[str, ...] = ()  # Likewise.
    # When each other instance first tried to register under this one's id.
    duplicates: dict[str, float] = field(default_factory=dict)

    link: int | None = None  # While it is CONNECTED. Only `AgentRegistry` changes it.
    is_backed_up: bool = False  # Much that was sent on its link has not left yet.
    heard_at: float = 0.0
    missed_pings: int = 0  # Those sent since its last message.
    has_lease: bool = False  # It has had a `LeaseRenewal`, and may run jobs unheard for a while.
    pending_removals: int = 0  # Those on their way to the disk.

    condition: messages.AgentCondition = field(default_factory=messages.AgentCondition)
    failed_gpus_held: Resources = NOTHING  # Taken out of its total, in place of the failed GPUs.
    unavailability: mesos.Unavailability | None = None  # Its machine's maintenance window.

    # These two are keyed by the framework's id and their own.
    tasks: dict[tuple[str, str], Task] = field(default_factory=dict)
    executors: dict[tuple[str, str], Executor] = field(default_factory=dict)
    operations: dict[bytes, Operation] = field(default_factory=dict)
    # By id: what each removed framework still holds there, until its processes are gone.
    terminating: dict[str, Resources] = field(default_factory=dict)

    @property
    def pid(self) -> str:
        """Its address as libprocess would write it."""
        return f"slave(1)@{self.url.address.ip}:{self.info.port}"

    @property
    def location(self) -> AgentLocation:
        return location_of(self.id, self.url, self.instance)

    @property
    def problem(self) -> str | None:
        """Why it takes no new task of a job."""
        return self.condition.outage or self.condition.problem

    @property
    def is_empty(self) -> bool:
        return not (self.tasks or self.executors or self.operations or self.terminating)


@dataclass(eq=False, slots=True)
class Task:
    """A task, until its last status is acknowledged. `resources` are freed as soon as it ends."""

    message: mesos.Task  # Replaced and never changed, so that a snapshot can keep it.
    framework: Framework
    agent: Agent
    role: str
    resources: Resources
    started_at: float
    priority: int = 0
    gang_id: str | None = None
    priority_by_operator: bool = False  # What the queue has said of a job's task.
    has_displaced: bool = False  # It started in room from which it displaced its user's own work.
    update_number: int = 0  # The place of its pending update among those sent to its framework.
    part: WorkPart | None = None  # Its entry in preemption's index.
    kill: messages.Kill | messages.Preempt | None = None  # Sent again if the agent reconnects.
    # For a task of the queue: its agent's last status, whole, once the master has seen it.
    final_status: mesos.TaskStatus | None = None
    counted_use: dict[str, float] | None = None  # The totals of its use that the meter has had.

    @property
    def owner(self) -> str:
        """The user whose work it is. A job's task always runs as the job's owner."""
        return self.framework.owner or self.message.user or ""

    @property
    def is_superseded(self) -> bool:
        """Whether it came back with its agent after its id had been given to another task."""
        return self.framework.tasks.get(self.message.task_id.value) is not self


@dataclass(eq=False, slots=True)
class Executor:
    """An executor that a framework defined. `resources` are its own, without its tasks'."""

    info: mesos.ExecutorInfo
    framework: Framework
    agent: Agent
    role: str
    resources: Resources
    part: WorkPart | None = None  # Its entry in preemption's index.


@dataclass(eq=False, slots=True)
class Operation:
    """A change to an agent's reservations or volumes, until its outcome is acknowledged."""

    message: mesos.Operation
    framework: Framework | None  # None if it is an operator's, or its framework was removed.
    agent: Agent
    withheld: Conversion | None = None  # A resize, which counts only once the agent confirms it.
    answer: Answer | None = None  # For an operator who waits.


class Cordon(msgspec.Struct, frozen=True, omit_defaults=True):
    """An operator's deactivation of an agent, with the drain if one was ordered. It is stored."""

    drain: mesos.DrainConfig | None = None
    since: float | None = None
    deadline: float | None = None  # Until then its tasks run on.
    reason: str | None = None
