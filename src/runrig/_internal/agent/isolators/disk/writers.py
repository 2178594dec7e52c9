"""Finding the tasks that are using up a disk.

Each time that the free space has changed by an eighth, every task is measured, which makes a
sample. When the space is nearly gone, tasks are compared with the last sample at which there was a
few times as much. So a task is blamed by its share of the space that was lost last, and what it
merely holds does not count.

A task is measured in two ways: by a walk of its sandbox, and by the files that it has open, which
finds deleted ones, and those elsewhere on the disk.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import stat
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runrig._internal.agent.isolators.disk.free_space import Space, Watermarks
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.agent.storage import trees
from runrig._internal.base.mounts import read_mounts
from runrig._internal.supervisor.linux.processes import read_proc

ListProcesses = Callable[[Launch], list[int]]

_MAX_STEPS_ON_LOOP = 200  # A tree that takes more to walk is left to a thread.
_MAX_SECONDS_ON_LOOP = 0.02
_MAX_SAMPLES = 64
_MIN_LOSS = Space(2**20, 64)  # Less on a small disk.
_NOTHING = Space(0, 0)


class _Usage(NamedTuple):
    """What one task has put on the disk."""

    tree: Space | None  # Its sandbox and its image's layer. None until they have been walked.
    written: int  # How much its open files have grown, wherever they are on the disk.


_NEW = _Usage(_NOTHING, 0)


@dataclass(slots=True)
class _Sample:
    """The free space, and each task's usage, at one time."""

    available: Space
    usages: dict[str, _Usage]
    held_until: float  # When the free space was last seen to be about this.


@dataclass(slots=True)
class _Meter:
    """The measuring of one task."""

    launch: Launch
    usage: _Usage
    open_files: dict[int, int] | None  # Their sizes by inode. None for a task that was recovered.
    is_large: bool = False
    is_walking: bool = False
    is_stale: bool = False  # It was wanted again during that walk.


class DiskWriters:
    """Measures the running tasks of jobs, and says which have used up the disk."""

    def __init__(
        self, disk: Path, processes: ListProcesses, on_measured: Callable[[], None]
    ) -> None:
        """Watch `disk`. `on_measured` is called whenever a walk in the background has ended."""
        self._disk, self._processes, self._on_measured = disk, processes, on_measured
        self._meters: dict[str, _Meter] = {}
        self._samples: deque[_Sample] = deque(maxlen=_MAX_SAMPLES)
        self._threads = ThreadPoolExecutor(2, "writers")

    def __len__(self) -> int:
        return len(self._meters)

    def add(self, launch: Launch, is_new: bool) -> None:
        meter = _Meter(launch, _NEW, {}) if is_new else _Meter(launch, _Usage(None, 0), None)
        self._meters[launch.id] = meter

    def remove(self, launch: Launch) -> None:
        self._meters.pop(launch.id, None)

    def close(self) -> None:
        self._meters.clear()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def sample_if_changed(self, available: Space, now: float, force: bool = False) -> bool:
        """Measure the tasks if the free space has changed enough, and return whether it has."""
        last = self._samples[-1] if self._samples else None
        if (
            last
            and not force
            and all(8 * abs(a - b) <= b for a, b in zip(available, last.available, strict=True))
        ):
            last.held_until = now
            return False
        open_files = OpenFiles(self._disk)
        for meter in self._meters.values():
            self._read_open_files(meter, open_files)
            self._read_tree(meter, at_once=time.monotonic() < now + _MAX_SECONDS_ON_LOOP)
        self.record_sample(available, now)
        return True

    def record_sample(self, available: Space, now: float) -> None:
        """Take a sample from what has been measured."""
        usages = {name: meter.usage for name, meter in self._meters.items()}
        if self._samples and self._samples[-1].available == available:
            self._samples.pop()
        self._samples.append(_Sample(available, usages, now))

    def culprits(self, available: Space, watermarks: Watermarks, now: float) -> list[Launch]:
        """Return the tasks that have just used more than is left: at the floor, sooner if fast."""
        found: dict[str, Launch] = {}
        for dimension in range(len(available)):
            least = min(_MIN_LOSS[dimension], watermarks.floor[dimension] // 16) + 1
            for watermark, times, seconds in (
                (watermarks.floor, 2, 30.0),
                (watermarks.brink, 4, 3.0),
            ):
                if available[dimension] < watermark[dimension]:
                    start = max(times * available[dimension], available[dimension] + least)
                    found |= self._blame_for_drop(
                        dimension, start, available[dimension], now - seconds
                    )
        return list(found.values())

    def _blame_for_drop(
        self, dimension: int, start: int, end: int, since: float
    ) -> dict[str, Launch]:
        """Return the tasks that took most of the drop from `start` to `end`, if that was recent."""
        before = next(
            (each for each in reversed(self._samples) if each.available[dimension] >= start), None
        )
        if before is None or before.held_until < since:
            return {}
        growths = {
            name: _growth(before.usages.get(name, _NEW), meter.usage)[dimension]
            for name, meter in self._meters.items()
        }
        if (
            2 * sum(growths.values()) < before.available[dimension] - end
        ):  # Somebody else took most of it.
            return {}
        most = max(growths.values())
        return {
            name: self._meters[name].launch
            for name, growth in growths.items()
            if 4 * growth >= most
        }

    def _read_open_files(self, meter: _Meter, open_files: OpenFiles) -> None:
        """Add the growth of a task's open files. A deleted one that is new counts in full."""
        if not (pids := self._processes(meter.launch)):
            return
        earlier, sizes, grown = meter.open_files, {}, 0
        for pid in pids:
            for status in open_files.written_by(pid):
                if status.st_ino not in sizes:
                    size = sizes[status.st_ino] = status.st_blocks * 512
                    if earlier is not None:
                        grown += size - earlier.get(status.st_ino, size if status.st_nlink else 0)
        meter.open_files = sizes
        meter.usage = meter.usage._replace(written=meter.usage.written + grown)

    def _read_tree(self, meter: _Meter, at_once: bool) -> None:
        """Measure a task's sandbox: now if it is small and `at_once`, and otherwise in a thread."""
        if meter.is_walking:
            meter.is_stale = True
            return
        if at_once and not meter.is_large:
            budget = trees.StepLimit(_MAX_STEPS_ON_LOOP)
            tree = _measure(meter.launch, budget)
            if not budget.is_spent:
                meter.usage = meter.usage._replace(tree=tree)
                return
            meter.is_large = True
        meter.is_walking, meter.is_stale = True, False
        asyncio.get_running_loop().run_in_executor(
            self._threads, _measure, meter.launch, lambda: meter.launch.id in self._meters
        ).add_done_callback(lambda walk: self._on_walked(meter, walk))

    def _on_walked(self, meter: _Meter, walk: asyncio.Future[Space]) -> None:
        meter.is_walking = False
        if walk.cancelled() or meter.launch.id not in self._meters:
            return
        meter.usage = meter.usage._replace(tree=walk.result())
        if meter.is_stale:
            self._read_tree(meter, at_once=False)
        self._on_measured()


def _growth(before: _Usage, now: _Usage) -> Space:
    """Return how much a task has added. An open file in its sandbox shows in both measures."""
    old, new = (before.tree, now.tree) if before.tree and now.tree else (_NOTHING, _NOTHING)
    return Space(
        max(new.bytes - old.bytes, now.written - before.written, 0), max(new.files - old.files, 0)
    )


def _measure(launch: Launch, keep_going: Callable[[], bool]) -> Space:
    directories = filter(None, (launch.sandbox, launch.writable_layer))
    found = [trees.measure_and_count(Path(directory), keep_going) for directory in directories]
    return Space(sum(measure.size for measure, _ in found), sum(count for _, count in found))


class OpenFiles:
    """Finds the files on one disk that a process has open for writing.

    A `stat` of a file on NFS waits for its server, and for all that is still to be written there.
    So /proc alone says which file system a file is on, and no other is touched. An instance is good
    for one sample, since the ids of mounts are used again.
    """

    def __init__(self, disk: Path) -> None:
        self._file_systems: dict[bytes, int | None] = {}  # By the id of a mount.
        pinned = os.open(disk, os.O_PATH)
        try:
            self._device = os.fstat(pinned).st_dev
            self._own = self._file_system_of(os.getpid(), str(pinned))
        finally:
            os.close(pinned)

    def written_by(self, pid: int) -> list[os.stat_result]:
        files = []
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as scan:
            for entry in scan:
                with contextlib.suppress(OSError):
                    # The link's own mode is the one that the file was opened with.
                    is_written = entry.stat(follow_symlinks=False).st_mode & stat.S_IWUSR
                    if is_written and self._file_system_of(pid, entry.name) == self._own:
                        files.append(os.stat(entry.path))
        return [
            each for each in files if stat.S_ISREG(each.st_mode) and each.st_dev == self._device
        ]

    def _file_system_of(self, pid: int, descriptor: str) -> int | None:
        """Return the device of an open file's mount, or None if none is listed, as for a pipe."""
        details = read_proc(pid, f"fdinfo/{descriptor}")
        mount = details.partition(b"\nmnt_id:\t")[2].partition(b"\n")[0]
        if mount not in self._file_systems:
            listed = {b"%d" % each.id: each.device for each in read_mounts(pid)}
            self._file_systems |= {mount: None} | listed
        return self._file_systems[mount]
