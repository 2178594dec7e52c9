"""What an agent and the master tell each other.

Delivery is in order, but whatever is under way when a connection ends is lost. `Register` repairs
that: it carries the agent's whole truth, and the master sends again what is still to be done.
Resources are in the refined format, with `allocation_info`.
"""

from __future__ import annotations

import msgspec

from runrig._internal.net.link.held_spans import HeldSpan
from runrig.wire import mesos
from runrig.wire.scheduler import TaskAmendment

VERSION = 1
# What every agent of this version can do, in Mesos's terms.
AGENT_CAPABILITIES: tuple[mesos.AgentCapabilityType, ...] = (
    "MULTI_ROLE",
    "HIERARCHICAL_ROLE",
    "RESERVATION_REFINEMENT",
    "RESIZE_VOLUME",
    "AGENT_OPERATION_FEEDBACK",
    "AGENT_DRAINING",
    "TASK_RESOURCE_LIMITS",
)


class _Message(msgspec.Struct, frozen=True, gc=False, omit_defaults=True, tag=True):
    """The base of all messages. Its tag on the wire is the class's name, unless it gives another.

    Agents and masters of earlier releases meet this one, so tags and field names keep their
    spelling.
    """


class TaskPriority(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """What preemption needs to know of a task, beyond its `Task` message."""

    framework_id: str
    task_id: str
    priority: int = 0
    gang_id: str | None = None
    by_operator: bool = False  # As `JobInfo.priority_by_operator`.


class MeasuredTask(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """What one task uses."""

    framework_id: str
    task_id: str
    use: mesos.TaskUse


class AgentCondition(_Message, frozen=True, tag="Condition"):
    """All that is now wrong with the agent's machine. The phrases are for people."""

    problem: str | None = None  # Why it takes no new task of a job.
    outage: str | None = None  # Why it takes no new task at all, such as a failed health check.
    failed_gpus: tuple[str, ...] = ()  # One for each. They are still in `Register.total`.
    taken_ports: tuple[tuple[int, int], ...] = ()  # Spans of those that other programs use.


class Register(_Message, frozen=True):
    """The agent's first message on a connection, with all its state.

    `info.id` is set if the agent has been given one.
    """

    info: mesos.AgentInfo
    ip: str
    total: tuple[mesos.Resource, ...]  # With dynamic reservations and volumes.
    frameworks: tuple[mesos.FrameworkInfo, ...] = ()
    executors: tuple[mesos.ExecutorInfo, ...] = ()  # Those that frameworks gave, still running.
    # Each task until its last update is acknowledged. `state` is the latest that the agent knows.
    tasks: tuple[mesos.Task, ...] = ()
    operations: tuple[mesos.Operation, ...] = ()  # Those whose outcome is not yet acknowledged.
    # Of the tasks that have a priority or a gang_id.
    task_priorities: tuple[TaskPriority, ...] = msgspec.field(name="standings", default=())
    runs_jobs: bool = False  # It knows `TaskInfo.job`, `LeaseRenewal` and the fields below.
    former_ids: tuple[str, ...] = ()  # Earlier agents of its work directory, whose output it has.
    is_copy: bool = False  # Its work directory began as a copy, so `former_ids` may be alive.
    condition: AgentCondition = AgentCondition()
    instance: str | None = None  # Tells its work directory from a copy, until its machine reboots.
    sent_at: float | None = None  # As in `Pong`.
    reported_use: tuple[MeasuredTask, ...] = ()  # A master has counted this much already.
    held_spans: tuple[HeldSpan, ...] = ()  # What was held that the statuses in `tasks` do not tell.


class StatusUpdate(_Message, frozen=True):
    """A task's oldest unacknowledged status, repeated until `Acknowledge`.

    It is also repeated as soon as the task ends, because `latest_state` frees the resources.
    """

    framework_id: str
    status: mesos.TaskStatus
    latest_state: mesos.TaskState


class TaskAmended(_Message, frozen=True):
    """Answers `Amend` with what is now in force, and on disk."""

    framework_id: str
    in_force: TaskAmendment


class UseReport(_Message, frozen=True):
    """What the running tasks use. It is sent at each `LeaseRenewal.use_interval`."""

    tasks: tuple[MeasuredTask, ...]


class OperationUpdate(_Message, frozen=True):
    """An operation's result, which is on disk.

    If it has a `status.uuid`, it is repeated until `AcknowledgeOperation`.
    """

    uuid: bytes
    status: mesos.OperationStatus


class ExecutorExited(_Message, frozen=True):
    """An executor that a framework named has ended. It follows the updates of its tasks."""

    framework_id: str
    executor_id: str
    wait_status: int | None = None


class FrameworkEnded(_Message, frozen=True):
    """Answers every `ShutdownFramework`, once no process is left. It frees the resources."""

    framework_id: str


class ExecutorMessage(_Message, frozen=True):
    """A message between a scheduler and its executor, in either direction."""

    framework_id: str
    executor_id: str
    data: bytes


class Pong(_Message, frozen=True):
    """The agent is alive. It answers `Ping`, or is sent unasked to have the lease renewed."""

    sent_at: float | None = None  # By the agent's own clock. It asks for `LeaseRenewal`.


class LeaseRenewal(_Message, frozen=True, tag="Heard"):
    """Answers a `Register` or `Pong` that has a `sent_at`, and renews the agent's lease.

    The master will not take the agent for unreachable until `lease_seconds` after `sent_at`.
    """

    sent_at: float
    lease_seconds: float
    masters: tuple[str, ...] = ()  # HOST:PORT of each master in the election, this one too.
    use_interval: float | None = None  # The seconds between one `UseReport` and the next.


class Unregister(_Message, frozen=True):
    """The agent is leaving for good, and will not use its id again."""


class Registered(_Message, frozen=True):
    """The master has admitted the agent, which now repeats every unacknowledged update."""

    agent_id: str
    master: mesos.MasterInfo
    silence_seconds: float  # After this long without a message, the agent dials again.


class RegistrationRefused(_Message, frozen=True, tag="Refused"):
    """The master cannot admit the agent now. It keeps its tasks and tries again."""

    reason: str


class Shutdown(_Message, frozen=True):
    """The agent is to end its tasks, give up its id and exit. Its volumes stay."""

    reason: str
    is_failure: bool = False  # It is to exit as one, so that systemd starts it again.


class Ping(_Message, frozen=True):
    """Asks the agent for a `Pong`."""


class LaunchTasks(_Message, frozen=True, tag="Launch"):
    """Run these validated tasks. A task's `executor`, if any, has its `framework_id`.

    The master counts an executor's resources from the launch that names it in `new_executors` until
    `ExecutorExited`. If a task needs an executor that is neither named there nor running, the two
    crossed, and the agent drops the task.
    """

    framework: mesos.FrameworkInfo
    tasks: tuple[mesos.TaskInfo, ...]
    new_executors: tuple[str, ...] = ()


class LaunchGroup(_Message, frozen=True):
    """Run tasks that start together. Each has this `executor`, and all have one `gang_id`."""

    framework: mesos.FrameworkInfo
    executor: mesos.ExecutorInfo
    tasks: tuple[mesos.TaskInfo, ...]
    is_new_executor: bool = False


class Kill(_Message, frozen=True):
    """Kill a task, under this policy or else its own."""

    framework_id: str
    task_id: str
    kill_policy: mesos.KillPolicy | None = None


class Amend(_Message, frozen=True):
    """Give a job's task a new time limit and priority. The queue repeats it until `TaskAmended`."""

    framework_id: str
    amendment: TaskAmendment


class Notice(_Message, frozen=True):
    """Send the task its `notice_signal`, if it has one. However often asked, only once.

    For a task of a job the notice stands for `seconds`, which a repeat can extend, and one that
    comes after it has lapsed is a new notice.
    """

    framework_id: str
    task_id: str
    seconds: float | None = None  # None is for good.
    is_drain: bool = False  # Otherwise it warns of preemption.


class Preempt(_Message, frozen=True):
    """Kill the task, and destroy its container if it outlasts its kill policy or `max_grace`.

    It ends as TASK_KILLED with REASON_CONTAINER_PREEMPTED and this message, unless it finishes.
    """

    framework_id: str
    task_id: str
    message: str
    max_grace: float


class IdleGpuNotice(_Message, frozen=True):
    """A `Notice` of `EndIdleTask`. Both go only to an agent that has sent a `UseReport`."""

    framework_id: str
    task_id: str
    seconds: float


class EndIdleTask(_Message, frozen=True):
    """Kill a task that has left its GPUs unused for too long, with the grace that `Preempt` has.

    It ends as TASK_FAILED with REASON_CONTAINER_LIMITATION, and a `limitation` of its GPUs.
    """

    framework_id: str
    task_id: str
    max_grace: float


class Acknowledge(_Message, frozen=True):
    """The framework has had a task's status, so the agent sends the next."""

    framework_id: str
    task_id: str
    uuid: bytes
    resume: bool = False  # The status said `paused`, and the task has not been replaced.


class ShutdownExecutor(_Message, frozen=True):
    """End an executor and its tasks."""

    framework_id: str
    executor_id: str


class ShutdownFramework(_Message, frozen=True):
    """End a framework's tasks and executors. None of its updates is needed any more."""

    framework_id: str


class UpdateFramework(_Message, frozen=True):
    """A framework has changed or subscribed again, so its unacknowledged updates are repeated."""

    framework: mesos.FrameworkInfo


class ApplyOperation(_Message, frozen=True):
    """Reserve, create, destroy or resize. The agent answers with `OperationUpdate`.

    It makes the operation durable before any later launch. The update has a `status.uuid` only if
    `operation.id` asks for feedback. Except for a resize, the master has already assumed success,
    so if it fails the agent registers again.
    """

    uuid: bytes
    operation: mesos.Offer.Operation
    framework_id: str | None = None  # None for an operator's.


class AcknowledgeOperation(_Message, frozen=True):
    """An operation's update has arrived, and need not be repeated."""

    uuid: bytes  # The operation's, not its status's.


class Drain(_Message, frozen=True):
    """Kill every task, with REASON_AGENT_DRAINING. Sent again after each `Registered`."""

    config: mesos.DrainConfig


class Reactivate(_Message, frozen=True):
    """End the drain. `Registered` ends it too."""


class OpenChannel(_Message, frozen=True):
    """Begin an HTTP connection to the agent, whose caller the master has authenticated."""

    number: int
    principal: str | None = None
    is_operator: bool = False


class ChannelData(_Message, frozen=True):
    """Bytes of a tunnelled connection, in either direction."""

    number: int
    data: bytes


class ChannelCredit(_Message, frozen=True):
    """The receiver has taken `size` bytes of a channel, so as many more may be sent."""

    number: int
    size: int


class CloseChannel(_Message, frozen=True):
    """End a tunnelled connection, from either side."""

    number: int


ChannelTraffic = ChannelData | ChannelCredit | CloseChannel
ToMaster = (
    Register
    | StatusUpdate
    | TaskAmended
    | OperationUpdate
    | ExecutorExited
    | FrameworkEnded
    | ExecutorMessage
    | Pong
    | AgentCondition
    | UseReport
    | Unregister
    | ChannelTraffic
)
ToAgent = (
    Registered
    | RegistrationRefused
    | Shutdown
    | Ping
    | LeaseRenewal
    | LaunchTasks
    | LaunchGroup
    | Kill
    | Amend
    | Notice
    | Preempt
    | IdleGpuNotice
    | EndIdleTask
    | Acknowledge
    | ShutdownExecutor
    | ShutdownFramework
    | UpdateFramework
    | ExecutorMessage
    | ApplyOperation
    | AcknowledgeOperation
    | Drain
    | Reactivate
    | OpenChannel
    | ChannelTraffic
)
