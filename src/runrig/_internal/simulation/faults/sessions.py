"""How an agent and a framework stay connected to whichever master leads."""

import functools
from collections.abc import Callable

from msgspec.structs import replace

from runrig._internal.auth.acls import ANYONE
from runrig._internal.base.errors import ErrorCode, Refusal, required
from runrig._internal.master.core.effects import Answer, FrameworkRemoved
from runrig._internal.net.link import messages
from runrig._internal.net.link.dialer import LinkListener
from runrig._internal.simulation.faults.clock import Incarnation, VirtualAlarm
from runrig._internal.simulation.faults.masters import MasterGroup, SimulatedMaster
from runrig._internal.simulation.faults.network import Endpoint, Network
from runrig.wire.scheduler import Call, Event

_HANDSHAKE_SECONDS = 10.0
_CALL_TIMEOUT_SECONDS = 4.0
# The protocol itself repeats these, so one more must do no harm.
_REPEATABLE = (messages.StatusUpdate, messages.OperationUpdate, messages.Acknowledge)


class _Session:
    """A connection to the leader, which is dialled again whenever it is lost."""

    def __init__(self, network: Network, masters: MasterGroup, incarnation: Incarnation) -> None:
        self._network = network
        self._masters = masters
        self._incarnation = incarnation
        self._end: Endpoint | None = None
        self._dial_soon()

    def hang_up(self) -> None:
        if end := self._end:
            end.close()
            self._closed(end)

    def _dial_soon(self) -> None:
        self._incarnation.after(self._incarnation.clock.random.uniform(0.02, 0.8), self._dial)

    def _dial(self) -> None:
        leader = self._masters.leader
        if not self._network.can_reach(self._incarnation, leader.incarnation):
            self._dial_soon()
            return
        self._end, theirs = self._network.connect(self._incarnation, leader.incarnation)
        self._end.on_close = functools.partial(self._closed, self._end)
        self._opened(leader, self._end, theirs)

    def _closed(self, end: Endpoint) -> None:
        if end is self._end:
            self._end = None
            self._dial_soon()
            self._lost()

    def _opened(self, leader: SimulatedMaster, ours: Endpoint, theirs: Endpoint) -> None:
        raise NotImplementedError

    def _lost(self) -> None:
        raise NotImplementedError


class AgentSession(_Session):
    """An agent's link. It answers pings, hangs up on a silent master, and repeats messages."""

    def __init__(
        self,
        network: Network,
        masters: MasterGroup,
        incarnation: Incarnation,
        listener: LinkListener,
    ) -> None:
        super().__init__(network, masters, incarnation)
        self._listener = listener
        self._alarm = VirtualAlarm(incarnation, self._check_silence)

    def send(self, message: messages.ToMaster) -> None:
        if self._end:
            for _ in range(1 + (isinstance(message, _REPEATABLE) and self._network.repeats())):
                self._end.send(message)

    def _opened(self, leader: SimulatedMaster, ours: Endpoint, theirs: Endpoint) -> None:
        ours.on_message = self._receive
        leader.accept_agent(theirs)
        self._heard_at, self._timeout = self._incarnation.clock.now, _HANDSHAKE_SECONDS
        self._check_silence()
        self._listener.link_opened()

    def _lost(self) -> None:
        self._listener.link_closed()

    def _receive(self, message: messages.ToAgent) -> None:
        self._heard_at = self._incarnation.clock.now
        if isinstance(message, messages.Ping):
            self.send(messages.Pong(self._heard_at))
        elif isinstance(message, messages.RegistrationRefused):
            self._incarnation.clock.log(self._incarnation.host, "is refused:", message.reason)
            self.hang_up()
        else:
            if isinstance(message, messages.Registered):
                self._timeout = message.silence_seconds
            for _ in range(1 + (isinstance(message, _REPEATABLE) and self._network.repeats())):
                self._listener.link_received(message)

    def _check_silence(self) -> None:
        if self._incarnation.clock.now < (deadline := self._heard_at + self._timeout):
            self._alarm.ring_by(deadline)
        else:
            self.hang_up()


class FrameworkSession(_Session):
    """A framework's subscription. `subscription` gives each SUBSCRIBE, or None for none yet."""

    def __init__(
        self,
        network: Network,
        masters: MasterGroup,
        incarnation: Incarnation,
        subscription: Callable[[], Call.Subscribe | None],
        on_event: Callable[[Event], None],
    ) -> None:
        super().__init__(network, masters, incarnation)
        self.subscribed: Event.Subscribed | None = None
        self.is_removed = False  # The master has refused its id for good.
        self._subscription = subscription
        self._on_event = on_event

    def call(self, call: Call, answer: Answer = lambda _: None) -> None:
        """Make a call, and answer once. UNAVAILABLE may mean that only the real answer was lost."""
        waiting = [answer]

        def conclude(refusal: Refusal | None) -> None:
            if waiting:
                waiting.pop()(refusal)

        if self.subscribed:
            leader, network = self._leader, self._network

            def reply(refusal: Refusal | None) -> None:
                network.post(leader.incarnation, self._incarnation, lambda: conclude(refusal))

            call = replace(call, framework_id=self.subscribed.framework_id)
            session, caller = self._session, self._caller

            def arrive() -> None:
                leader.enter().scheduler_call(session, caller, call, reply)

            network.post(self._incarnation, leader.incarnation, arrive)
        self._incarnation.after(
            _CALL_TIMEOUT_SECONDS, lambda: conclude(Refusal("no answer", ErrorCode.UNAVAILABLE))
        )

    def _dial(self) -> None:
        if self._subscription():
            super()._dial()
        else:
            self._dial_soon()

    def _opened(self, leader: SimulatedMaster, ours: Endpoint, theirs: Endpoint) -> None:
        subscription = required(self._subscription(), "subscribe")
        self._caller = ANYONE.acls.caller(subscription.framework_info.principal)
        self._leader, self._session = leader, leader.accept_framework(theirs, self._caller)
        ours.on_message = self._receive
        ours.send(subscription)

    def _lost(self) -> None:
        self.subscribed = None

    def _receive(self, event: Event | FrameworkRemoved) -> None:
        if isinstance(event, FrameworkRemoved):
            self.is_removed = True
            return
        self.subscribed = event.subscribed or self.subscribed
        self._on_event(event)
