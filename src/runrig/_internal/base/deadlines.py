"""Timers for code that reads no clock."""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)


class Deadlines(Generic[_Key]):
    """A heap of timers, with at most one deadline for each key.

    Keys that fall due together keep their order.
    """

    def __init__(self) -> None:
        self._live: dict[_Key, tuple[float, int, _Key]] = {}
        self._heap: list[tuple[float, int, _Key]] = []
        self._serial = itertools.count()

    def __contains__(self, key: _Key) -> bool:
        return key in self._live

    def __len__(self) -> int:
        return len(self._live)

    def set(self, key: _Key, when: float) -> None:
        """Give the key this deadline, in place of any that it had."""
        entry = self._live[key] = (when, next(self._serial), key)
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._live) + 64:  # Mostly cancelled entries.
            self._heap = list(self._live.values())
            heapq.heapify(self._heap)

    def cancel(self, key: _Key) -> None:
        self._live.pop(key, None)

    def earliest(self) -> float:
        """Return the next deadline, or infinity if there is none."""
        heap = self._heap
        while heap:
            if self._live.get(heap[0][2]) is heap[0]:
                return heap[0][0]
            heapq.heappop(heap)
        return math.inf

    def pop_due(self, now: float) -> Iterator[_Key]:
        """Remove and yield each key whose deadline has come, earliest first."""
        while self._live and self.earliest() <= now:
            key = heapq.heappop(self._heap)[2]
            del self._live[key]
            yield key
