"""Keeping the disk that holds jobs' output from filling.

As the room shrinks, the agent gives up what can be had again, then takes no new task of a job, and
ends the tasks that are about to use up the rest. It never gives up output.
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

from runrig._internal.agent.isolators.disk.free_space import FreeSpace, Space
from runrig._internal.agent.isolators.disk.writers import DiskWriters, ListProcesses
from runrig._internal.agent.isolators.interface import Isolator, Launch, Limitation, OnLimitation
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.logs import Logger
from runrig._internal.supervisor.linux.processes import send_signal

_MB = 2**20
_FASTEST = Space(8000 * _MB, 200_000)  # A second's use. The next look comes before it would fill.
_IDLE_PAUSE, _STEADY_PAUSE, _SHORTEST_PAUSE = 0.5, 0.01, 0.002
_SECONDS_AHEAD = 1.0  # Room is made for so long at the present rate.
_SECONDS_BETWEEN_RELIEFS = 5.0
_SECONDS_BETWEEN_SAMPLES = 30.0  # On a low disk whose room stays the same.
# From meeting a full disk to the exit that it causes: for any task, and for one that says so.
_SECONDS_TO_FAIL, _SECONDS_TO_COMPLAIN = 1.0, 30.0
_FULL = Space(64 * 1024, 1)
_CRASHES = (signal.SIGABRT, signal.SIGBUS)  # As from a failed write, or one to a mapped file.
_ADVICE = "write less there, or free some with runrig rm"

_log = Logger(__name__)


class Reclaimable(Protocol):
    @property
    def disk(self) -> Path: ...

    def reclaim(self, is_enough: Callable[[], bool]) -> Awaitable[None]: ...


class DiskGuard(Isolator):
    def __init__(self, sandboxes: Sandboxes, processes: ListProcesses) -> None:
        self.reclaimables: list[Reclaimable] = []  # In the order in which they are given up.
        self.problem: str | None = None  # Why the agent can take no new task of a job.
        self.on_problem: Callable[[str | None], None] = lambda problem: None
        self._sandboxes, self._processes = sandboxes, processes
        self._disk = FreeSpace(sandboxes.jobs_disk)
        self._writers = DiskWriters(sandboxes.jobs_disk, processes, self._on_measured)
        self._ended: dict[str, Limitation] = {}  # For filling the disk, by container.
        self._timer: asyncio.TimerHandle | None = None
        self._relief: asyncio.Task[None] | None = None
        self._last_look = (time.monotonic(), self._disk.room())
        self._sampled_at = self._relieved_at = self._short_at = self._full_at = -math.inf
        self._has_news = False  # Tasks have been measured since they were last judged.

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        self._report = report
        for launch in running.values():
            if self._sandboxes.is_job_sandbox(launch.sandbox) and not launch.parent:
                self._writers.add(launch, is_new=False)
        self._look()

    def prepare(self, launch: Launch) -> None:
        if launch.job and not launch.parent:
            is_first = not self._writers
            self._writers.add(launch, is_new=True)
            if is_first:
                self._look()

    def limitation(self, launch: Launch) -> Limitation | None:
        """A task can meet the end of the disk, and exit, between two looks."""
        if launch.parent or not self._sandboxes.is_job_sandbox(launch.sandbox):
            return None
        if launch.id in self._ended or launch.wait_status is None:
            return self._ended.get(launch.id)
        now, room = time.monotonic(), self._room()
        was_full = now - self._full_at < _SECONDS_TO_FAIL
        if was_full:
            self._writers.follow(room, now)
            self._has_news = True
            if launch in self._writers.culprits(room, self._disk.lines, now):
                return self._condemn(launch, "It filled its agent's disk")
        was_short = now - self._short_at < _SECONDS_TO_COMPLAIN
        if _has_failed(launch.wait_status) and (was_full or (was_short and _complains(launch))):
            return _limitation("It failed while its agent's disk was full")
        return None

    def has_filled_disk(self, launch: Launch) -> bool:
        return launch.id in self._ended

    def destroy(self, launch: Launch) -> None:
        self._writers.remove(launch)
        if self._ended.pop(launch.id, None):
            self._look_in(0)

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._writers.close()
        self._disk.release_reserve()
        await cancel_and_wait(self._relief)

    def _room(self) -> Space:
        room = self._disk.room()
        if room.is_under(self._disk.lines.brink):
            self._short_at = time.monotonic()
            if self._disk.free.is_under(_FULL):
                self._full_at = self._short_at
        return room

    def _look_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look)

    def _look(self) -> None:
        pause = _IDLE_PAUSE
        try:
            pause = self._take_stock()
        except OSError as error:
            self._announce(f"its disk cannot be read ({error.strerror})")
        finally:
            self._look_in(pause)

    def _take_stock(self) -> float:
        """Return the seconds until the next look."""
        now, room = time.monotonic(), self._room()
        lines, (then, before) = self._disk.lines, self._last_look
        self._last_look = now, room
        if room.is_under(lines.floor):
            self._disk.release_reserve()
        is_due = room.is_under(lines.low) and now >= self._sampled_at + _SECONDS_BETWEEN_SAMPLES
        if has_moved := self._writers.follow(room, now, afresh=is_due):
            self._sampled_at, self._has_news = now, True
        span = max(now - then, _STEADY_PAUSE) / _SECONDS_AHEAD if self._writers else math.inf
        ahead = (int((old - new) / span) for old, new in zip(before, room, strict=True))
        wanted = Space(*map(_clamp, ahead, lines.low))
        # What is being given up may yet leave a task the room that it needs.
        if self._has_news and (self._relief is None or room.is_under(lines.floor)):
            self._has_news = False
            for launch in self._writers.culprits(room, lines, now):
                self._end(launch, room)
        if room.is_under(wanted):
            self._relieve_soon(wanted, now, has_moved)
        if room.is_under(lines.floor):
            lack = "space" if room.bytes < lines.floor.bytes else "inodes"
            self._announce(f"its disk has next to no free {lack}")
        elif not (self.problem and room.is_under(lines.clear)):
            self._announce(None)
            self._disk.hold_reserve()
        if not self._writers:
            return _IDLE_PAUSE
        shortest = _SHORTEST_PAUSE if room.is_under(before) else _STEADY_PAUSE
        soonest = min(left / rate for left, rate in zip(room, _FASTEST, strict=True))
        return min(max(soonest, shortest), _IDLE_PAUSE)

    def _on_measured(self) -> None:
        with contextlib.suppress(OSError):
            self._writers.note(self._room(), time.monotonic())
        self._has_news = True
        self._look_in(0)

    def _announce(self, problem: str | None) -> None:
        if problem == self.problem:
            return
        self.problem = problem
        if problem:
            _log.warning("The agent takes no new task of a job: {}", problem)
        else:
            _log.info("The agent has room for the tasks of jobs again")
        self.on_problem(problem)

    def _relieve_soon(self, wanted: Space, now: float, has_moved: bool) -> None:
        is_due = has_moved or now >= self._relieved_at + _SECONDS_BETWEEN_RELIEFS
        if is_due and self._relief is None:
            self._relieved_at = now
            self._relief = asyncio.create_task(self._relieve(wanted))

    async def _relieve(self, wanted: Space) -> None:
        def is_enough() -> bool:
            return not self._disk.room().is_under(wanted)

        try:
            for expendable in self.reclaimables:
                try:
                    if not is_enough() and self._disk.holds(expendable.disk):
                        await expendable.reclaim(is_enough)
                except OSError as error:
                    _log.warning("Cannot make room in {}: {}", expendable.disk, error)
        finally:
            self._relief = None
            if self._timer and self._has_news:
                self._relieved_at = time.monotonic()
                self._look_in(0)

    def _end(self, launch: Launch, room: Space) -> None:
        """The signal goes from here, since the usual way waits for a write to this very disk."""
        pids = self._processes(launch)
        is_of_files = room.bytes >= self._disk.lines.brink.bytes
        left = f"{room.files} inodes" if is_of_files else f"{room.bytes / _MB:.1f}MB"
        cause = f"It was about to fill its agent's disk, which had {left} left"
        for pid in pids:
            send_signal(pid, signal.SIGKILL)
        self._report(launch.id, self._condemn(launch, cause))

    def _condemn(self, launch: Launch, cause: str) -> Limitation:
        _log.warning("Container {container_id} is out of disk: {}", cause, container_id=launch.id)
        self._writers.remove(launch)
        limitation = self._ended[launch.id] = _limitation(cause)
        return limitation


def _clamp(ahead: int, low: int) -> int:
    """So that a short burst on a half-empty disk costs nothing."""
    return min(max(ahead, low), 4 * low)


def _limitation(cause: str) -> Limitation:
    return Limitation("REASON_CONTAINER_LIMITATION_DISK", f"{cause}; {_ADVICE}")


def _has_failed(wait_status: int) -> bool:
    """By itself, and not by a signal from outside. A shell reports a signal as 128 and more."""
    code = os.waitstatus_to_exitcode(wait_status)
    number = -code if code < 0 else code - 128
    return number in _CRASHES if 0 < number < signal.NSIG else code != 0


def _complains(launch: Launch) -> bool:
    with contextlib.suppress(OSError):
        file = os.open(f"{launch.sandbox}/stderr", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if stat.S_ISREG((status := os.fstat(file)).st_mode):
                end = os.pread(file, 4096, max(status.st_size - 4096, 0))
                return b"No space left on device" in end
        finally:
            os.close(file)
    return False
