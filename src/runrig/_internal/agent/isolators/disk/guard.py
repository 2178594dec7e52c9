"""Keeping the disk that holds jobs' output from filling.

The guard polls the free space, more often the less there is, and acts at three watermarks:

    low     it has each `Reclaimable` give up what can be had again
    brink   it kills the tasks that are racing towards the end
    floor   it kills those that still write, frees its reserve, and takes no new task of a job

It never gives up output. `writers` tells which tasks are to blame. A task that fails by itself on a
full disk is reported as out of disk too, so that its owner learns the cause.
"""

import asyncio
import contextlib
import math
import os
import signal
import stat
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Protocol

from runrig._internal.agent.container_types import Limitation
from runrig._internal.agent.isolators.disk.free_space import FreeSpace, Space
from runrig._internal.agent.isolators.disk.writers import DiskWriters, ListProcesses
from runrig._internal.agent.isolators.interface import Isolator, Launch, OnLimitation
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.logs import Logger
from runrig._internal.supervisor.linux.processes import send_signal

_MB = 2**20
# For each second. The next poll comes before the disk could fill at this rate.
_MAX_WRITE_RATE = Space(8000 * _MB, 200_000)
_IDLE_INTERVAL, _STEADY_INTERVAL, _MIN_INTERVAL = 0.5, 0.01, 0.002
_SECONDS_AHEAD = 1.0  # Space is reclaimed for so long at the present rate of writing.
_RECLAIM_INTERVAL = 5.0
_SAMPLE_INTERVAL = 30.0  # On a low disk whose free space stays the same.
# From meeting a full disk to the exit that it causes: for any task, and for one that says so.
_SECONDS_TO_FAIL, _SECONDS_TO_COMPLAIN = 1.0, 30.0
_FULL = Space(64 * 1024, 1)
_CRASHES = (signal.SIGABRT, signal.SIGBUS)  # As from a failed write, or one to a mapped file.
_ADVICE = "write less there, or free some with runrig rm"

_log = Logger(__name__)


class Reclaimable(Protocol):
    """Something that holds disk space which the agent can do without."""

    @property
    def disk(self) -> Path:
        """A path on the disk that it uses."""

    def reclaim(self, is_enough: Callable[[], bool]) -> Awaitable[None]:
        """Free space, until `is_enough` says so or nothing is left to give up."""


class DiskGuard(Isolator):
    """Watches the disk of jobs' sandboxes. `problem` is part of the agent's condition."""

    def __init__(self, sandboxes: Sandboxes, processes: ListProcesses) -> None:
        self.reclaimables: list[Reclaimable] = []  # In the order in which they are given up.
        self.problem: str | None = None  # Why the agent can take no new task of a job.
        self.on_problem: Callable[[str | None], None] = lambda problem: None
        self._sandboxes, self._processes = sandboxes, processes
        self._disk = FreeSpace(sandboxes.jobs_disk)
        self._writers = DiskWriters(sandboxes.jobs_disk, processes, self._on_measured)
        self._blamed: dict[str, Limitation] = {}  # For filling the disk, by container.
        self._timer: asyncio.TimerHandle | None = None
        self._reclaiming: asyncio.Task[None] | None = None
        self._last_poll = (time.monotonic(), self._disk.available())
        self._sampled_at = self._reclaimed_at = self._short_at = self._full_at = -math.inf
        self._has_new_sample = False  # Tasks have been measured since they were last judged.

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        self._report = report
        for launch in running.values():
            if self._sandboxes.is_job_sandbox(launch.sandbox) and not launch.parent:
                self._writers.add(launch, is_new=False)
        self._poll()

    def prepare(self, launch: Launch) -> None:
        if launch.job and not launch.parent:
            is_first = not self._writers
            self._writers.add(launch, is_new=True)
            if is_first:
                self._poll()

    def limitation(self, launch: Launch) -> Limitation | None:
        """Blame the disk for a task's end, if it was full then. That can happen between polls."""
        if launch.parent or not self._sandboxes.is_job_sandbox(launch.sandbox):
            return None
        if launch.id in self._blamed or launch.wait_status is None:
            return self._blamed.get(launch.id)
        now, available = time.monotonic(), self._measure()
        was_full = now - self._full_at < _SECONDS_TO_FAIL
        if was_full:
            self._writers.sample_if_changed(available, now)
            self._has_new_sample = True
            if launch in self._writers.culprits(available, self._disk.watermarks, now):
                return self._blame(launch, "It filled its agent's disk")
        was_short = now - self._short_at < _SECONDS_TO_COMPLAIN
        if not _has_failed(launch.wait_status):
            return None
        if was_full or (was_short and _logged_no_space(launch)):
            return _limitation("It failed while its agent's disk was full")
        return None

    def has_filled_disk(self, launch: Launch) -> bool:
        return launch.id in self._blamed

    def destroy(self, launch: Launch) -> None:
        self._writers.remove(launch)
        if self._blamed.pop(launch.id, None):
            self._poll_in(0)

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._writers.close()
        self._disk.release_reserve()
        await cancel_and_wait(self._reclaiming)

    def _measure(self) -> Space:
        """Return the free space, and note the time if that is short or gone."""
        available = self._disk.available()
        if available.is_under(self._disk.watermarks.brink):
            self._short_at = time.monotonic()
            if self._disk.free.is_under(_FULL):
                self._full_at = self._short_at
        return available

    def _poll_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._poll)

    def _poll(self) -> None:
        delay = _IDLE_INTERVAL
        try:
            delay = self._check_disk()
        except OSError as error:
            self._set_problem(f"its disk cannot be read ({error.strerror})")
        finally:
            self._poll_in(delay)

    def _check_disk(self) -> float:
        """Measure the disk, act on each watermark, and return the seconds until the next poll."""
        now, available = time.monotonic(), self._measure()
        watermarks = self._disk.watermarks
        then, before = self._last_poll
        self._last_poll = now, available
        is_at_floor = available.is_under(watermarks.floor)
        if is_at_floor:
            self._disk.release_reserve()

        is_due = available.is_under(watermarks.low) and now >= self._sampled_at + _SAMPLE_INTERVAL
        if has_moved := self._writers.sample_if_changed(available, now, force=is_due):
            self._sampled_at, self._has_new_sample = now, True

        # Aim for the low watermark, or for what the tasks will write soon if that is more.
        span = max(now - then, _STEADY_INTERVAL) / _SECONDS_AHEAD if self._writers else math.inf
        ahead = (int((old - new) / span) for old, new in zip(before, available, strict=True))
        wanted = Space(*map(_clamp, ahead, watermarks.low))

        # While space is being reclaimed, that may yet give a task what it needs.
        if self._has_new_sample and (is_at_floor or self._reclaiming is None):
            self._has_new_sample = False
            for launch in self._writers.culprits(available, watermarks, now):
                self._kill(launch, available)
        if available.is_under(wanted):
            self._reclaim_soon(wanted, now, has_moved)

        if is_at_floor:
            missing = "space" if available.bytes < watermarks.floor.bytes else "inodes"
            self._set_problem(f"its disk has next to no free {missing}")
        elif not (self.problem and available.is_under(watermarks.clear)):
            self._set_problem(None)
            self._disk.hold_reserve()

        if not self._writers:
            return _IDLE_INTERVAL
        shortest = _MIN_INTERVAL if available.is_under(before) else _STEADY_INTERVAL
        soonest = min(left / rate for left, rate in zip(available, _MAX_WRITE_RATE, strict=True))
        return min(max(soonest, shortest), _IDLE_INTERVAL)

    def _on_measured(self) -> None:
        with contextlib.suppress(OSError):
            self._writers.record_sample(self._measure(), time.monotonic())
        self._has_new_sample = True
        self._poll_in(0)

    def _set_problem(self, problem: str | None) -> None:
        if problem == self.problem:
            return
        self.problem = problem
        if problem:
            _log.warning("The agent takes no new task of a job: {}", problem)
        else:
            _log.info("The agent has room for the tasks of jobs again")
        self.on_problem(problem)

    def _reclaim_soon(self, wanted: Space, now: float, has_moved: bool) -> None:
        is_due = has_moved or now >= self._reclaimed_at + _RECLAIM_INTERVAL
        if is_due and self._reclaiming is None:
            self._reclaimed_at = now
            self._reclaiming = asyncio.create_task(self._reclaim(wanted))

    async def _reclaim(self, wanted: Space) -> None:
        def is_enough() -> bool:
            return not self._disk.available().is_under(wanted)

        try:
            for reclaimable in self.reclaimables:
                try:
                    if not is_enough() and self._disk.holds(reclaimable.disk):
                        await reclaimable.reclaim(is_enough)
                except OSError as error:
                    _log.warning("Cannot make room in {}: {}", reclaimable.disk, error)
        finally:
            self._reclaiming = None
            if self._timer and self._has_new_sample:
                self._reclaimed_at = time.monotonic()
                self._poll_in(0)

    def _kill(self, launch: Launch, available: Space) -> None:
        """Kill a task from here, since the usual way waits for a write to this very disk."""
        pids = self._processes(launch)
        lacks_inodes = available.bytes >= self._disk.watermarks.brink.bytes
        left = f"{available.files} inodes" if lacks_inodes else f"{available.bytes / _MB:.1f}MB"
        cause = f"It was about to fill its agent's disk, which had {left} left"
        for pid in pids:
            send_signal(pid, signal.SIGKILL)
        self._report(launch.id, self._blame(launch, cause))

    def _blame(self, launch: Launch, cause: str) -> Limitation:
        _log.warning("Container {container_id} is out of disk: {}", cause, container_id=launch.id)
        self._writers.remove(launch)
        limitation = self._blamed[launch.id] = _limitation(cause)
        return limitation


def _clamp(ahead: int, low: int) -> int:
    """Bound the space to reclaim, so that a short burst on a half-empty disk costs nothing."""
    return min(max(ahead, low), 4 * low)


def _limitation(cause: str) -> Limitation:
    return Limitation("REASON_CONTAINER_LIMITATION_DISK", f"{cause}; {_ADVICE}")


def _has_failed(wait_status: int) -> bool:
    """Whether a task failed by itself, not by a signal from outside. Shells add 128 to those."""
    code = os.waitstatus_to_exitcode(wait_status)
    number = -code if code < 0 else code - 128
    return number in _CRASHES if 0 < number < signal.NSIG else code != 0


def _logged_no_space(launch: Launch) -> bool:
    """Whether the end of a task's stderr has the C library's text for ENOSPC."""
    with contextlib.suppress(OSError):
        file = os.open(f"{launch.sandbox}/stderr", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if stat.S_ISREG((status := os.fstat(file)).st_mode):
                end = os.pread(file, 4096, max(status.st_size - 4096, 0))
                return b"No space left on device" in end
        finally:
            os.close(file)
    return False
