"""A task's statuses, delivered in order and each until it is acknowledged."""

from collections.abc import Callable

from runrig.agent.core.timers import Timers
from runrig.link.messages import StatusUpdate
from runrig.wire import mesos
from runrig.wire.states import TERMINAL_TASK_STATES

FIRST_RETRY_SECONDS = 10.0
LONGEST_RETRY_SECONDS = 600.0
MAX_WAITING_UPDATES = 1000


class UpdateStream:
    __slots__ = ("_framework_id", "_retry_seconds", "_send", "_timers", "_waiting", "latest_state")

    def __init__(
        self, framework_id: str, timers: Timers, send: Callable[[StatusUpdate], None]
    ) -> None:
        self.latest_state: mesos.TaskState = "TASK_STAGING"
        self._framework_id = framework_id
        self._timers = timers
        self._send = send
        self._waiting: list[mesos.TaskStatus] = []
        self._retry_seconds = FIRST_RETRY_SECONDS

    @property
    def oldest(self) -> mesos.TaskStatus | None:
        return self._waiting[0] if self._waiting else None

    @property
    def full(self) -> bool:
        """Whether there is room only for a final status."""
        return len(self._waiting) >= MAX_WAITING_UPDATES

    @property
    def ended(self) -> bool:
        return self.latest_state in TERMINAL_TASK_STATES

    @property
    def complete(self) -> bool:
        return not self._waiting and self.ended

    def add(self, *statuses: mesos.TaskStatus) -> None:
        assert not self.ended
        was_idle = not self._waiting
        self._waiting += statuses
        self.latest_state = statuses[-1].state
        if was_idle or self.ended:
            self.repeat()

    def acknowledge(self, uuid: bytes) -> None:
        if not self._waiting or self._waiting[0].uuid != uuid:
            return
        del self._waiting[0]
        if self._waiting:
            self.repeat()
        else:
            self._timers.cancel(self._transmit)

    def repeat(self) -> None:
        """Send the oldest status now, and start the back-off afresh."""
        if self._waiting:
            self._retry_seconds = FIRST_RETRY_SECONDS
            self._transmit()

    def discard(self) -> None:
        self._waiting.clear()
        self._timers.cancel(self._transmit)

    def _transmit(self) -> None:
        self._send(StatusUpdate(self._framework_id, self._waiting[0], self.latest_state))
        self._timers.after(self._retry_seconds, self._transmit)
        self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)
