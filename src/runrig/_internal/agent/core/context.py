"""What all parts of the core share: the settings, the time, the checkpoints and the way out."""

import itertools
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from runrig._internal.agent.core.checkpoints import Checkpoints, OnDone, Records
from runrig._internal.agent.core.effects import Commit, Effect
from runrig._internal.agent.core.ended_spans import EndedSpans
from runrig._internal.agent.core.stored_state import ID_KEY, StoredState
from runrig._internal.agent.core.timers import Timers
from runrig._internal.base.logs import Logger
from runrig._internal.net.link import messages
from runrig._internal.net.link.held_spans import HeldSpan
from runrig._internal.store.interface import Writes
from runrig.wire import mesos

RandomBits = Callable[[int], int]

_log = Logger(__name__)


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    """What the core needs to know of the agent's flags and its machine."""

    info: mesos.AgentInfo  # Without an id.
    ip: str
    endpoint: str  # Where executors reach the agent.
    work_dir: str
    environment: dict[str, str]
    executor_registration_timeout: float
    executor_shutdown_grace_period: float
    max_completed_executors: int
    executor_reregistration_timeout: float = 2.0
    recovery_timeout: float = 900.0
    former_ids: tuple[str, ...] = ()  # The ids that this work directory has had.
    instance: str | None = None  # As in `Register`, and so is the next.
    is_copy: bool = False
    listed_masters: int = 1  # How many `--master` names. A ZooKeeper counts as one.


class Context:
    """The core's surroundings. Effects gather here until `Agent.handle` returns them."""

    def __init__(
        self, settings: AgentSettings, stored: StoredState, random_bits: RandomBits
    ) -> None:
        self.settings = settings
        self.agent_id = stored.agent_id or ""
        self.timers = Timers()
        self.unix_time = 0.0
        self.effects: list[Effect] = []
        self.counts: Counter[str] = Counter()
        self.registered = self.stopping = False
        self.condition = messages.AgentCondition()
        # From `Register` to `Registered`, the messages that `send_reliably` holds back.
        self.held_back: list[messages.ToMaster] | None = None
        self.ended_spans = EndedSpans()
        self.checkpoints = Checkpoints(self.timers, self.commit)
        self._random_bits = random_bits
        self._awaited: dict[int, Callable[..., None]] = {}  # By the id of an effect.
        self._effect_ids = itertools.count(1)
        self._keeps_id = True
        self.checkpoints.note_restored(self)

    @property
    def unix_offset(self) -> float:
        """What to add to a time of the core's clock, to get a Unix time."""
        return self.unix_time - self.timers.now

    def records(self) -> Records:
        """Return what the store is to hold of it, which is the agent's id."""
        return {ID_KEY: self.agent_id.encode()} if self.agent_id and self._keeps_id else {}

    def take_id(self, agent_id: str) -> None:
        self.agent_id = agent_id
        self.checkpoints.note_change(self)
        self.checkpoints.hurry()

    def give_up_id(self) -> None:
        """Remove the id from the store, so that the next start joins as a new agent."""
        self._keeps_id = False
        self.take_id(self.agent_id)

    def new_uuid(self) -> uuid.UUID:
        return uuid.UUID(int=self._random_bits(128), version=4)

    def emit(self, effect: Effect) -> None:
        self.effects.append(effect)

    def await_answer(self, callback: Callable[..., None]) -> int:
        """Return a new id for an effect. The event that answers it is passed on to `callback`."""
        effect_id = next(self._effect_ids)
        self._awaited[effect_id] = callback
        return effect_id

    def on_answer(self, effect_id: int, *answer: object) -> None:
        if callback := self._awaited.pop(effect_id, None):
            callback(*answer)

    def stop_awaiting(self, effect_id: int) -> None:
        self._awaited.pop(effect_id, None)

    def commit(self, writes: Writes, on_done: OnDone) -> None:
        """Write to the store, and call back with the cause of a failure, or with None."""
        self.emit(Commit(writes, self.await_answer(on_done)))

    def send(self, message: messages.ToMaster) -> None:
        """Send, if registered, a message that may be lost or is repeated on registering."""
        if self.registered:
            self.effects.append(message)

    def send_reliably(self, message: messages.ToMaster) -> None:
        """Send what the master must learn, either from this message or from the next `Register`."""
        if self.held_back is None:
            self.send(message)
        else:
            self.held_back.append(message)

    def remember(self, span: HeldSpan) -> None:
        """Report a span that has ended to any master that is new within a while."""
        self.ended_spans.add(span, self.timers.now, is_registered=self.registered)

    def store(self, writes: Writes) -> None:
        """Write to the store without waiting. It is for writes whose loss does no harm."""
        if writes:
            self.commit(writes, _log_failure)


def _log_failure(failure: str | None) -> None:
    if failure:
        _log.error("{}", failure)
