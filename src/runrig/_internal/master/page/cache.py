"""A cache that all open pages share, so that their cost does not grow with the audience."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_LEAST_SECONDS, _MOST_SECONDS = 0.5, 15.0
_SECONDS_KEPT_PER_CPU_SECOND = 300
_MOST_KEPT = 256


class CostBasedCache(Generic[T]):
    """Keeps a value the longer, the more CPU it cost. Only one caller at a time makes it."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, asyncio.Task[T]] = {}

    async def get(self, key: Hashable, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if (making := self._kept.get(key)) is None:
            if len(self._kept) >= _MOST_KEPT:
                return await make()
            making = self._kept[key] = asyncio.create_task(self._make(key, make))
        return await asyncio.shield(making)

    async def _make(self, key: Hashable, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        before = time.thread_time()
        try:
            return await make()
        finally:
            earned = (time.thread_time() - before) * _SECONDS_KEPT_PER_CPU_SECOND
            seconds = min(max(earned, _LEAST_SECONDS), _MOST_SECONDS)
            asyncio.get_running_loop().call_later(seconds, self._kept.pop, key)
