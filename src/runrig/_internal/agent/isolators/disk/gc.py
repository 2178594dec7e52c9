"""Removing the sandboxes of ended containers, the oldest first, and sooner as the disk fills.

The disk is the only record: a sandbox's modification time says when it was last in use. So those
of earlier runs and earlier agent ids need no special care. The sandboxes of jobs are never removed
here: `job_output.scratch` collects what in them is not output.
"""

import asyncio
import contextlib
import heapq
import math
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path

from runrig._internal.agent.isolators.config import DiskConfig
from runrig._internal.agent.isolators.disk.periodic import PeriodicIsolator
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.base.logs import Logger

MAX_QUEUED = 10_000  # Younger ones are found again on the disk when these are gone.
_MAX_SCAN_INTERVAL = _WARNING_INTERVAL = 3600.0
_SECONDS_TO_READ_LOGS = 5.0  # Even on a full disk.
_MIN_INTERVAL = 0.1

_log = Logger(__name__)


def fullness(directory: Path) -> float:
    """Return how full a disk is, from 0 to 1: in blocks as `df` shows it, or in inodes if more."""
    disk = os.statvfs(directory)
    used = disk.f_blocks - disk.f_bfree
    inodes = 1 - disk.f_ffree / disk.f_files if disk.f_files else 0.0
    return max(used / (used + disk.f_bavail or 1), inodes)


class SandboxCollector(PeriodicIsolator):
    """Queues the sandboxes of ended containers by age, and removes each when it is due."""

    _min_age = _SECONDS_TO_READ_LOGS
    _subject = "the sandboxes and logs of frameworks' ended tasks are"

    def __init__(self, config: DiskConfig, sandboxes: Sandboxes) -> None:
        super().__init__()
        self._config = config
        self._sandboxes = sandboxes
        self._ended: OrderedDict[str, float] = OrderedDict()  # In Unix time, the oldest first.
        self._overflowed = False
        self._scan_at = self._touch_at = self._warn_at = -math.inf

    def prepare(self, launch: Launch) -> None:
        if self._is_mine(launch):
            super().prepare(launch)
            self._ended.pop(launch.sandbox, None)

    def destroy(self, launch: Launch) -> None:
        if self._running.pop(launch.id, None) is None:
            return
        self._touch([launch])
        if self._is_collected(launch):
            self._overflowed |= len(self._ended) >= MAX_QUEUED
            if not self._overflowed:
                self._ended[launch.sandbox] = time.time()

    async def reclaim(self, is_enough: Callable[[], bool]) -> None:
        """Remove sandboxes ahead of time, the oldest first, until enough space is free."""
        if not self._ended and (self._overflowed or self._scan_at == -math.inf):
            await self._scan()
        while self._ended and not is_enough() and self._oldest_age() >= self._min_age:
            await self._remove(self._ended.popitem(last=False)[0])

    @property
    def disk(self) -> Path:
        return self._sandboxes.disk

    def _is_mine(self, launch: Launch) -> bool:
        """Whether this collector looks after the container."""
        return not self._sandboxes.is_job_sandbox(launch.sandbox)

    def _is_collected(self, launch: Launch) -> bool:
        """Whether its sandbox is removed by itself, and not only with its parent's."""
        is_executor = not launch.parent and launch.sandbox.startswith(f"{self._sandboxes.root}/")
        return is_executor or self._config.gc_non_executor_container_sandboxes

    async def _poll(self) -> float:
        config = self._config
        if time.monotonic() >= self._touch_at:  # So that a crash leaves them with their true age.
            self._touch_at = time.monotonic() + config.disk_watch_interval
            await asyncio.to_thread(self._touch, list(self._running.values()))
        if time.monotonic() >= self._scan_at or (self._overflowed and not self._ended):
            await self._scan()
        removed = False
        while self._ended and self._seconds_left() <= 0:
            removed |= await self._remove(self._ended.popitem(last=False)[0])
        if removed and self._overflowed and not self._ended:
            return 0
        soonest = self._seconds_left() if self._ended else config.gc_delay
        return max(min(soonest, config.disk_watch_interval), _MIN_INTERVAL)

    def _seconds_left(self) -> float:
        """Return how long until the oldest is due. As in Mesos, that shrinks as the disk fills."""
        config = self._config
        share = self._free_share()
        min_age = min(config.gc_delay, config.disk_watch_interval)
        age = max(config.gc_delay * share, min_age) if share else min(min_age, self._min_age)
        return age - self._oldest_age()

    def _oldest_age(self) -> float:
        return time.time() - next(iter(self._ended.values()))

    def _free_share(self) -> float:
        """Return the part of the disk that is free beyond the headroom, and warn if none is."""
        used = fullness(self.disk)
        share = max(0.0, 1 - self._config.gc_disk_headroom - used)
        if not share and time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _WARNING_INTERVAL
            _log.warning(
                "The disk is {}% full, so {} removed at once; free some, or lower "
                "--gc_disk_headroom",
                int(100 * used),
                self._subject,
            )
        return share

    async def _scan(self) -> None:
        """Refill the queue from the disk.

        This also finds what could not be removed before, and launches that failed early.
        """
        config = self._config
        interval = max(min(config.gc_delay, _MAX_SCAN_INTERVAL), config.disk_watch_interval)
        if not self._free_share():
            interval = config.disk_watch_interval
        self._scan_at = time.monotonic() + interval
        self._overflowed = False
        in_use = self._in_use()
        found = await asyncio.to_thread(heapq.nsmallest, MAX_QUEUED, self._on_disk(in_use))
        merged = {path: ended for ended, path in found} | self._ended
        oldest = sorted(merged, key=merged.__getitem__)[:MAX_QUEUED]
        self._overflowed |= len(oldest) == MAX_QUEUED
        in_use = self._in_use()
        self._ended = OrderedDict((path, merged[path]) for path in oldest if path not in in_use)

    def _in_use(self) -> set[str]:
        return {launch.sandbox for launch in self._running.values()}

    def _on_disk(self, in_use: set[str]) -> Iterator[tuple[float, str]]:
        """Yield each sandbox that is not in use, after the time when it last was."""
        for sandbox in self._candidates():
            if self._task is None:
                return
            if sandbox not in in_use:
                with contextlib.suppress(OSError):
                    status = os.stat(sandbox)
                    # A task can set the first of these to any future.
                    yield min(status.st_mtime, status.st_ctime), sandbox

    def _candidates(self) -> Iterator[str]:
        return (entry.path for entry in self._sandboxes.executor_sandboxes())

    def _touch(self, launches: list[Launch]) -> None:
        for launch in launches:
            if not launch.parent:
                with contextlib.suppress(OSError):
                    os.utime(launch.sandbox)

    async def _remove(self, sandbox: str) -> bool:
        try:
            await asyncio.to_thread(self._sandboxes.remove, sandbox, lambda: bool(self._task))
        except OSError as error:
            _log.warning("Cannot remove all of a sandbox, and will try again: {}", error)
            return False
        self._sandboxes.remove_empty_parents(sandbox)
        return True
