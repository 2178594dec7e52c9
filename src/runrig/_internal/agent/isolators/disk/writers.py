"""Finding the tasks that are using up a disk.

Each time that the room has changed by an eighth, every task is measured. A task is blamed by its
share of the room that was lost last, so what it merely holds does not count.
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

_STEPS_ON_THE_LOOP = 200  # A tree that takes more to walk is left to a thread.
_SECONDS_ON_THE_LOOP = 0.02
_MOST_SAMPLES = 64
_LEAST_LOSS = Space(2**20, 64)  # Less on a small disk.
_NOTHING = Space(0, 0)


class _Use(NamedTuple):
    tree: Space | None  # Its sandbox and its image's layer. None until they have been walked.
    written: int  # How much its open files have grown, wherever they are on the disk.


_NEW = _Use(_NOTHING, 0)


@dataclass(slots=True)
class _Sample:
    room: Space
    uses: dict[str, _Use]
    held_until: float  # When the room was last seen to be about this.


@dataclass(slots=True)
class _Meter:
    launch: Launch
    use: _Use
    open_files: dict[int, int] | None  # Their sizes by inode. None for a task that was taken up.
    is_large: bool = False
    is_walking: bool = False
    is_stale: bool = False  # It was wanted again during that walk.


class DiskWriters:
    def __init__(
        self, disk: Path, processes: ListProcesses, on_measured: Callable[[], None]
    ) -> None:
        """`on_measured` is called when a walk in the background has ended."""
        self._disk, self._processes, self._on_measured = disk, processes, on_measured
        self._meters: dict[str, _Meter] = {}
        self._samples: deque[_Sample] = deque(maxlen=_MOST_SAMPLES)
        self._threads = ThreadPoolExecutor(2, "writers")

    def __len__(self) -> int:
        return len(self._meters)

    def add(self, launch: Launch, is_new: bool) -> None:
        meter = _Meter(launch, _NEW, {}) if is_new else _Meter(launch, _Use(None, 0), None)
        self._meters[launch.id] = meter

    def remove(self, launch: Launch) -> None:
        self._meters.pop(launch.id, None)

    def close(self) -> None:
        self._meters.clear()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def follow(self, room: Space, now: float, afresh: bool = False) -> bool:
        """Measure the tasks if the room has changed enough, and say whether it did."""
        last = self._samples[-1] if self._samples else None
        if (
            last
            and not afresh
            and all(8 * abs(a - b) <= b for a, b in zip(room, last.room, strict=True))
        ):
            last.held_until = now
            return False
        open_files = OpenFiles(self._disk)
        for meter in self._meters.values():
            self._read_open_files(meter, open_files)
            self._read_tree(meter, at_once=time.monotonic() < now + _SECONDS_ON_THE_LOOP)
        self.note(room, now)
        return True

    def note(self, room: Space, now: float) -> None:
        """Take a sample from what has been measured."""
        uses = {name: meter.use for name, meter in self._meters.items()}
        if self._samples and self._samples[-1].room == room:
            self._samples.pop()
        self._samples.append(_Sample(room, uses, now))

    def culprits(self, room: Space, lines: Watermarks, now: float) -> list[Launch]:
        """Those that have just used up more than is left: at the floor, or sooner if they race."""
        found: dict[str, Launch] = {}
        for kind in range(len(room)):
            least = min(_LEAST_LOSS[kind], lines.floor[kind] // 16) + 1
            for line, times, seconds in ((lines.floor, 2, 30.0), (lines.brink, 4, 3.0)):
                if room[kind] < line[kind]:
                    start = max(times * room[kind], room[kind] + least)
                    found |= self._behind_the_fall(kind, start, room[kind], now - seconds)
        return list(found.values())

    def _behind_the_fall(self, kind: int, start: int, end: int, since: float) -> dict[str, Launch]:
        before = next((each for each in reversed(self._samples) if each.room[kind] >= start), None)
        if before is None or before.held_until < since:
            return {}
        growths = {
            name: _growth(before.uses.get(name, _NEW), meter.use)[kind]
            for name, meter in self._meters.items()
        }
        if 2 * sum(growths.values()) < before.room[kind] - end:  # Somebody else took most of it.
            return {}
        most = max(growths.values())
        return {
            name: self._meters[name].launch
            for name, growth in growths.items()
            if 4 * growth >= most
        }

    def _read_open_files(self, meter: _Meter, open_files: OpenFiles) -> None:
        """Of a file with a name only the growth counts, since it may have been large before."""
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
        meter.use = meter.use._replace(written=meter.use.written + grown)

    def _read_tree(self, meter: _Meter, at_once: bool) -> None:
        if meter.is_walking:
            meter.is_stale = True
            return
        if at_once and not meter.is_large:
            budget = trees.StepLimit(_STEPS_ON_THE_LOOP)
            tree = _measure(meter.launch, budget)
            if not budget.is_spent:
                meter.use = meter.use._replace(tree=tree)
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
        meter.use = meter.use._replace(tree=walk.result())
        if meter.is_stale:
            self._read_tree(meter, at_once=False)
        self._on_measured()


def _growth(before: _Use, now: _Use) -> Space:
    """A file in the sandbox that is open shows in both measures."""
    old, new = (before.tree, now.tree) if before.tree and now.tree else (_NOTHING, _NOTHING)
    return Space(
        max(new.bytes - old.bytes, now.written - before.written, 0), max(new.files - old.files, 0)
    )


def _measure(launch: Launch, keep_going: Callable[[], bool]) -> Space:
    directories = filter(None, (launch.sandbox, launch.writable_layer))
    found = [trees.measure_and_count(Path(directory), keep_going) for directory in directories]
    return Space(sum(measure.size for measure, _ in found), sum(count for _, count in found))


class OpenFiles:
    """Good for one round of looks, since the ids of mounts are used again."""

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
        """None if no mount of it is listed, as for a pipe."""
        details = read_proc(pid, f"fdinfo/{descriptor}")
        mount = details.partition(b"\nmnt_id:\t")[2].partition(b"\n")[0]
        if mount not in self._file_systems:
            listed = {b"%d" % each.id: each.device for each in read_mounts(pid)}
            self._file_systems |= {mount: None} | listed
        return self._file_systems[mount]
