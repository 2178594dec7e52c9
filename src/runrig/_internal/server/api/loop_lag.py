"""Measuring how long the event loop keeps everyone waiting."""

import asyncio
import time

from runrig._internal.base.histogram import Histogram

_BUSY_SECONDS, _IDLE_SECONDS = 0.01, 0.1


class LoopLagMeter:
    """Records how late a repeating timer is. It is set more often while the process is busy."""

    def __init__(self) -> None:
        self.worst = 0.0
        self.pauses = Histogram()
        self._loop = asyncio.get_running_loop()
        self._set(_IDLE_SECONDS)

    def close(self) -> None:
        self._timer.cancel()

    def _set(self, seconds: float) -> None:
        started = (time.monotonic(), time.process_time())
        self._timer = self._loop.call_later(seconds, self._ring, seconds, *started)

    def _ring(self, seconds: float, started: float, cpu_before: float) -> None:
        late = max(0.0, time.monotonic() - started - seconds)
        self.worst = max(self.worst, late)
        self.pauses.observe(late)
        busy = time.process_time() - cpu_before > seconds / 10
        self._set(_BUSY_SECONDS if busy else _IDLE_SECONDS)
