"""Group commit, off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from runrig.store.interface import Store, StoreError, Writes

Done = Callable[[StoreError | None], None]

_GATHER_SECONDS = 0.005


class Committer:
    """Whatever is submitted during one commit shares the next. Callbacks keep their order."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "store")
        self._writes: dict[str, bytes | None] = {}
        self._waiting: list[Done] = []
        self._worker: asyncio.Task[None] | None = None

    def submit(self, writes: Writes, done: Done) -> None:
        self._writes.update(writes)
        self._waiting.append(done)
        if self._worker is None:
            self._worker = asyncio.create_task(self._work())

    async def close(self) -> None:
        """Finish what was submitted, then close the store."""
        while self._worker:
            await self._worker
        self._thread.shutdown()
        self._store.close()

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self._waiting:
                writes, waiting, failure = self._writes, self._waiting, None
                self._writes, self._waiting = {}, []
                try:
                    if writes:
                        await loop.run_in_executor(self._thread, self._store.commit, writes)
                except StoreError as error:
                    failure = error
                for done in waiting:  # Each on its own, so that one's fault spares the others.
                    loop.call_soon(done, failure)
                if self._waiting:  # Others are at it too, so let more of them share the next.
                    await asyncio.sleep(_GATHER_SECONDS)
        finally:
            self._worker = None
