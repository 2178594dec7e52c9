"""The job queue's core in a simulated shell, joined to its master by the real `QueueSession`."""

import functools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, cast

from runrig._internal.auth.acls import QUEUE_PRINCIPAL
from runrig._internal.base.errors import ErrorCode
from runrig._internal.master.transports.queue_session import QueueSession
from runrig._internal.queue.core.job_queue import JobQueue
from runrig._internal.queue.core.model import messages
from runrig._internal.queue.core.model.history_rows import HistoryRow
from runrig._internal.queue.core.model.state import QueueBounds, QueueSettings
from runrig._internal.queue.history_store import HistoryStore
from runrig._internal.simulation.faults.checker import Violation
from runrig._internal.simulation.faults.clock import Incarnation, VirtualAlarm
from runrig._internal.simulation.faults.disk import DiskWriter, SimulatedDisk
from runrig._internal.simulation.faults.job_rules import QueueRules
from runrig._internal.simulation.faults.masters import SimulatedMaster
from runrig._internal.simulation.faults.network import Network
from runrig._internal.simulation.faults.oracle import Oracle

_SOCKET_SECONDS = 0.002


class QueueStorage(NamedTuple):
    """What outlives a queue."""

    disk: SimulatedDisk
    history: HistoryStore
    bounds: QueueBounds


class _Pipe:
    """One direction of the queue's socket. It keeps order, and loses only what a death does."""

    def __init__(self, reader: Incarnation) -> None:
        self._reader = reader
        self._in_transit: deque[Callable[[], None]] = deque()

    def send(self, arrive: Callable[[], None]) -> None:
        self._in_transit.append(arrive)
        self._reader.after(_SOCKET_SECONDS, lambda: self._in_transit.popleft()())


class QueueProcess:
    """One incarnation of the queue. Its questions to agents go unanswered, and so time out."""

    def __init__(
        self,
        network: Network,
        master: SimulatedMaster,
        storage: QueueStorage,
        writer: DiskWriter,
        oracle: Oracle,
    ) -> None:
        clock = network.clock
        self.incarnation = Incarnation(clock, master.incarnation.host)
        settings = QueueSettings(
            clock.random.getrandbits(32) | 1,
            principal=QUEUE_PRINCIPAL,
            bounds=storage.bounds,
            lease_seconds=master.cluster.settings.lease_seconds,
        )
        self.core = JobQueue(settings, storage.disk.records, clock.now, storage.history)
        self._network, self._master = network, master
        self._storage, self._writer = storage, writer
        self._rules = QueueRules(self.core.state, oracle)
        self._alarm = VirtualAlarm(self.incarnation, self._tick)
        self._to_queue, self._to_master = _Pipe(self.incarnation), _Pipe(master.incarnation)
        self._session_alarm = VirtualAlarm(master.incarnation, self._drive_session)
        self._session = QueueSession(master.enter(), self._wake_session)
        self._wake_session()
        self.enter()

    def enter(self) -> JobQueue:
        """Return the core, with its clock set. A tick will follow."""
        self.core.state_at(self.incarnation.clock.now)
        self._alarm.ring_by(self.incarnation.clock.now)
        return self.core

    def kill(self) -> None:
        """End it at once. The master sees the socket close after all that was sent."""
        self._network.terminate(self.incarnation)
        self._tell_master(self._session.close)

    # In the queue

    def _tick(self) -> None:
        if not self._master.incarnation.is_alive:
            self._network.terminate(self.incarnation)
            return
        effects = self.core.tick(self.incarnation.clock.now)
        if effects.subscribe:
            self._tell_master(functools.partial(self._session.subscribe, effects.subscribe))
        for call in effects.calls:
            self._rules.check_call(call)
        if effects.calls:
            self._tell_master(functools.partial(self._session.call, effects.calls))
        if effects.history_rows:
            write = functools.partial(self._write_history, effects.history_rows)
            self.incarnation.after(self.incarnation.clock.random.uniform(0, 0.5), write)
        self._alarm.ring_by(self.core.next_deadline())
        if effects.writes:  # Last, since a fault may kill the queue at this write.
            self._writer.submit(effects.writes, self._committed)

    def _committed(self, failure: str | None) -> None:
        self.incarnation.after(0, lambda: self._handle(messages.Committed(failure)))

    def _write_history(self, rows: list[HistoryRow]) -> None:
        is_full = self.incarnation.clock.now < self._storage.disk.full_until
        if not is_full:
            self._storage.history.write(rows)
        written = messages.HistoryWritten("the disk is full" if is_full else None)
        self.incarnation.after(0.02, lambda: self._handle(written))

    def _receive(self, message: messages.QueueEvent) -> None:
        if isinstance(message, messages.CallRefused) and message.code is ErrorCode.INVALID:
            raise Violation(f"the queue's {message.call.type} is refused: {message.cause}")
        if not isinstance(message, messages.SchedulerEvents):
            self._handle(message)
            return
        for event in message.events:
            if event.update:
                status = event.update.status
                detail = "paused" if status.paused else status.reason or ""
                self.incarnation.clock.log(
                    "queue", "hears", status.task_id.value, status.state, detail
                )
                self._rules.note_status(status)
            self._handle(messages.SchedulerEvents([event]))

    def _handle(self, event: messages.QueueEvent) -> None:
        self.enter().handle(event, self.incarnation.clock.now)

    # In the master

    def _tell_master(self, action: Callable[[], None]) -> None:
        def arrive() -> None:
            self._master.enter()
            action()

        self._to_master.send(arrive)

    def _wake_session(self) -> None:
        self._session_alarm.ring_by(self.incarnation.clock.now)

    def _drive_session(self) -> None:
        if self._session.has_calls_to_make:
            self._master.enter()
            self._session.make_calls()
        while message := self._session.poll(self.incarnation.clock.now):
            event = cast(messages.QueueEvent, message)  # Nothing else is posted here.
            self._to_queue.send(functools.partial(self._receive, event))
        self._session_alarm.ring_by(self._session.next_deadline())
