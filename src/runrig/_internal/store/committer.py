"""Group commit, off the event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from runrig._internal.base.histogram import Histogram
from runrig._internal.store.interface import Deposed, Store, StoreError, Writes

T = TypeVar("T")
Done = Callable[[StoreError | None], None]

_GATHER_SECONDS = 0.005


class Committer:
    """Whatever is submitted during one commit shares the next. Callbacks keep their order.

    Once the store has raised Deposed, nobody is called back: neither answer would be true.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._thread = ThreadPoolExecutor(1, "store")
        self._writes: dict[str, bytes | None] = {}
        self._waiting: list[Done] = []
        self.durations = Histogram()
        self.failures = 0
        self._deposed = False
        self._worker: asyncio.Task[None] | None = None

    def submit(self, writes: Writes, done: Done) -> None:
        if self._deposed:
            return
        self._writes.update(writes)
        self._waiting.append(done)
        if self._worker is None:
            self._worker = asyncio.create_task(self._work())

    async def between_commits(self, use_store: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, use_store)

    async def page(self, prefix: str, after: str) -> dict[str, bytes]:
        return await self.between_commits(lambda: self.store.page(prefix, after))

    async def close(self) -> None:
        """Finish what was submitted, then close the store."""
        while self._worker:
            await self._worker
        self._thread.shutdown()
        self.store.close()

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self._waiting:
                writes, waiting, failure = self._writes, self._waiting, None
                self._writes, self._waiting = {}, []
                started = time.monotonic()
                try:
                    if writes:
                        await loop.run_in_executor(self._thread, self.store.commit, writes)
                        self.durations.observe(time.monotonic() - started)
                except Deposed:
                    self._deposed = True
                    return
                except StoreError as error:
                    failure = error
                    self.failures += 1
                for done in waiting:  # Each on its own, so that one's fault spares the others.
                    loop.call_soon(done, failure)
                if self._waiting:  # Others are at it too, so let more of them share the next.
                    await asyncio.sleep(_GATHER_SECONDS)
        finally:
            self._worker = None
