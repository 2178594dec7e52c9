"""The statuses of tasks, and their reliable delivery. Emulated agents use this too."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from runrig._internal.agent.core.timers import Timers
from runrig._internal.base.backoff import backoff_delay
from runrig._internal.net.link.messages import StatusUpdate, TaskPriority
from runrig.wire import mesos
from runrig.wire.states import TERMINAL_TASK_STATES

FIRST_RETRY_SECONDS = 10.0
LONGEST_RETRY_SECONDS = 600.0
MAX_WAITING_UPDATES = 1000


class KillCause(NamedTuple):
    """Why a task is being killed: what to report in place of a plain TASK_KILLED."""

    state: mesos.TaskState = "TASK_KILLED"
    reason: mesos.TaskStatusReason | None = None
    message: str | None = None


KILLED = KillCause()
DRAINED = KillCause("TASK_KILLED", "REASON_AGENT_DRAINING")
PREEMPTED = KillCause(
    "TASK_KILLED", "REASON_CONTAINER_PREEMPTED", "Preempted to make room for other work"
)
IDLE_GPUS = KillCause(
    "TASK_FAILED",
    "REASON_CONTAINER_LIMITATION",
    "Its GPUs were idle: it left them unused for longer than its role's --idle-gpu-limit",
)
NO_SANDBOX = mesos.JobOutput(has_sandbox=False)


def is_capable(framework: mesos.FrameworkInfo, capability: str) -> bool:
    return any(entry.type == capability for entry in framework.capabilities)


def lost_or(framework: mesos.FrameworkInfo, state: mesos.TaskState) -> mesos.TaskState:
    """Return `state`, or TASK_LOST for an older framework that knows only that."""
    return state if is_capable(framework, "PARTITION_AWARE") else "TASK_LOST"


def preempted(message: str) -> KillCause:
    return PREEMPTED._replace(message=message)


def task_priorities(tasks: Iterable[tuple[str, mesos.TaskInfo]]) -> tuple[TaskPriority, ...]:
    """Return what `Register` says of these tasks, each of which comes with its framework's id."""
    return tuple(
        TaskPriority(
            framework_id,
            info.task_id.value,
            info.priority or 0,
            info.gang_id,
            bool(info.job and info.job.priority_by_operator),
        )
        for framework_id, info in tasks
        if info.priority or info.gang_id
    )


def drained(framework: mesos.FrameworkInfo, config: mesos.DrainConfig) -> KillCause:
    """Return the cause of a kill by a drain."""
    gone = config.mark_gone and is_capable(framework, "PARTITION_AWARE")
    return KillCause("TASK_GONE_BY_OPERATOR" if gone else "TASK_KILLED", "REASON_AGENT_DRAINING")


class UpdateStream:
    """A task's statuses, delivered in order, and each repeated until it is acknowledged."""

    __slots__ = ("_framework_id", "_send", "_sends", "_timers", "latest_state", "waiting")

    def __init__(
        self, framework_id: str, timers: Timers, send: Callable[[StatusUpdate], None]
    ) -> None:
        self.latest_state: mesos.TaskState = "TASK_STAGING"
        self._framework_id = framework_id
        self._timers = timers
        self._send = send
        self.waiting: list[mesos.TaskStatus] = []
        self._sends = 0  # Of the oldest status, since the back-off began.

    @property
    def oldest(self) -> mesos.TaskStatus | None:
        return self.waiting[0] if self.waiting else None

    @property
    def full(self) -> bool:
        """Whether there is room only for a final status."""
        return len(self.waiting) >= MAX_WAITING_UPDATES

    @property
    def ended(self) -> bool:
        return self.latest_state in TERMINAL_TASK_STATES

    @property
    def complete(self) -> bool:
        """Whether the task has ended, and every status is acknowledged."""
        return not self.waiting and self.ended

    def restore(self, waiting: list[mesos.TaskStatus], latest_state: mesos.TaskState) -> None:
        self.waiting, self.latest_state = waiting, latest_state

    def add(self, *statuses: mesos.TaskStatus) -> None:
        """Queue statuses. A terminal one repeats the oldest, so the master hears of the end."""
        assert not self.ended
        was_idle = not self.waiting
        self.waiting += statuses
        self.latest_state = statuses[-1].state
        if was_idle or self.ended:
            self.repeat()

    def is_oldest(self, uuid: bytes) -> bool:
        return bool(self.waiting) and self.waiting[0].uuid == uuid

    def acknowledge(self, uuid: bytes) -> None:
        if not self.is_oldest(uuid):
            return
        del self.waiting[0]
        if self.waiting:
            self.repeat()
        else:
            self._timers.cancel(self._transmit)

    def repeat(self) -> None:
        """Send the oldest status now, and start the back-off afresh."""
        if self.waiting:
            self._sends = 0
            self._transmit()

    def discard(self) -> None:
        self.waiting.clear()
        self._timers.cancel(self._transmit)

    def _transmit(self) -> None:
        self._send(StatusUpdate(self._framework_id, self.waiting[0], self.latest_state))
        self._sends += 1
        delay = backoff_delay(self._sends, FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
        self._timers.after(delay, self._transmit)
