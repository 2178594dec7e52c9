"""The master's core in a simulated shell, and the succession of leaders."""

import functools
import math
from collections.abc import Callable, Sequence

from runrig._internal.agent.core.events import Leadership
from runrig._internal.auth.acls import ANYONE, Caller
from runrig._internal.base.errors import Refusal
from runrig._internal.master.config import MasterConfig
from runrig._internal.master.core.effects import (
    Answer,
    Batch,
    Commit,
    FrameworkRemoved,
    Outbox,
    flatten,
)
from runrig._internal.master.core.master import Master
from runrig._internal.net.link import messages
from runrig._internal.simulation.faults.clock import Incarnation, VirtualAlarm
from runrig._internal.simulation.faults.disk import DiskWriter, SimulatedDisk
from runrig._internal.simulation.faults.network import Endpoint, Network
from runrig.wire import master, mesos, scheduler
from runrig.wire.states import TERMINAL_TASK_STATES

_MOST_TICKS_AT_ONE_MOMENT = 1000


class SimulatedSession:
    """A `SchedulerSession` on a simulated connection."""

    def __init__(self, end: Endpoint) -> None:
        self.end: Endpoint | None = end  # Until the master has seen it close.

    def send(self, events: Sequence[scheduler.Event | Batch]) -> None:
        if self.end:
            for event in flatten(events):
                self.end.send(event)

    def close(self, refusal: Refusal | None) -> None:
        if self.end:
            if isinstance(refusal, FrameworkRemoved):  # A real framework reads the ERROR's text.
                self.end.send(refusal)
            self.end.close()


class SimulatedMaster:
    """One term of a master: the real core, with a simulated clock, network and disk."""

    def __init__(self, incarnation: Incarnation, config: MasterConfig, disk: SimulatedDisk) -> None:
        self.incarnation = incarnation
        info = mesos.MasterInfo(incarnation.host, 0, 5050)
        self._core = Master(config.core_settings(), info, disk.records, incarnation.clock.now)
        self.cluster = self._core.cluster
        self.writer = DiskWriter(disk, incarnation)
        self._alarm = VirtualAlarm(incarnation, self._tick)
        self.on_tick: Callable[[], None] = lambda: None
        self._links: dict[int, Endpoint] = {}
        self.reported_alive: set[str] = set()  # The ids of tasks that a `Register` had as live.
        self._ticks_at_this_moment = 0
        self.enter()

    def accept_agent(self, end: Endpoint) -> None:
        def receive(message: messages.ToMaster) -> None:
            if isinstance(message, messages.Register):
                live = (task for task in message.tasks if task.state not in TERMINAL_TASK_STATES)
                self.reported_alive.update(task.task_id.value for task in live)
            self.enter().agent_messages(number, [message])

        def closed() -> None:
            del self._links[number]
            self.enter().link_closed(number)

        number = self._core.link_opened(ANYONE)
        self._links[number], end.on_message, end.on_close = end, receive, closed

    def accept_framework(self, end: Endpoint, caller: Caller) -> SimulatedSession:
        """Open a session, whose first message is the subscription."""

        def subscribe(body: scheduler.Call.Subscribe) -> None:
            call = scheduler.Call(body.framework_info.id, "SUBSCRIBE", subscribe=body)
            self.enter().subscribe(session, caller, call)

        def closed() -> None:
            session.end = None
            self.enter().session_closed(session)

        session = SimulatedSession(end)
        end.on_message, end.on_close = subscribe, closed
        return session

    def operate(self, call: master.Call, answer: Answer) -> None:
        self.enter().operator_call(ANYONE, call, answer)

    def enter(self) -> Master:
        """Return the core with its clock set, ready for an event. A tick will follow."""
        self._set_time()
        self._alarm.ring_by(self._core.now)
        return self._core

    def _set_time(self) -> None:
        if self._core.now != self.incarnation.clock.now:
            self._core.set_time(self.incarnation.clock.now)
            self._ticks_at_this_moment = 0

    def _tick(self) -> None:
        self._set_time()
        self._ticks_at_this_moment += 1
        assert self._ticks_at_this_moment < _MOST_TICKS_AT_ONE_MOMENT, "the master never rests"
        self._core.tick()
        self.on_tick()
        self._carry_out(self._core.take_effects())
        self._alarm.ring_by(self._core.next_deadline())

    def _carry_out(self, outbox: Outbox) -> None:
        for commit in outbox.commits:
            self.writer.submit(commit.writes, functools.partial(self._committed, commit))
        for number, orders in outbox.orders.items():
            if end := self._links.get(number):
                for order in orders:
                    end.send(order)
        outbox.deliver()
        for number in outbox.closed_links:
            if end := self._links.get(number):
                end.close()

    def _committed(self, commit: Commit, failure: str | None) -> None:
        self.enter().commit_done(commit, failure)


class MasterGroup:
    """The succession of leaders, which share one store.

    A deposed leader runs on for a while, but can write nothing.
    """

    def __init__(self, network: Network, config: MasterConfig, is_lone: bool) -> None:
        self.config, self.is_lone = config, is_lone
        self.vacant_since = math.inf  # From when no master could have been leading.
        self.disk = SimulatedDisk()
        self.on_elected: list[Callable[[SimulatedMaster], None]] = []
        self._network = network
        self._terms = 0
        self.leader = self._new_leader()

    def crash(self, down_seconds: float, *, silently: bool = False) -> None:
        """End the leader, and elect the next after so long."""
        if self.leader.incarnation.is_alive:
            self._network.terminate(self.leader.incarnation, silently=silently)
            self._network.clock.after(down_seconds, self._elect)
            if self.is_lone:
                self.vacant_since = self._network.clock.now

    def go_without_leader(self, seconds: float) -> None:
        """Have no leader for a while: a lone master is down, or for several, ZooKeeper is."""
        if self.leader.incarnation.is_alive:
            self.crash(seconds)
            self.vacant_since = self._network.clock.now

    def answer(self, asker: Incarnation) -> Leadership:
        """Return what an agent would learn of who leads.

        Standbys name a leader that has crashed, until they have elected the next.
        """
        network, leader = self._network, self.leader.incarnation
        if self.is_lone:
            answers = network.can_reach(asker, leader) and leader.awake_since < math.inf
            return "led" if answers else "unknown"
        if network.clock.now < network.cut_until[asker.host]:
            return "unknown"
        return "vacant" if self.vacant_since < math.inf else "led"

    def depose(self, paused_seconds: float, lingering_seconds: float) -> None:
        """Pause the leader and elect another. The old one lingers on after its pause."""
        if self.is_lone:
            self.crash(paused_seconds)
        elif (old := self.leader.incarnation).is_alive:
            old.pause(paused_seconds)
            old.after(paused_seconds + lingering_seconds, lambda: self._network.terminate(old))
            self._elect()

    def _elect(self) -> None:
        self.leader, self.vacant_since = self._new_leader(), math.inf
        for observer in self.on_elected:
            observer(self.leader)

    def _new_leader(self) -> SimulatedMaster:
        self._terms += 1
        incarnation = Incarnation(self._network.clock, f"master{self._terms}")
        incarnation.clock.log(incarnation.host, "leads")
        leader = SimulatedMaster(incarnation, self.config, self.disk)
        standbys = () if self.is_lone else ("standby1:5050", "standby2:5050")
        leader.enter().set_masters(("master:5050", *standbys))
        return leader
