"""How much space a disk has left, in bytes and in files, and the levels at which to act."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

_MB = 2**20
_UNLIMITED = 2**62


class Space(NamedTuple):
    """An amount of disk: bytes, and inodes."""

    bytes: int
    files: int

    def is_under(self, other: "Space") -> bool:
        """Return whether it has fewer bytes or fewer inodes than `other`."""
        return self.bytes < other.bytes or self.files < other.files


class Watermarks(NamedTuple):
    """The levels of free space at which the guard acts.

    Each is a part of a small disk, and a fixed amount of a large one.
    """

    low: Space  # Under this, whatever can be had again is given up.
    brink: Space  # A task that is racing towards the end is stopped here.
    clear: Space  # New tasks are taken again from here.
    floor: Space  # Under this there is next to no space.
    reserve: int


def _watermarks(total: Space) -> Watermarks:
    def watermark(share: float, max_megabytes: int) -> Space:
        return Space(
            min(int(total.bytes * share), max_megabytes * _MB),
            min(int(total.files * share), max_megabytes * 16),
        )

    return Watermarks(
        watermark(0.125, 2048),
        watermark(0.08, 1024),
        watermark(0.04, 384),
        watermark(0.03, 256),
        watermark(0.01, 16).bytes,
    )


class FreeSpace:
    """Measures one disk, and holds a reserve on it: a nameless file, given up at the very end.

    So the agent's store and the running tasks can still write when somebody has filled the disk.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._total = Space(0, 0)
        self._reserve: IO[bytes] | None = None
        self._reserve_bytes = 0
        self.watermarks = _watermarks(self._total)
        self.free = self._total

    def available(self) -> Space:
        """Return what is free now, counting the reserve. This updates `free` and `watermarks`."""
        status = os.statvfs(self._directory)
        total = Space(status.f_blocks * status.f_frsize, status.f_files)
        if total != self._total:
            self._total, self.watermarks = total, _watermarks(total)
        self.free = Space(
            status.f_bavail * status.f_frsize if total.bytes else _UNLIMITED,
            status.f_favail if total.files else _UNLIMITED,
        )
        return Space(self.free.bytes + self._reserve_bytes, self.free.files)

    def hold_reserve(self) -> None:
        """Allocate the reserve. A file system that cannot set blocks aside does without."""
        if self._reserve and self._reserve_bytes <= self.watermarks.reserve:
            return
        self.release_reserve()  # The disk may have shrunk.
        with contextlib.suppress(OSError):
            self._reserve = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
            os.posix_fallocate(self._reserve.fileno(), 0, self.watermarks.reserve)
            self._reserve_bytes = self.watermarks.reserve

    def release_reserve(self) -> None:
        if self._reserve:
            self._reserve.close()
        self._reserve, self._reserve_bytes = None, 0

    def holds(self, path: Path) -> bool:
        """Whether the path is on this disk, or would be once it is made."""
        there = next(each for each in (path, *path.parents) if each.exists())
        return there.stat().st_dev == self._directory.stat().st_dev
