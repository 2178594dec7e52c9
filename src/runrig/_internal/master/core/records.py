"""What the master knows of each framework, agent, task, executor and operation."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from runrig._internal.auth.acls import QUEUE_PRINCIPAL
from runrig._internal.base.errors import Refusal
from runrig._internal.master.core.effects import SchedulerSession
from runrig._internal.master.core.tallies import FrameworkTally
from runrig._internal.net.link import messages
from runrig._internal.resources import NOTHING, Resources
from runrig._internal.resources.conversions import Conversion
from runrig._internal.scheduling.model import AgentLedger
from runrig._internal.scheduling.preemption.workload import WorkPart
from runrig.wire import mesos, scheduler

# Tells a caller who has been kept waiting how its call ended.
Answer = Callable[[Refusal | None], None]
# No two live agents have the same, so a new agent in an old one's place is its successor.
Place = mesos.URL | str


def capabilities_of(info: mesos.FrameworkInfo) -> frozenset[str]:
    return frozenset(capability.type for capability in info.capabilities if capability.type)


def roles_of(info: mesos.FrameworkInfo) -> tuple[str, ...]:
    if "MULTI_ROLE" in capabilities_of(info):
        return info.roles
    return ("*" if info.role is None else info.role,)


def is_queue(info: mesos.FrameworkInfo) -> bool:
    """Whether it is the job queue, for whose tasks the rules of jobs hold."""
    return info.principal == QUEUE_PRINCIPAL


def place_of(agent_id: str, url: mesos.URL, instance: str | None) -> Place:
    """Every machine has the loopback addresses, so there only the work directory tells."""
    return (instance or agent_id) if (url.address.ip or "").startswith("127.") else url


def time_info(seconds: float) -> mesos.TimeInfo:
    return mesos.TimeInfo(int(seconds * 1e9))


@dataclass(eq=False, slots=True)
class Framework:
    id: str
    info: mesos.FrameworkInfo
    registered_at: float
    completed_tasks: deque[mesos.Task]
    capabilities: frozenset[str] = frozenset()
    constraints: scheduler.OfferConstraints | None = None
    stream: SchedulerSession | None = None  # While it is connected.
    recovered: bool = True  # It has not subscribed to this master yet.
    has_requested: bool = False
    # The ordinary user who subscribed it without credentials, and to whom it is confined.
    # Empty if anyone else did, and None if that is not on record.
    local_user: str | None = None
    subscribing: int = 0  # How many of its subscriptions are on their way to the disk.
    reregistered_at: float | None = None
    removed_at: float | None = None
    updates_sent: int = 0
    acknowledged_up_to: int = 0  # The place among those of the latest that it acknowledged.
    acknowledged_at: float = 0.0
    tasks: dict[str, Task] = field(default_factory=dict)
    unreachable_tasks: OrderedDict[str, mesos.Task] = field(default_factory=OrderedDict)
    executors: dict[Executor, None] = field(default_factory=dict)
    operations: dict[str, Operation] = field(default_factory=dict)  # Those that have an id.
    inverse_offers: dict[str, mesos.InverseOffer] = field(default_factory=dict)
    tally: FrameworkTally = field(default_factory=FrameworkTally)


@dataclass(eq=False, slots=True)
class Agent:
    id: str
    info: mesos.AgentInfo
    url: mesos.URL
    ledger: AgentLedger
    registered_at: float
    reregistered_at: float | None = None
    link: int | None = None  # While it is connected.
    missed_pings: int = 0  # Those sent since its last message.
    has_lease: bool = False  # It has been sent `Heard`, and may run jobs unheard for a while.
    removals_under_way: int = 0  # On their way to the disk.
    condition: messages.Condition = field(default_factory=messages.Condition)
    failed_gpus_held: Resources = NOTHING  # Taken out of its total, in place of the failed GPUs.
    instance: str | None = None  # As in `Register`.
    is_copy: bool = False  # Likewise.
    heard_at: float = 0.0
    rivals: dict[str, float] = field(default_factory=dict)  # When each instance claimed its id.
    former_ids: tuple[str, ...] = ()
    is_backed_up: bool = False  # Much that was sent on its link has not left yet.
    unavailability: mesos.Unavailability | None = None
    # These two are keyed by the framework's id and their own.
    tasks: dict[tuple[str, str], Task] = field(default_factory=dict)
    executors: dict[tuple[str, str], Executor] = field(default_factory=dict)
    operations: dict[bytes, Operation] = field(default_factory=dict)
    # What removed frameworks still hold there, until their processes are gone.
    leaving: dict[str, Resources] = field(default_factory=dict)

    @property
    def pid(self) -> str:
        return f"slave(1)@{self.url.address.ip}:{self.info.port}"

    @property
    def place(self) -> Place:
        return place_of(self.id, self.url, self.instance)

    @property
    def problem(self) -> str | None:
        """Why it takes no new task of a job."""
        return self.condition.outage or self.condition.problem

    @property
    def is_empty(self) -> bool:
        return not (self.tasks or self.executors or self.operations or self.leaving)


@dataclass(eq=False, slots=True)
class Arrival:
    """An agent that waits to be admitted, and what it has sent since."""

    link: int
    register: messages.Register
    backlog: list[messages.ToMaster] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Task:
    """It lasts until its last status is acknowledged. `resources` are freed as soon as it ends."""

    message: mesos.Task  # Replaced and never changed, so that a snapshot can keep it.
    framework: Framework
    agent: Agent
    role: str
    resources: Resources
    started_at: float
    priority: int = 0
    gang_id: str | None = None
    update_number: int = 0  # The place of its pending update among those sent to its framework.
    part: WorkPart | None = None  # Its place in preemption's index.
    kill: messages.Kill | messages.Preempt | None = None  # Sent again if the agent reconnects.
    # For a task of the queue: its agent's last status, whole, once the master has seen it.
    final_status: mesos.TaskStatus | None = None

    @property
    def is_disowned(self) -> bool:
        """It came back with its agent after its id had been given to another task."""
        return self.framework.tasks.get(self.message.task_id.value) is not self


@dataclass(eq=False, slots=True)
class Executor:
    info: mesos.ExecutorInfo
    framework: Framework
    agent: Agent
    role: str
    resources: Resources
    part: WorkPart | None = None


@dataclass(eq=False, slots=True)
class Operation:
    message: mesos.Operation
    framework: Framework | None
    agent: Agent
    withheld: Conversion | None = None  # A resize, which counts only once the agent confirms it.
    answer: Answer | None = None


class Hold(msgspec.Struct, frozen=True, omit_defaults=True):
    """An operator has deactivated the agent, and perhaps begun to drain it."""

    drain: mesos.DrainConfig | None = None
    since: float | None = None
    deadline: float | None = None  # Until then its tasks run on.
    reason: str | None = None
