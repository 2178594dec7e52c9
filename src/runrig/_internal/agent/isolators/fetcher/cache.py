"""Downloads that are kept for their user's next task.

Only the agent can open these files. A worker is handed one as a descriptor, so it can be evicted
while it is being read.
"""

import asyncio
import contextlib
import hashlib
import itertools
import os
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runrig._internal.agent.storage import trees
from runrig._internal.base.logs import Logger

MAX_ENTRIES = 10_000

Key = tuple[int | None, str]  # A user and a URI.

_log = Logger(__name__)


class _CachedFile(NamedTuple):
    """A download that is complete."""

    path: Path
    size: int
    mode: int


@dataclass
class CacheSlot:
    """An open file of the cache. Without a `descriptor` the download is not to be cached.

    Without a `mode` the file is empty, and whoever fills it sets that.
    """

    descriptor: int | None
    mode: int | None = None


class FetcherCache:
    """Keeps up to `capacity` bytes of downloads, and evicts the least recently used."""

    def __init__(self, parent: Path, work_dir: Path, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        # Several agents may be given one directory, and it may hold other things.
        self.disk = parent
        self._directory = parent / f"cache-{hashlib.sha256(bytes(work_dir)).hexdigest()[:12]}"
        self._entries: dict[Key, _CachedFile] = {}  # The least recently used comes first.
        self._filling: dict[Key, asyncio.Event] = {}
        self._serial = itertools.count()

    def clear(self) -> None:
        """Remove what an earlier run left. This blocks."""
        try:
            trees.remove(self._directory)
        except OSError as error:
            _log.warning("Cannot clear the fetcher's cache: {}", error)

    async def reclaim(self, is_enough: Callable[[], bool]) -> None:
        """Evict downloads until the disk has enough free space."""
        while self._entries and not is_enough():
            await asyncio.to_thread(_unlink_all, [self._evict()])

    @contextlib.asynccontextmanager
    async def slot(self, key: Key) -> AsyncIterator[CacheSlot]:
        """Yield a download's file, to be read, or to be filled if it is not cached yet.

        Those who come while it is being filled wait. If that fails, they do without the cache.
        """
        if filling := self._filling.get(key):
            await filling.wait()
        if (slot := self._open(key)) or filling:
            try:
                yield slot or CacheSlot(None)
            finally:
                if slot and slot.descriptor is not None:
                    os.close(slot.descriptor)
            return
        filling = self._filling[key] = asyncio.Event()
        try:
            async with self._new_slot(key) as slot:
                yield slot
        finally:
            del self._filling[key]
            filling.set()

    def _open(self, key: Key) -> CacheSlot | None:
        if (entry := self._entries.pop(key, None)) is None:
            return None
        try:
            descriptor = os.open(entry.path, os.O_RDONLY | os.O_NOFOLLOW)
        except OSError:  # Something has cleaned the directory.
            self.size -= entry.size
            return None
        self._entries[key] = entry
        return CacheSlot(descriptor, entry.mode)

    @contextlib.asynccontextmanager
    async def _new_slot(self, key: Key) -> AsyncIterator[CacheSlot]:
        """Yield a new file, and add it to the cache if the caller has set its mode."""
        path = self._directory / str(next(self._serial))
        try:
            slot = CacheSlot(self._create(path))
        except OSError as error:
            _log.warning("Cannot use the fetcher's cache: {}", error)
            yield CacheSlot(None)
            return
        assert slot.descriptor is not None
        try:
            yield slot
        finally:
            size = os.fstat(slot.descriptor).st_size
            os.close(slot.descriptor)
            unwanted = (
                [path] if slot.mode is None else self._add(key, _CachedFile(path, size, slot.mode))
            )
            if unwanted:
                await asyncio.to_thread(_unlink_all, unwanted)

    def _create(self, path: Path) -> int:
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        if self._directory.lstat().st_uid != os.geteuid():
            raise PermissionError(f"{self._directory} belongs to another user")
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def _add(self, key: Key, entry: _CachedFile) -> list[Path]:
        """Add a download, and return the files that were evicted to make room for it."""
        self._entries[key] = entry
        self.size += entry.size
        evicted = []
        while self.size > self.capacity or len(self._entries) > MAX_ENTRIES:
            evicted.append(self._evict())
        return evicted

    def _evict(self) -> Path:
        oldest = self._entries.pop(next(iter(self._entries)))
        self.size -= oldest.size
        return oldest.path


def _unlink_all(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
