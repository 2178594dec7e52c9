"""How far each standby has got, and whether it is worth waiting for. Nothing here reads a clock."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from runrig._internal.base.logs import Logger

LONGEST_WAIT_SECONDS = 45.0  # For one that is making progress, but has far to go.
_MOST_OWED = 10_000
_log = Logger(__name__)


@dataclass
class _Standby:
    done: int = -1
    owes_since: dict[int, float] = field(default_factory=dict)  # By stamp, the oldest first.
    progress_at: float = -math.inf
    problem: str | None = None
    is_passed_over: bool = False


class Standbys:
    """Patience runs from the oldest change that a standby lacks, so a dead one costs it once."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._by_address: dict[str, _Standby] = {}

    def set_present(self, addresses: Collection[str]) -> None:
        self._by_address = {each: self._by_address.get(each) or _Standby() for each in addresses}

    def expect(self, stamp: int, now: float) -> None:
        for standby in self._by_address.values():
            if len(standby.owes_since) < _MOST_OWED:
                standby.owes_since[stamp] = now

    def heard(self, address: str, done: int, problem: str | None, now: float) -> None:
        if (standby := self._by_address.get(address)) is None:
            return
        standby.done, standby.problem, standby.progress_at = done, problem, now
        standby.owes_since = {s: at for s, at in standby.owes_since.items() if s > done}
        if standby.is_passed_over and not (standby.owes_since or problem):
            standby.is_passed_over = False
            _log.info("The standby at {} has caught up", address)

    def progressed(self, address: str, now: float) -> None:
        if standby := self._by_address.get(address):
            standby.progress_at = now

    def seconds_to_wait(self, stamp: int, now: float) -> float:
        """Until the next standby that lacks this is given up on, or 0 if none is awaited."""
        waits = []
        for address, standby in self._by_address.items():
            if standby.done >= stamp or not standby.owes_since:
                continue
            since = next(iter(standby.owes_since.values()))
            stalls_at = max(since, standby.progress_at) + self._patience
            wait = min(stalls_at, since + max(LONGEST_WAIT_SECONDS, self._patience)) - now
            if wait > 0 and not standby.problem:
                waits.append(wait)
            elif not standby.is_passed_over:
                standby.is_passed_over = True
                _log.warning(
                    "Going on without the standby at {}, which lacks uploads or history: {}",
                    address,
                    standby.problem or ("it is silent" if stalls_at <= now else "it is far behind"),
                )
        return min(waits, default=0)
