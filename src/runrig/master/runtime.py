"""Runs the core on the event loop: gives it the time, and carries out its effects."""

import asyncio
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from runrig.errors import Refusal
from runrig.link.connection import LinkToAgent
from runrig.master.config import MasterConfig
from runrig.master.core import agents, turns
from runrig.master.core.cluster import Cluster
from runrig.master.core.frameworks import HEARTBEAT_SECONDS
from runrig.master.core.outbox import Batch, Commit, Outbox
from runrig.master.core.records import Answer
from runrig.server.calls import event_chunk
from runrig.server.streams import Stream
from runrig.store import Committer, StoreError
from runrig.wire import master, mesos, scheduler
from runrig.wire.codec import MediaType

_TIMER_GRID_SECONDS = 0.01  # Deadlines this close together share a wake-up.
_EVENTS_PER_SLICE = 200
_TYPICAL_EVENT_BYTES = 400


@dataclass(eq=False)
class Subscriber:
    stream: Stream
    media_type: MediaType
    _heartbeat: asyncio.TimerHandle | None = None

    def send(self, events: list[scheduler.Event | Batch]) -> None:
        chunks: list[bytes] = []
        for event in events:
            if not isinstance(event, Batch):
                chunks.append(event_chunk(event, self.media_type))
            elif len(event.items) <= _EVENTS_PER_SLICE:
                chunks += self._slices(event)
            else:
                self.stream.send(b"".join(chunks))
                chunks.clear()
                self.stream.send_lazily(
                    self._slices(event), len(event.items) * _TYPICAL_EVENT_BYTES
                )
        self.stream.send(b"".join(chunks))

    def beat(self, heartbeat: bytes) -> None:
        def again() -> None:
            self.stream.send(heartbeat)
            self.beat(heartbeat)

        self._heartbeat = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, again)

    def stop_beating(self) -> None:
        if self._heartbeat:
            self._heartbeat.cancel()

    def _slices(self, batch: Batch) -> Iterator[bytes]:
        for start in range(0, len(batch.items), _EVENTS_PER_SLICE):
            events = map(batch.render, batch.items[start : start + _EVENTS_PER_SLICE])
            yield b"".join([event_chunk(event, self.media_type) for event in events])


class Runtime:
    """Effects are carried out once for each turn of the loop, so that messages travel together."""

    def __init__(
        self,
        config: MasterConfig,
        info: mesos.MasterInfo,
        committer: Committer,
        records: Mapping[str, bytes],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._epoch = time.time() - time.monotonic()  # Setting the clock must move no deadline.
        self._committer = committer
        self._turn: asyncio.Handle | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._link_numbers = itertools.count()
        self._links: dict[int, LinkToAgent] = {}
        self._closed = False
        self._cluster = Cluster(config, info, self._epoch + time.monotonic())
        self.frameworks: dict[str, Subscriber] = {}  # By stream id.
        self.watchers: dict[Subscriber, None] = {}
        turns.recover(self.enter(), records)

    def enter(self) -> Cluster:
        """The core, ready for an event or a read."""
        self._cluster.now = self._epoch + time.monotonic()
        if self._turn is None and not self._closed:
            self._turn = self._loop.call_soon(self._take_turn)
        return self._cluster

    async def outcome(self, start: Callable[[Cluster, Answer], None]) -> None:
        """Start a change that is answered later, and raise its `Refusal` if it has one."""
        future: asyncio.Future[Refusal | None] = self._loop.create_future()
        start(self.enter(), lambda refusal: None if future.done() else future.set_result(refusal))
        if refusal := await future:
            raise refusal

    def new_link(self) -> LinkToAgent:
        number = next(self._link_numbers)

        def closed(_: str) -> None:
            del self._links[number]
            if not self._closed:
                agents.link_closed(self.enter(), number)

        link = LinkToAgent(lambda batch: agents.receive(self.enter(), number, batch), closed)
        self._links[number] = link
        return link

    def close(self) -> None:
        """Nothing more is decided, so nobody is removed for the master's own leaving."""
        self._closed = True
        for handle in (self._turn, self._alarm):
            if handle:
                handle.cancel()
        for link in list(self._links.values()):
            link.close()

    def flush(self) -> None:
        outbox, self._cluster.outbox = self._cluster.outbox, Outbox()
        for commit in outbox.commits:
            self._committer.submit(commit.writes, functools.partial(self._committed, commit))
        for number, orders in outbox.orders.items():
            if link := self._links.get(number):
                link.send(orders)
        for stream, events in outbox.events.items():
            if subscriber := self.frameworks.get(stream):
                subscriber.send(events)
        if outbox.operator_events:
            self._tell_watchers(outbox.operator_events)
        for number in outbox.closed_links:
            if link := self._links.get(number):
                link.close()
        for stream in outbox.closed_streams:
            if subscriber := self.frameworks.get(stream):
                subscriber.stream.end()

    def _tell_watchers(self, events: list[master.Event]) -> None:
        encoded: dict[MediaType, bytes] = {}
        for watcher in list(self.watchers):
            if (media_type := watcher.media_type) not in encoded:
                encoded[media_type] = b"".join([event_chunk(event, media_type) for event in events])
            watcher.stream.send(encoded[media_type])

    def _committed(self, commit: Commit, failure: StoreError | None) -> None:
        if not self._closed:
            self.enter()
            commit.done(str(failure) if failure else None)

    def _take_turn(self) -> None:
        cluster = self.enter()
        self._turn = None
        try:
            turns.take_turn(cluster)
        finally:
            self.flush()
        due = turns.next_deadline(cluster)
        if due <= cluster.now:
            self.enter()
        elif due < self._alarm_at:
            if self._alarm:
                self._alarm.cancel()
            self._alarm_at = due
            self._alarm = self._loop.call_later(
                min(due - cluster.now, 3600) + _TIMER_GRID_SECONDS, self._ring
            )

    def _ring(self) -> None:
        self._alarm_at = math.inf
        self.enter()
