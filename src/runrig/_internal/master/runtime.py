"""Runs the core on the event loop: gives it the time, and carries out its effects."""

import asyncio
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from runrig._internal.auth.acls.callers import ANYONE, NOBODY, Caller
from runrig._internal.base.alarm import Alarm
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.histogram import Histogram
from runrig._internal.master import whitelist
from runrig._internal.master.authorized_view import AuthorizedCluster
from runrig._internal.master.config import MasterConfig
from runrig._internal.master.core import agent_removal, agents, former_ids, ticks
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.frameworks import HEARTBEAT_SECONDS
from runrig._internal.master.core.outbox import Batch, Commit, Outbox
from runrig._internal.master.core.records import Answer
from runrig._internal.net.link import messages
from runrig._internal.net.link.channels import MAX_CHANNELS, Channels
from runrig._internal.net.link.connection import LinkToAgent
from runrig._internal.net.link.pacing import Pacer
from runrig._internal.server.calls import event_chunk
from runrig._internal.server.streams import Stream
from runrig._internal.store.interface import StoreError
from runrig._internal.store.namespace import Namespace
from runrig.wire import master, mesos, scheduler
from runrig.wire.codec import MediaType

_TIMER_GRID_SECONDS = 0.01  # Deadlines this close together share a wake-up.
_EVENTS_PER_SLICE = 200
_TYPICAL_EVENT_BYTES = 400


@dataclass(eq=False)
class Subscriber:
    stream: Stream
    media_type: MediaType
    caller: Caller = NOBODY  # Of one who follows the operator events.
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
        registry: Namespace,
        records: Mapping[str, bytes],
        still_leads: Callable[[], bool] = lambda: True,
    ) -> None:
        self._still_leads = still_leads
        self._awaited: set[asyncio.Future[Refusal | None]] = set()
        self._loop = asyncio.get_running_loop()
        self._epoch = time.time() - time.monotonic()  # Setting the clock must move no deadline.
        self._registry = registry
        self._turn: asyncio.Handle | None = None
        self._turn_wanted_at = 0.0
        self.offer_latency = Histogram()  # From an event until the offers it led to were sent.
        self._alarm = Alarm(self.enter, slack=_TIMER_GRID_SECONDS)
        self._pacer = Pacer()
        self._link_numbers = itertools.count()
        self._links: dict[int, LinkToAgent] = {}
        self._channel_numbers = itertools.count()
        self._channels: dict[int, Channels] = {}  # By link, once it has had one.
        self._closed = False
        self._cluster = Cluster(config, info, self._epoch + time.monotonic())
        self.frameworks: dict[str, Subscriber] = {}  # By stream id.
        self.watchers: dict[Subscriber, None] = {}
        self.fatal: asyncio.Future[str] = self._loop.create_future()  # Why the master must exit.
        ticks.recover(self.enter(), records)
        self._whitelist_watch = None
        if config.whitelist and config.whitelist.name != "*":  # Mesos's old way to say "none".
            self._whitelist_watch = whitelist.watch(
                config.whitelist, lambda hostnames: self.enter().set_whitelist(hostnames)
            )

    def enter(self) -> Cluster:
        """The core, ready for an event or a read."""
        self._cluster.now = self._epoch + time.monotonic()
        if self._turn is None and not self._closed:
            self._turn = self._loop.call_soon(self._tick)
            self._turn_wanted_at = self._cluster.now
        return self._cluster

    def load(self) -> int:
        """How many agents, frameworks and tasks the core holds."""
        frameworks = self._cluster.frameworks.values()
        return len(self._cluster.agents) + sum(1 + len(each.tasks) for each in frameworks)

    async def outcome(self, start: Callable[[Cluster, Answer], None]) -> None:
        """Start a change that is answered later, and raise its `Refusal` if it has one."""
        future: asyncio.Future[Refusal | None] = self._loop.create_future()
        start(self.enter(), lambda refusal: None if future.done() else future.set_result(refusal))
        self._awaited.add(future)
        future.add_done_callback(self._awaited.discard)
        if refusal := await future:
            raise refusal

    def set_masters(self, masters: tuple[str, ...]) -> None:
        """Name each master in the election, as HOST:PORT. Agents learn them with their leases."""
        self._cluster.masters = masters

    def new_link(self, caller: Caller = ANYONE) -> LinkToAgent:
        number = next(self._link_numbers)
        self._cluster.link_callers[number] = caller

        def closed(_: str) -> None:
            del self._links[number], self._cluster.link_callers[number]
            if channels := self._channels.pop(number, None):
                channels.lose_all()
            if not self._closed:
                agents.link_closed(self.enter(), number)

        link = self._links[number] = LinkToAgent(
            lambda batch: agents.receive(self.enter(), number, batch),
            closed,
            self._pacer,
            lambda is_backed_up: agents.set_backed_up(self.enter(), number, is_backed_up),
        )
        return link

    def open_channel(self, agent_id: str, caller: Caller, protocol: asyncio.Protocol) -> None:
        """Connect `protocol` to the agent's HTTP server."""
        if (agent := former_ids.agent_for(self._cluster, agent_id)) is None:
            if agent_removal.is_known(self._cluster, agent_id):
                info = self._cluster.last_info(agent_id)
                name = f"on {info.hostname}" if info else agent_id
                raise Refusal(f"The agent {name} cannot be reached", ErrorCode.UNAVAILABLE)
            raise Refusal(f"No agent has the id {agent_id[:300]!r}", ErrorCode.NOT_FOUND)
        if agent.link is None or (link := self._links.get(agent.link)) is None:
            raise Refusal(
                f"The agent on {agent.info.hostname} is disconnected", ErrorCode.UNAVAILABLE
            )
        channels = self._channels.setdefault(agent.link, Channels(lambda one: link.send([one])))
        if len(channels.open) >= MAX_CHANNELS:
            raise Refusal(
                f"The agent already serves {MAX_CHANNELS} callers through the master",
                ErrorCode.TOO_MANY,
            )
        if not caller.is_operator and channels.has_its_share(caller.principal):
            raise Refusal(
                "You have too many requests open to this agent; close some", ErrorCode.TOO_MANY
            )
        number = next(self._channel_numbers)
        link.send([messages.OpenChannel(number, caller.principal, caller.is_operator)])
        channels.attach(number, protocol, caller.principal)

    def close(self) -> None:
        """Nothing more is decided, so nobody is removed for the master's own leaving."""
        self._closed = True
        for handle in (self._turn, self._alarm, self._whitelist_watch):
            if handle:
                handle.cancel()
        for link in list(self._links.values()):
            link.close()
        for future in self._awaited:
            future.cancel()

    def flush(self) -> None:
        if not self._still_leads():  # As after a long pause. Nothing that it decided may leave.
            self.close()
            return
        outbox, self._cluster.outbox = self._cluster.outbox, Outbox()
        for commit in outbox.commits:
            self._registry.submit(commit.writes, functools.partial(self._committed, commit))
        for number, orders in outbox.orders.items():
            if link := self._links.get(number):
                link.send(orders)
        for number, traffic in outbox.channel_traffic:
            if channels := self._channels.get(number):
                channels.receive(traffic)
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
        if outbox.fatal and not self.fatal.done():
            self.fatal.set_result(outbox.fatal)

    def _tell_watchers(self, events: list[master.Event]) -> None:
        encoded: dict[tuple[MediaType, str | None], bytes] = {}
        for watcher in list(self.watchers):
            if (key := (watcher.media_type, watcher.caller.principal)) not in encoded:
                shown = AuthorizedCluster(self._cluster, watcher.caller).events(events)
                encoded[key] = b"".join([event_chunk(e, watcher.media_type) for e in shown])
            watcher.stream.send(encoded[key])

    def _committed(self, commit: Commit, failure: StoreError | None) -> None:
        if not self._closed and self._still_leads():  # Otherwise a failed write may have been made.
            self.enter()
            commit.done(str(failure) if failure else None)

    def _tick(self) -> None:
        cluster = self.enter()
        self._turn = None
        offers_before, wanted_at = cluster.tallies.offers_sent, self._turn_wanted_at
        try:
            ticks.tick(cluster)
        finally:
            self.flush()
        if self._closed:
            return
        if cluster.tallies.offers_sent != offers_before:
            self.offer_latency.observe(self._epoch + time.monotonic() - wanted_at)
        due = ticks.next_deadline(cluster)
        if due <= cluster.now:
            self.enter()
        else:
            self._alarm.ring_by(due - self._epoch)
