"""The core's shell: it gives the core the time, and carries out its effects.

Each event enters the core at once, through `Runtime.enter`, which also asks for a tick. That runs
after all the events of this iteration of the event loop, and their effects then leave together.
If the master has stopped leading meanwhile, they never leave.
"""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from runrig._internal.auth.acls import Caller
from runrig._internal.base.alarm import Alarm
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.group_watch import GroupWatch
from runrig._internal.base.histogram import Histogram
from runrig._internal.master import whitelist
from runrig._internal.master.config import MasterConfig
from runrig._internal.master.core.effects import Answer, Commit
from runrig._internal.master.core.master import Master
from runrig._internal.net.link.channels import Channels
from runrig._internal.net.link.connection import LinkToAgent
from runrig._internal.net.link.pacing import Pacer
from runrig._internal.store.interface import StoreError
from runrig._internal.store.namespace import Namespace
from runrig.wire import mesos

_TIMER_GRID_SECONDS = 0.01  # Deadlines this close together share a wake-up.

_Result = TypeVar("_Result")


class Runtime:
    """One term's core, with its timer, its registry, and the links to agents."""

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
        self._next_tick: asyncio.Handle | None = None
        self._tick_wanted_at = 0.0
        self.offer_latency = Histogram()  # From an event until the offers it led to were sent.
        self._alarm = Alarm(self.enter, slack=_TIMER_GRID_SECONDS)
        self._pacer = Pacer()
        self._links: dict[int, LinkToAgent] = {}
        self._channels: dict[int, Channels] = {}  # By link, once it has had one.
        self._closed = False
        self._core = Master(config.core_settings(), info, records, self._now())
        self.group_watch = GroupWatch(
            self._core.framework_owners, lambda found: self.enter().set_groups(found)
        )
        self.fatal: asyncio.Future[str] = self._loop.create_future()  # Why the master must exit.
        self.enter()
        self._whitelist_watch = None
        if config.whitelist and config.whitelist.name != "*":  # Mesos's old way to say "none".
            self._whitelist_watch = whitelist.watch(
                config.whitelist, lambda hostnames: self.enter().set_whitelist(hostnames)
            )

    def enter(self) -> Master:
        """Return the core with its clock set, ready for an event or a read. A tick will follow."""
        self._core.set_time(now := self._now())
        if self._next_tick is None and not self._closed:
            self._next_tick = self._loop.call_soon(self._tick)
            self._tick_wanted_at = now
        return self._core

    def call(
        self, start: Callable[[Master, Answer], None], result: _Result
    ) -> _Result | Awaitable[_Result]:
        """Make a call to the core, and return `result` or raise the call's `Refusal`.

        If the core does not answer at once, return an awaitable that does the same.
        """
        early: list[Refusal | None] = []
        future: asyncio.Future[Refusal | None] | None = None

        def answer(refusal: Refusal | None) -> None:
            if future is None:
                early.append(refusal)
            elif not future.done():
                future.set_result(refusal)

        start(self.enter(), answer)
        if early:
            if refusal := early[0]:
                raise refusal
            return result
        future = self._loop.create_future()
        self._awaited.add(future)
        future.add_done_callback(self._awaited.discard)
        return _once_answered(future, result)

    def store_usage(self) -> None:
        """Submit any usage that is not stored, so that it shares the commit submitted next."""
        if not self._closed and self._still_leads() and (commit := self.enter().usage_checkpoint()):
            self._registry.submit(commit.writes, functools.partial(self._committed, commit))

    def load(self) -> int:
        """Return how many agents, frameworks and tasks the core holds."""
        return self._core.cluster.size()

    def open_link(self, caller: Caller) -> int:
        """Return the number of a new link from an agent, or raise `Refusal`.

        No tick follows, since nothing has changed yet and thousands of agents may dial at once.
        """
        return self._core.link_opened(caller)

    def new_link(self, number: int) -> LinkToAgent:
        """Return the protocol for a link that `open_link` has numbered."""

        def closed(_: str) -> None:
            del self._links[number]
            if channels := self._channels.pop(number, None):
                channels.lose_all()
            if not self._closed:
                self.enter().link_closed(number)

        link = self._links[number] = LinkToAgent(
            lambda batch: self.enter().agent_messages(number, batch),
            closed,
            self._pacer,
            lambda is_backed_up: self.enter().link_backed_up(number, is_backed_up),
        )
        return link

    def open_channel(self, agent_id: str, caller: Caller, protocol: asyncio.Protocol) -> None:
        """Connect `protocol` to the agent's HTTP server, or raise `Refusal`."""
        number, opening = self._core.open_channel(caller, agent_id, self._channel_owners)
        if (link := self._links.get(number)) is None:  # This master has just stopped leading.
            raise Refusal("The agent is disconnected", ErrorCode.UNAVAILABLE)
        channels = self._channels.setdefault(number, Channels(lambda one: link.send([one])))
        link.send([opening])
        channels.attach(opening.number, protocol, caller.principal)

    def _channel_owners(self, link: int) -> list[str | None]:
        channels = self._channels.get(link)
        return [channel.owner for channel in channels.open.values()] if channels else []

    def _now(self) -> float:
        return self._epoch + time.monotonic()

    def close(self) -> None:
        """Stop deciding, so that nobody is removed for the master's own leaving; then hang up."""
        self._closed = True
        self.group_watch.close()
        for handle in (self._next_tick, self._alarm, self._whitelist_watch):
            if handle:
                handle.cancel()
        for link in list(self._links.values()):
            link.close()
        for future in self._awaited:
            future.cancel()

    def _flush(self) -> None:
        """Carry out the core's effects."""
        if not self._still_leads():  # As after a long pause. Nothing that it decided may leave.
            self.close()
            return
        outbox = self._core.take_effects()
        for commit in outbox.commits:
            self._registry.submit(commit.writes, functools.partial(self._committed, commit))
        for number, orders in outbox.orders.items():
            if link := self._links.get(number):
                link.send(orders)
        for number, traffic in outbox.channel_traffic:
            if channels := self._channels.get(number):
                channels.receive(traffic)
        outbox.deliver()
        for number in outbox.closed_links:
            if link := self._links.get(number):
                link.close()
        if outbox.fatal and not self.fatal.done():
            self.fatal.set_result(outbox.fatal)

    def _committed(self, commit: Commit, failure: StoreError | None) -> None:
        """Pass on the outcome of a commit."""
        if not self._closed and self._still_leads():  # Otherwise a failed write may have been made.
            self.enter().commit_done(commit, str(failure) if failure else None)

    def _tick(self) -> None:
        core = self.enter()
        self._next_tick = None
        offers_before, wanted_at = core.cluster.stats.offers_sent, self._tick_wanted_at
        try:
            core.tick()
        finally:
            self._flush()
        if self._closed:
            return
        self.group_watch.follow(core.member_groups)
        if core.cluster.stats.offers_sent != offers_before:
            self.offer_latency.observe(self._now() - wanted_at)
        due = core.next_deadline()
        if due <= core.now:
            self.enter()
        else:
            self._alarm.ring_by(due - self._epoch)


async def _once_answered(future: asyncio.Future[Refusal | None], result: _Result) -> _Result:
    if refusal := await future:
        raise refusal
    return result
