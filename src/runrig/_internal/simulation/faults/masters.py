"""The master's core in a simulated shell, and the succession of leaders."""

import functools
import math
from collections import deque
from collections.abc import Callable

from runrig._internal.agent.core.events import Leadership
from runrig._internal.base.errors import Refusal, required
from runrig._internal.master.config import MasterConfig
from runrig._internal.master.core import agents, frameworks, operator_calls, scheduler_calls, ticks
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.outbox import Batch, Commit, Outbox
from runrig._internal.master.core.records import Answer
from runrig._internal.net.link import messages
from runrig._internal.simulation.faults.clock import Alarm, Life
from runrig._internal.simulation.faults.disk import Disk, Writer
from runrig._internal.simulation.faults.network import End, Network
from runrig.wire import master, mesos, scheduler

_MOST_TURNS_AT_ONE_MOMENT = 1000


class Master:
    def __init__(self, life: Life, config: MasterConfig, disk: Disk) -> None:
        self.life = life
        self.cluster = Cluster(config, mesos.MasterInfo(life.host, 0, 5050), life.clock.now)
        self.writer = Writer(disk, life)
        self._alarm = Alarm(life, self._tick)
        self._links: dict[int, End] = {}
        self._streams: dict[str, End] = {}
        self._changes: deque[tuple[master.Call, Answer]] = deque()  # The first is under way.
        self._turns_at_this_moment = 0
        ticks.recover(self._enter(), disk.records)

    def accept_agent(self, end: End) -> None:
        def receive(message: messages.ToMaster) -> None:
            agents.receive(self._enter(), number, [message])

        def closed() -> None:
            del self._links[number]
            agents.link_closed(self._enter(), number)

        number = self.life.clock.serial()
        self._links[number], end.on_message, end.on_close = end, receive, closed

    def accept_framework(self, end: End) -> str:
        """Return the stream's id. The first message on it is the subscription."""

        def closed() -> None:
            del self._streams[stream]
            frameworks.stream_closed(self._enter(), stream)

        stream = f"stream{self.life.clock.serial()}"
        self._streams[stream], end.on_close = end, closed
        end.on_message = lambda call: frameworks.subscribe(self._enter(), stream, call)
        return stream

    def schedule(self, stream: str, call: scheduler.Call, answer: Answer) -> None:
        cluster = self._enter()
        try:
            framework = scheduler_calls.caller(cluster, call, stream)
            if call.type == "UPDATE_FRAMEWORK":
                update = required(call.update_framework, "update_framework")
                frameworks.update(cluster, framework, update, answer)
                return
            scheduler_calls.perform(cluster, framework, call)
        except Refusal as refusal:
            answer(refusal)
        else:
            answer(None)

    def operate(self, call: master.Call, answer: Answer) -> None:
        if call.type in operator_calls.ON_AN_AGENT:
            self._attempt(operator_calls.change_agent, call, answer)
            return
        self._changes.append((call, answer))
        if len(self._changes) == 1:
            self._change_registry()

    def _change_registry(self) -> None:
        def answered(refusal: Refusal | None) -> None:
            self._changes.popleft()[1](refusal)
            if self._changes:
                self._change_registry()

        self._attempt(operator_calls.change_registry, self._changes[0][0], answered)

    def _attempt(
        self,
        change: Callable[[Cluster, master.Call, Answer], None],
        call: master.Call,
        answer: Answer,
    ) -> None:
        try:
            change(self._enter(), call, answer)
        except Refusal as refusal:
            answer(refusal)

    def _enter(self) -> Cluster:
        now = self.life.clock.now
        if now != self.cluster.now:
            self.cluster.now, self._turns_at_this_moment = now, 0
        self._alarm.ring_by(now)
        return self.cluster

    def _tick(self) -> None:
        cluster = self.cluster
        if cluster.now != self.life.clock.now:
            cluster.now, self._turns_at_this_moment = self.life.clock.now, 0
        self._turns_at_this_moment += 1
        assert self._turns_at_this_moment < _MOST_TURNS_AT_ONE_MOMENT, "the master never rests"
        ticks.tick(cluster)
        outbox, cluster.outbox = cluster.outbox, Outbox()
        self._carry_out(outbox)
        self._alarm.ring_by(ticks.next_deadline(cluster))

    def _carry_out(self, outbox: Outbox) -> None:
        for commit in outbox.commits:
            self.writer.submit(commit.writes, functools.partial(self._committed, commit))
        for number, orders in outbox.orders.items():
            for order in orders if number in self._links else ():
                self._links[number].send(order)
        for stream, events in outbox.events.items():
            for event in events if stream in self._streams else ():
                for one in map(event.render, event.items) if isinstance(event, Batch) else [event]:
                    self._streams[stream].send(one)
        links = map(self._links.get, outbox.closed_links)
        for end in filter(None, (*links, *map(self._streams.get, outbox.closed_streams))):
            end.close()

    def _committed(self, commit: Commit, failure: str | None) -> None:
        self._enter()
        commit.done(failure)


class Masters:
    """They share one store. A deposed leader runs on for a while, but can write nothing."""

    def __init__(self, network: Network, config: MasterConfig, is_lone: bool) -> None:
        self.config, self.is_lone = config, is_lone
        self.vacant_since = math.inf  # From when no master could have been leading.
        self.disk = Disk()
        self.on_elected: list[Callable[[Master], None]] = []
        self._network = network
        self._terms = 0
        self.leader = self._new_leader()

    def crash(self, down_seconds: float, *, silently: bool = False) -> None:
        if self.leader.life.is_alive:
            self._network.end_life(self.leader.life, silently=silently)
            self._network.clock.after(down_seconds, self._elect)
            if self.is_lone:
                self.vacant_since = self._network.clock.now

    def go_without_leader(self, seconds: float) -> None:
        """A lone master is down. Of several, none leads, because ZooKeeper is."""
        if self.leader.life.is_alive:
            self.crash(seconds)
            self.vacant_since = self._network.clock.now

    def answer(self, asker: Life) -> Leadership:
        """Standbys name a leader that has crashed, until they have elected the next."""
        network, leader = self._network, self.leader.life
        if self.is_lone:
            answers = network.can_reach(asker, leader) and leader.awake_since < math.inf
            return "led" if answers else "unknown"
        if network.clock.now < network.cut_until[asker.host]:
            return "unknown"
        return "vacant" if self.vacant_since < math.inf else "led"

    def depose(self, paused_seconds: float, lingering_seconds: float) -> None:
        if self.is_lone:
            self.crash(paused_seconds)
        elif (old := self.leader.life).is_alive:
            old.pause(paused_seconds)
            old.after(paused_seconds + lingering_seconds, lambda: self._network.end_life(old))
            self._elect()

    def _elect(self) -> None:
        self.leader, self.vacant_since = self._new_leader(), math.inf
        for observer in self.on_elected:
            observer(self.leader)

    def _new_leader(self) -> Master:
        self._terms += 1
        life = Life(self._network.clock, f"master{self._terms}")
        life.clock.tell(life.host, "leads")
        leader = Master(life, self.config, self.disk)
        standbys = () if self.is_lone else ("standby1:5050", "standby2:5050")
        leader.cluster.masters = ("master:5050", *standbys)
        return leader
