"""A cap on the disk that the stdout and stderr of frameworks' tasks and of services take.

The agent is not in the way of writes to these files, so that tasks do not depend on it. The cap
frees the blocks at a file's start. No byte moves, so writers and readers keep their offsets.
"""

import asyncio
import contextlib
import ctypes
import os
import shutil
import stat
from pathlib import Path

from runrig._internal.agent.isolators.config import DiskConfig
from runrig._internal.agent.isolators.disk.periodic import PeriodicIsolator
from runrig._internal.agent.isolators.interface import Launch, Waiting
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.base.logs import Logger
from runrig._internal.jobs import job_layout

_DEFAULT_BYTES = 256 * 2**20
_DEFAULT_SHARE_OF_THE_DISK = 20
_QUIET_INTERVAL, _BUSY_INTERVAL = 1.0, 0.1
_PUNCH_HOLE_AND_KEEP_SIZE = 0x02 | 0x01

_libc = ctypes.CDLL(None, use_errno=True)
_log = Logger(__name__)


def log_limit(config: DiskConfig, disk: Path) -> int:
    """Return how many bytes of each log are kept, or 0 for all."""
    if config.max_log_size is not None:
        return config.max_log_size
    return min(_DEFAULT_BYTES, shutil.disk_usage(disk).total // _DEFAULT_SHARE_OF_THE_DISK)


class LogCap(PeriodicIsolator):
    """Trims the logs of running containers, and once more when each ends."""

    def __init__(self, limit: int, sandboxes: Sandboxes) -> None:
        super().__init__()
        self._limit = limit
        self._sandboxes = sandboxes
        self._has_warned = False

    def prepare(self, launch: Launch) -> None:
        """Watch a service or a framework's task.

        A job's task without `JobInfo` may be no service.
        """
        is_service = launch.job and launch.job.is_service
        if is_service or not self._sandboxes.is_job_sandbox(launch.sandbox):
            super().prepare(launch)

    def destroy(self, launch: Launch) -> Waiting:
        if self._running.pop(launch.id, None) and self._long_logs(launch):
            return self._trim_finally(launch)
        return None

    async def _trim_finally(self, launch: Launch) -> None:
        await asyncio.to_thread(self._trim_all, [launch])

    async def _poll(self) -> float:
        launches = list(self._running.values())
        trimmed = bool(launches) and await asyncio.to_thread(self._trim_all, launches)
        return _BUSY_INTERVAL if trimmed else _QUIET_INTERVAL

    def _long_logs(self, launch: Launch) -> list[str]:
        names = []
        for name in job_layout.LOGS:
            with contextlib.suppress(OSError):
                status = os.lstat(f"{launch.sandbox}/{name}")
                if stat.S_ISREG(status.st_mode) and status.st_size > self._limit:
                    names.append(name)
        return names

    def _trim_all(self, launches: list[Launch]) -> bool:
        trimmed = False
        for launch in launches:
            for name in self._long_logs(launch):
                with contextlib.suppress(OSError):  # The task may have moved it.
                    trimmed |= self._trim(launch, name)
        return trimmed

    def _trim(self, launch: Launch, name: str) -> bool:
        """Free the blocks of a log before its last `limit` bytes. Return whether any were freed."""
        with self._sandboxes.opened(launch.sandbox) as sandbox:
            file = os.open(name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=sandbox)
        try:
            status = os.fstat(file)
            if launch.account and status.st_uid != launch.account.uid:  # A hard link, planted.
                return False
            end = (status.st_size - self._limit) // status.st_blksize * status.st_blksize
            start = os.lseek(file, 0, os.SEEK_DATA)
            return start < end and self._punch(file, start, end)
        finally:
            os.close(file)

    def _punch(self, file: int, start: int, end: int) -> bool:
        span = ctypes.c_int64(start), ctypes.c_int64(end - start)
        if _libc.fallocate(file, _PUNCH_HOLE_AND_KEEP_SIZE, *span) == 0:
            return True
        if not self._has_warned:
            self._has_warned = True
            cause = os.strerror(ctypes.get_errno())
            _log.warning(
                "Logs are not capped: the work directory's disk frees no part of a file ({})", cause
            )
        return False
