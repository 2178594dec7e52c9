"""Sharing the event loop's time when thousands of links speak at once."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

_SECONDS_PER_ITERATION = 0.01


class Pacer:
    """Bounds the time that the links' messages take in one iteration of the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[Callable[[], None]] = deque()
        self._spent = 0.0
        self._next_iteration: asyncio.Handle | None = None

    def run(self, work: Callable[[], None]) -> None:
        """Do the work at once if this iteration has time left, or else in order in a later one."""
        self._waiting.append(work)
        self._work()

    def _begin_iteration(self) -> None:
        self._next_iteration, self._spent = None, 0.0
        self._work()

    def _work(self) -> None:
        while self._waiting and self._spent < _SECONDS_PER_ITERATION:
            self._next_iteration = self._next_iteration or self._loop.call_soon(
                self._begin_iteration
            )
            began = time.monotonic()
            self._waiting.popleft()()
            self._spent += time.monotonic() - began
