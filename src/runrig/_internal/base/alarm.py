"""The timer with which a shell wakes its core at the core's earliest deadline."""

import asyncio
import math
import time
from collections.abc import Callable

_SHORTEST_SECONDS = 0.001  # The event loop counts in milliseconds.
_LONGEST_SECONDS = 3600.0


class Alarm:
    """Calls `ring` by the earliest time that it was given, in `time.monotonic`'s seconds.

    It is never put back, so it may ring when nothing is due. The caller then sets it again.
    It rings `slack` seconds late, so that deadlines that close together share a wake-up.
    """

    def __init__(self, ring: Callable[[], object], slack: float = 0.0) -> None:
        self._on_ring = ring
        self._slack = slack
        self._when = math.inf
        self._handle: asyncio.TimerHandle | None = None

    def ring_by(self, when: float) -> None:
        """Bring the alarm forward to this time. A later one, or infinity, changes nothing."""
        if when < self._when:
            self.cancel()
            self._when = when
            delay = min(when - time.monotonic(), _LONGEST_SECONDS) + self._slack
            loop = asyncio.get_running_loop()
            self._handle = loop.call_later(max(delay, _SHORTEST_SECONDS), self._ring)

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()
        self._when, self._handle = math.inf, None

    def _ring(self) -> None:
        self._when, self._handle = math.inf, None
        self._on_ring()
