"""One spell of leading."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from runrig._internal.net.link.connection import Epoch
from runrig._internal.store import Committer
from runrig.wire import mesos


async def _unelected() -> None:
    """A lone master needs no epoch, because the lock on its store keeps any other out."""


@dataclass(frozen=True)
class Term:
    info: mesos.MasterInfo  # With an id that no other term has.
    committer: Committer
    claim: Callable[[], Awaitable[Epoch | None]] = _unelected  # Once the store has proved sound.
    # False from when another might lead. A master that was paused learns it here first.
    is_current: Callable[[], bool] = lambda: True
