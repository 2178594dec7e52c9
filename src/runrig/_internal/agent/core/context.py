"""What all parts of the core share."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runrig._internal.agent.core.checkpoints import Checkpoints, Records
from runrig._internal.agent.core.effects import Commit, Effect
from runrig._internal.agent.core.lease import Lease
from runrig._internal.agent.core.stored_state import ID_KEY, StoredState
from runrig._internal.agent.core.timers import Timers
from runrig._internal.base.logs import Logger
from runrig._internal.net.link import messages
from runrig._internal.store.interface import Writes
from runrig.wire import mesos

if TYPE_CHECKING:
    from runrig._internal.agent.core.process_tree import Container

RandomBits = Callable[[int], int]

_log = Logger(__name__)


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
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
        self.condition = messages.Condition()
        # From `Register` to `Registered`, what has happened since the former.
        self.news: list[messages.ToMaster] | None = None
        self.containers: dict[str, Container] = {}  # Those that have not ended, nested or not.
        self.checkpoints = Checkpoints(self.timers, self.emit)
        self.lease = Lease(self, stored.lease)
        self._random_bits = random_bits
        self._keeps_id = True
        self.checkpoints.note_restored(self)

    @property
    def unix_offset(self) -> float:
        return self.unix_time - self.timers.now

    def records(self) -> Records:
        return {ID_KEY: self.agent_id.encode()} if self.agent_id and self._keeps_id else {}

    def take_id(self, agent_id: str) -> None:
        self.agent_id = agent_id
        self.checkpoints.note_change(self)
        self.checkpoints.hurry()

    def give_up_id(self) -> None:
        self._keeps_id = False
        self.take_id(self.agent_id)

    def new_uuid(self) -> uuid.UUID:
        return uuid.UUID(int=self._random_bits(128), version=4)

    def emit(self, effect: Effect) -> None:
        self.effects.append(effect)

    def send(self, message: messages.ToMaster) -> None:
        """For what may be lost, or is repeated after `Registered`."""
        if self.registered:
            self.effects.append(message)

    def tell(self, message: messages.ToMaster) -> None:
        """For what the master must learn, either this way or from the next `Register`."""
        if self.news is None:
            self.send(message)
        else:
            self.news.append(message)

    def store(self, writes: Writes) -> None:
        """For writes whose loss does no harm."""
        if writes:
            self.emit(Commit(writes, _log_failure))


def _log_failure(failure: str | None) -> None:
    if failure:
        _log.error("{}", failure)
