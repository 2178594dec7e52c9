"""How much room a disk has left, in bytes and in files, and how little is next to none."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

_MB = 2**20
_UNLIMITED = 2**62


class Space(NamedTuple):
    bytes: int
    files: int

    def is_under(self, other: "Space") -> bool:
        return self.bytes < other.bytes or self.files < other.files


class Watermarks(NamedTuple):
    """Each is a part of a small disk, and a fixed amount of a large one."""

    low: Space  # Under this, whatever can be had again is given up.
    brink: Space  # A task that is racing towards the end is stopped here.
    clear: Space  # New tasks are taken again from here.
    floor: Space  # Under this there is next to no room.
    ballast: int


def _lines(total: Space) -> Watermarks:
    def line(share: float, most_megabytes: int) -> Space:
        return Space(
            min(int(total.bytes * share), most_megabytes * _MB),
            min(int(total.files * share), most_megabytes * 16),
        )

    return Watermarks(
        line(0.125, 2048), line(0.08, 1024), line(0.04, 384), line(0.03, 256), line(0.01, 16).bytes
    )


class FreeSpace:
    """It holds a ballast: a nameless file that is given up when nothing else is left.

    So the agent's store and the running tasks can still write when somebody has filled the disk.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._total = Space(0, 0)
        self._ballast: IO[bytes] | None = None
        self._ballast_bytes = 0
        self.lines = _lines(self._total)
        self.free = self._total

    def room(self) -> Space:
        """What is free now, with the ballast. It also brings `free` and `lines` up to date."""
        status = os.statvfs(self._directory)
        total = Space(status.f_blocks * status.f_frsize, status.f_files)
        if total != self._total:
            self._total, self.lines = total, _lines(total)
        self.free = Space(
            status.f_bavail * status.f_frsize if total.bytes else _UNLIMITED,
            status.f_favail if total.files else _UNLIMITED,
        )
        return Space(self.free.bytes + self._ballast_bytes, self.free.files)

    def hold_reserve(self) -> None:
        """A file system that cannot set blocks aside does without."""
        if self._ballast and self._ballast_bytes <= self.lines.ballast:
            return
        self.release_reserve()  # The disk may have shrunk.
        with contextlib.suppress(OSError):
            self._ballast = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
            os.posix_fallocate(self._ballast.fileno(), 0, self.lines.ballast)
            self._ballast_bytes = self.lines.ballast

    def release_reserve(self) -> None:
        if self._ballast:
            self._ballast.close()
        self._ballast, self._ballast_bytes = None, 0

    def holds(self, path: Path) -> bool:
        """Whether the path is on it, or would be once it is made."""
        there = next(each for each in (path, *path.parents) if each.exists())
        return there.stat().st_dev == self._directory.stat().st_dev
