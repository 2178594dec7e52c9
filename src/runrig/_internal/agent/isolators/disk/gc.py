"""Removing the sandboxes of ended containers, the oldest first, and sooner as the disk fills.

The disk is the only record: a sandbox's modification time says when it was last in use. So those
of earlier runs and earlier agent ids need no special care. The sandboxes of jobs are never removed
here: `scratch` collects what in them is not output.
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
_LONGEST_BETWEEN_SCANS = _SECONDS_BETWEEN_WARNINGS = 3600.0
_SECONDS_TO_READ_LOGS = 5.0  # Even on a full disk.
_SHORTEST_PAUSE = 0.1

_log = Logger(__name__)


def fullness(directory: Path) -> float:
    """From 0 to 1, of blocks as `df` shows it, or of inodes if that is more."""
    disk = os.statvfs(directory)
    used = disk.f_blocks - disk.f_bfree
    inodes = 1 - disk.f_ffree / disk.f_files if disk.f_files else 0.0
    return max(used / (used + disk.f_bavail or 1), inodes)


class SandboxCollector(PeriodicIsolator):
    _least_seconds = _SECONDS_TO_READ_LOGS
    _what_goes = "the sandboxes and logs of frameworks' ended tasks are"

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
        """Collect ahead of time, the oldest first."""
        if not self._ended and (self._overflowed or self._scan_at == -math.inf):
            await self._scan()
        while self._ended and not is_enough() and self._oldest_age() >= self._least_seconds:
            await self._remove(self._ended.popitem(last=False)[0])

    @property
    def disk(self) -> Path:
        return self._sandboxes.disk

    def _is_mine(self, launch: Launch) -> bool:
        return not self._sandboxes.is_job_sandbox(launch.sandbox)

    def _is_collected(self, launch: Launch) -> bool:
        is_executor = not launch.parent and launch.sandbox.startswith(f"{self._sandboxes.root}/")
        return is_executor or self._config.gc_non_executor_container_sandboxes

    async def _look(self) -> float:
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
        return max(min(soonest, config.disk_watch_interval), _SHORTEST_PAUSE)

    def _seconds_left(self) -> float:
        """For the oldest. As in Mesos, the time shrinks to nothing as the headroom is reached."""
        config = self._config
        share = self._spare_share()
        least = min(config.gc_delay, config.disk_watch_interval)
        age = max(config.gc_delay * share, least) if share else min(least, self._least_seconds)
        return age - self._oldest_age()

    def _oldest_age(self) -> float:
        return time.time() - next(iter(self._ended.values()))

    def _spare_share(self) -> float:
        """The part of the disk that is free beyond the headroom."""
        used = fullness(self.disk)
        share = max(0.0, 1 - self._config.gc_disk_headroom - used)
        if not share and time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            _log.warning(
                "The disk is {}% full, so {} removed at once; free some, or lower "
                "--gc_disk_headroom",
                int(100 * used),
                self._what_goes,
            )
        return share

    async def _scan(self) -> None:
        """Also finds what could not be removed before, and launches that failed early."""
        config = self._config
        pause = max(min(config.gc_delay, _LONGEST_BETWEEN_SCANS), config.disk_watch_interval)
        if not self._spare_share():
            pause = config.disk_watch_interval
        self._scan_at = time.monotonic() + pause
        self._overflowed = False
        spared = self._in_use()
        found = await asyncio.to_thread(heapq.nsmallest, MAX_QUEUED, self._on_disk(spared))
        merged = {path: ended for ended, path in found} | self._ended
        oldest = sorted(merged, key=merged.__getitem__)[:MAX_QUEUED]
        self._overflowed |= len(oldest) == MAX_QUEUED
        spared = self._in_use()
        self._ended = OrderedDict((path, merged[path]) for path in oldest if path not in spared)

    def _in_use(self) -> set[str]:
        return {launch.sandbox for launch in self._running.values()}

    def _on_disk(self, spared: set[str]) -> Iterator[tuple[float, str]]:
        for sandbox in self._candidates():
            if self._loop is None:
                return
            if sandbox not in spared:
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
            await asyncio.to_thread(self._sandboxes.remove, sandbox, lambda: bool(self._loop))
        except OSError as error:
            _log.warning("Cannot remove all of a sandbox, and will try again: {}", error)
            return False
        self._sandboxes.remove_empty_parents(sandbox)
        return True
