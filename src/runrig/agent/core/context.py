"""What all parts of the core share."""

import logging
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from runrig.agent.core.effects import Commit, Effect
from runrig.agent.core.timers import Timers
from runrig.link import messages
from runrig.store import Writes
from runrig.wire import mesos

RandomBits = Callable[[int], int]

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Settings:
    info: mesos.AgentInfo  # Without an id.
    ip: str
    endpoint: str  # Where executors reach the agent.
    work_dir: str
    environment: dict[str, str]
    executor_registration_timeout: float
    executor_shutdown_grace_period: float
    max_completed_executors: int


class Context:
    def __init__(self, settings: Settings, agent_id: str | None, random_bits: RandomBits) -> None:
        self.settings = settings
        self.agent_id = agent_id or ""
        self.timers = Timers()
        self.unix_time = 0.0
        self.effects: list[Effect] = []
        self.counts: Counter[str] = Counter()
        self.registered = False
        # From `Register` to `Registered`, what has happened since the former.
        self.news: list[messages.ToMaster] | None = None
        self._random_bits = random_bits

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
        _log.error("%s", failure)
