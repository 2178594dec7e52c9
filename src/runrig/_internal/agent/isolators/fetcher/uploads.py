"""Getting a job's upload from whichever master leads."""

import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from runrig._internal.agent.isolators.fetcher.cache import CacheSlot, FetcherCache
from runrig._internal.agent.isolators.fetcher.messages import FetchError
from runrig._internal.agent.isolators.fetcher.sources import slices_of
from runrig._internal.base.backoff import Backoff
from runrig._internal.base.logs import Logger
from runrig._internal.jobs.ids import UPLOAD_ID
from runrig._internal.net.errors import Unreachable
from runrig._internal.net.http_client.asynchronous import AsyncResponse
from runrig._internal.net.link.leader_watcher import LeaderWatcher

RETRY_TIMEOUT = 90.0  # Longer than a restart or a fail-over takes.
_STALL_TIMEOUT = 15.0  # A paused leader keeps its connections open.
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 3.0
_TOO_MANY_REQUESTS = 429
_log = Logger(__name__)


class UploadUnavailable(Exception):
    """No master delivered the upload. The task is not at fault, so another try may do better."""


def path_of(upload_id: str) -> str:
    return f"/jobs/snapshots/{upload_id}.tar.gz"


class UploadDownloader:
    """Downloads uploads in the agent itself, whose key for the master is not for a task's user."""

    def __init__(self, leader: LeaderWatcher | None, cache: FetcherCache, work_dir: Path) -> None:
        self._leader, self._cache, self._work_dir = leader, cache, work_dir

    @contextlib.asynccontextmanager
    async def opened(self, upload_id: str) -> AsyncIterator[int]:
        """Yield a descriptor of the whole archive. Raises FetchError or UploadUnavailable."""
        if not UPLOAD_ID.fullmatch(upload_id):
            raise FetchError(f"{upload_id[:40]!r} is not the id of an upload")
        deadline = time.monotonic() + RETRY_TIMEOUT
        with contextlib.ExitStack() as held:
            async with contextlib.AsyncExitStack() as stack:
                slot = CacheSlot(None)
                if self._cache.capacity:
                    key = (None, path_of(upload_id))
                    slot = await stack.enter_async_context(self._cache.slot(key))
                if slot.descriptor is not None and slot.mode is not None:
                    descriptor = os.dup(slot.descriptor)
                    held.callback(os.close, descriptor)
                else:
                    file = held.enter_context(await self._download(upload_id, deadline))
                    descriptor = file.fileno()
                    await self._fill(slot, descriptor)
            yield descriptor

    async def _download(self, upload_id: str, deadline: float) -> BinaryIO:
        backoff = Backoff(_FIRST_DELAY, _LONGEST_DELAY)
        while True:
            try:
                return await self._download_once(upload_id)
            except UploadUnavailable as error:
                if time.monotonic() + backoff.delay > deadline:
                    raise
                if not backoff.failures:
                    _log.warning("Cannot fetch an upload, and trying again: {}", error)
            await asyncio.sleep(backoff.next_delay())

    async def _download_once(self, upload_id: str) -> BinaryIO:
        """Download an upload from the leader to a temporary file."""
        if self._leader is None:
            raise UploadUnavailable("no master is known")
        try:
            async with self._leader.get(path_of(upload_id), _STALL_TIMEOUT) as answer:
                if answer.status == 200:
                    return await self._save(answer)
                cause = f"the master answers {answer.status}: {await answer.cause()}"
        except Unreachable as error:
            raise UploadUnavailable(error.message) from None
        except OSError as error:
            raise UploadUnavailable(f"the agent cannot keep it ({error.strerror})") from None
        is_transient = answer.status >= 500 or answer.status == _TOO_MANY_REQUESTS
        raise UploadUnavailable(cause) if is_transient else FetchError(cause)

    async def _save(self, answer: AsyncResponse) -> BinaryIO:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile(dir=self._work_dir))
            async for piece in answer.pieces():
                await asyncio.to_thread(file.write, piece)
            file.flush()
            stack.pop_all()
        return file

    async def _fill(self, slot: CacheSlot, source: int) -> None:
        """Copy a download into its slot in the cache, if it fits."""
        if slot.descriptor is None or os.fstat(source).st_size > self._cache.capacity:
            return
        # The thread has descriptors of its own, since it goes on if the launch is cancelled.
        copying = asyncio.to_thread(_copy, os.dup(source), os.dup(slot.descriptor))
        if await asyncio.shield(copying):
            slot.mode = 0o644


def _copy(source: int, destination: int) -> bool:
    with contextlib.suppress(OSError):  # A full cache must not fail the task.
        with open(source, "rb"), open(destination, "wb") as file:
            file.writelines(slices_of(source))
        return True
    return False
