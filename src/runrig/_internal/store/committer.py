"""Writing to a store from the event loop: in a thread, and many changes to a commit."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from runrig._internal.base.group_commit import GroupCommit
from runrig._internal.base.histogram import Histogram
from runrig._internal.store.interface import Deposed, Store, StoreError, Writes

T = TypeVar("T")
Done = Callable[[StoreError | None], None]

_GATHER_SECONDS = 0.005


class Committer:
    """Commits in a thread. Whatever is submitted during one commit shares the next.

    Callbacks keep their order. Once the store has raised Deposed, nobody is called back: neither
    answer would be true.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._thread = ThreadPoolExecutor(1, "store")
        self._groups: GroupCommit[str, bytes | None, StoreError] = GroupCommit()
        self.durations = Histogram()
        self.failures = 0
        self._deposed = False
        self._worker: asyncio.Task[None] | None = None

    def submit(self, writes: Writes, done: Done) -> None:
        """Add writes to the next commit, and call `done` with its failure, or with None."""
        if self._deposed:
            return
        self._groups.next.changes.update(writes)
        self._groups.next.on_attempt.append(done)
        if self._worker is None:
            self._worker = asyncio.create_task(self._work())

    async def between_commits(self, use_store: Callable[[], T]) -> T:
        """Call a function in the store's thread, while no commit is in flight."""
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
        loop, groups = asyncio.get_running_loop(), self._groups
        try:
            while groups.next.on_attempt:
                group, failure, started = groups.begin(), None, time.monotonic()
                try:
                    if group.changes:
                        await loop.run_in_executor(self._thread, self.store.commit, group.changes)
                        self.durations.observe(time.monotonic() - started)
                except Deposed:
                    self._deposed = True
                    return
                except StoreError as error:
                    failure = error
                    self.failures += 1
                finally:
                    groups.finish()
                for done in group.on_attempt:  # Each on its own, so one's fault spares the others.
                    loop.call_soon(done, failure)
                if groups.next.on_attempt:  # Others are writing too: let more share the next.
                    await asyncio.sleep(_GATHER_SECONDS)
        finally:
            self._worker = None
