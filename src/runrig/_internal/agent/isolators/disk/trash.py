"""Removing a tree of any size at once: it is renamed, and deleted in the background."""

import asyncio
import contextlib
import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

from runrig._internal.agent.isolators.interface import Isolator, Launch, OnLimitation
from runrig._internal.agent.storage import trees
from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.logs import Logger

_RETRY_INTERVAL = 3600.0

_log = Logger(__name__)


class Trash(Isolator):
    """A directory whose contents are deleted in the background."""

    def __init__(self, directory: Path) -> None:
        self.disk = directory
        self._is_due, self._is_idle = asyncio.Event(), asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        with contextlib.suppress(OSError):  # Without it, callers delete in place.
            self.disk.mkdir(0o700, exist_ok=True)
        self._task = asyncio.create_task(self._keep_emptying())

    async def close(self) -> None:
        if loop := self._task:
            self._task = None
            await cancel_and_wait(loop)

    def take(self, path: str) -> bool:
        """Move a tree into the trash, and return whether it is gone. `empty_soon` must follow.

        It stays if it is on another file system, or on a full one.
        """
        try:
            os.rename(path, f"{self.disk}/{uuid.uuid4().hex}")
        except OSError:
            return not os.path.lexists(path)
        return True

    def empty_soon(self) -> None:
        self._is_idle.clear()
        self._is_due.set()

    async def emptied(self) -> None:
        await self._is_idle.wait()

    async def reclaim(self, is_enough: Callable[[], bool]) -> None:
        await self.emptied()

    async def _keep_emptying(self) -> None:
        while True:
            self._is_due.clear()
            try:
                with contextlib.suppress(FileNotFoundError):
                    await asyncio.to_thread(trees.empty, self.disk, lambda: bool(self._task))
            except OSError as error:
                _log.warning("Cannot empty the trash, and will try again: {}", error)
            if not self._is_due.is_set():
                self._is_idle.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_INTERVAL):
                    await self._is_due.wait()
