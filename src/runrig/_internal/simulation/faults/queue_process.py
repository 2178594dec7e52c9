"""The job queue's core in a simulated shell. It watches what the core does with what it hears."""

import functools
from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from runrig._internal.auth.acls import ANYONE, QUEUE_PRINCIPAL
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.master.authorized_view import AuthorizedCluster
from runrig._internal.master.core.views import AgentView
from runrig._internal.queue.core import recovery, ticks
from runrig._internal.queue.core.model.history_rows import HistoryRow
from runrig._internal.queue.core.model.state import QueueBounds, QueueSettings, QueueState
from runrig._internal.queue.history_store import HistoryStore
from runrig._internal.simulation.faults.checker import require
from runrig._internal.simulation.faults.clock import Alarm, Life
from runrig._internal.simulation.faults.disk import Disk, Writer
from runrig._internal.simulation.faults.job_rules import QueueRules
from runrig._internal.simulation.faults.masters import Master, SimulatedSession
from runrig._internal.simulation.faults.network import End, Network
from runrig._internal.simulation.faults.promises import Promises
from runrig.wire import mesos
from runrig.wire.master import Response
from runrig.wire.scheduler import Call, Event

_LOOPBACK_SECONDS = 0.002


class Storage(NamedTuple):
    """What outlives a queue."""

    disk: Disk
    history: HistoryStore
    bounds: QueueBounds


_CALLER = ANYONE.acls.caller(QUEUE_PRINCIPAL)


class QueueProcess:
    """It speaks only to its own master, over loopback, one call after another."""

    def __init__(
        self, network: Network, master: Master, storage: Storage, writer: Writer, promises: Promises
    ) -> None:
        clock = network.clock
        self.life = Life(clock, master.life.host)
        settings = QueueSettings(
            clock.random.getrandbits(32) | 1,
            principal=QUEUE_PRINCIPAL,
            bounds=storage.bounds,
            lease_seconds=master.cluster.config.lease_seconds,
        )
        self.core = recovery.recover(settings, storage.disk.records, clock.now, storage.history)
        self._network, self._master = network, master
        self._storage, self._writer = storage, writer
        self._rules = QueueRules(self.core, promises)
        self._alarm = Alarm(self.life, self._tick)
        self._info: mesos.FrameworkInfo | None = None
        self._end: End | None = None
        self._stream: SimulatedSession | None = None  # From SUBSCRIBED on.
        self._calls: deque[Call] = deque()  # The first is under way.
        self.enter()

    def enter(self) -> QueueState:
        self.core.now = self.life.clock.now
        self._alarm.ring_by(self.core.now)
        return self.core

    def take_inventory(self) -> None:
        cluster = self._master.cluster
        agents = map(AgentView.message, AuthorizedCluster(cluster, ANYONE).agents())
        answer = Response.GetAgents(tuple(agents), tuple(cluster.expected_agents.values()))
        ticks.inventory_taken(self.enter(), answer, ())

    def _tick(self) -> None:
        if not self._master.life.is_alive:
            self._network.end_life(self.life)
            return
        self.core.now = self.life.clock.now
        effects = ticks.tick(self.core)
        if effects.writes:
            self._writer.submit(effects.writes, self._stored)
        if effects.history_rows:
            write = functools.partial(self._write_history, effects.history_rows)
            self.life.after(self.life.clock.random.uniform(0, 0.5), write)
        if effects.subscribe:
            self._info = effects.subscribe
            self._subscribe()
        if effects.take_inventory:
            self.take_inventory()
        for call in effects.calls:
            self._rules.check_call(call)
            self._calls.append(call)
            if len(self._calls) == 1:
                self.life.after(0, self._send)
        self._alarm.ring_by(ticks.next_deadline(self.core))

    def _stored(self, failure: str | None) -> None:
        self.life.after(0, lambda: ticks.stored(self.enter(), failure))

    def _write_history(self, rows: list[HistoryRow]) -> None:
        is_full = self.life.clock.now < self._storage.disk.full_until
        if not is_full:
            self._storage.history.write(rows)
        failure = "the disk is full" if is_full else None
        self.life.after(0.02, lambda: ticks.history_written(self.enter(), failure))

    def _subscribe(self) -> None:
        if self._info and self._end is None and self._master.life.is_alive:
            self._end, theirs = self._network.connect(self.life, self._master.life)
            stream = self._master.accept_framework(theirs, _CALLER)
            self._end.on_message = functools.partial(self._receive, stream)
            self._end.on_close = self._closed
            self._end.send(Call.Subscribe(self._info))

    def _closed(self) -> None:
        if self._stream:
            ticks.disconnected(self.enter())
        self._end = self._stream = None
        self.life.after(0.1, self._subscribe)

    def _receive(self, stream: SimulatedSession, event: Event) -> None:
        if event.subscribed:
            self._stream = stream
        elif event.update:
            status = event.update.status
            detail = "paused" if status.paused else status.reason or ""
            self.life.clock.tell("queue", "hears", status.task_id.value, status.state, detail)
            self._rules.note_status(status)
        if event.error:
            self._info = None
            ticks.subscription_refused(self.enter(), event.error.message)
        else:
            ticks.on_event(self.enter(), event)

    def _send(self) -> None:
        if not (self._stream and self._info):
            self._answered(None)
            return
        call = replace(self._calls[0], framework_id=self._info.id)

        def answer(refusal: Refusal | None) -> None:
            self.life.after(_LOOPBACK_SECONDS, lambda: self._answered(refusal))

        session = self._stream

        def arrive() -> None:
            self._master.enter().scheduler_call(session, _CALLER, call, answer)

        self._master.life.after(_LOOPBACK_SECONDS, arrive)

    def _answered(self, refusal: Refusal | None) -> None:
        """As in the client, a call that may not have been made ends the subscription."""
        call = self._calls.popleft()
        if refusal and self._end:
            require(
                refusal.code is not ErrorCode.INVALID,
                f"the queue's {call.type} is refused: {refusal}",
            )
            self._end.close()
        if self._calls:
            self.life.after(0, self._send)
