"""Waking a core when its earliest deadline is due."""

import asyncio
import math
import time
from collections.abc import Callable


class Alarm:
    """Times are those of `time.monotonic`. It may ring when nothing is due."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self._on_ring = ring
        self._when = math.inf
        self._handle: asyncio.TimerHandle | None = None

    def ring_by(self, when: float) -> None:
        if when < self._when:
            self.cancel()
            self._when = when
            delay = max(when - time.monotonic(), 0.001)  # The loop counts in milliseconds.
            self._handle = asyncio.get_running_loop().call_later(delay, self._ring)

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()
        self._when, self._handle = math.inf, None

    def _ring(self) -> None:
        self._when, self._handle = math.inf, None
        self._on_ring()
