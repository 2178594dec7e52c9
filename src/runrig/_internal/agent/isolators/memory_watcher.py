"""Holding containers to their memory by polling /proc, where no cgroup does it.

What counts is anonymous and shared memory, and for a job's task its swap, but not the page cache.
There are two measures. `resident_bytes` is cheap and can only be too high, so it is taken for every
container, several times a second. One that seems to be over its limit is then measured by
`proportional_bytes`, which is exact and slow, and is reported only if that agrees. The interval of
each grows with its cost.
"""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from runrig._internal.agent.container_types import Limitation
from runrig._internal.agent.isolators.cgroups import limits
from runrig._internal.agent.isolators.interface import Isolator, Launch, OnLimitation
from runrig._internal.agent.isolators.workspaces import Workspaces, write_atomically
from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.logs import Logger
from runrig._internal.supervisor.linux.markers import ProcessScan
from runrig._internal.supervisor.linux.processes import (
    is_alive,
    process_tree,
    read_proc,
    start_time_of,
)

_MIN_INTERVAL = 0.1
_IDLE_PER_CPU_SECOND = 30  # So that looking takes a thirtieth of a CPU at most.
_HIGHEST_LIMIT = "memory_limit"  # In the workspace of one whose resources have shrunk.
_log = Logger(__name__)


@dataclass(slots=True, eq=False)
class _Watched:
    """A container that is being watched."""

    launch: Launch
    limit: int | None  # None if it has none of its own.
    start_time: int | None = None  # Of its first process.
    has_exited: bool = False
    measure_due_at: float = 0.0
    used: int | None = None  # Once that was too much.


class MemoryWatcher(Isolator):
    """Reports each container that holds more memory than its limit."""

    def __init__(self, workspaces: Workspaces, covers: Callable[[Launch], bool]) -> None:
        """Watch the containers that `covers` picks, which must be all of a group's or none."""
        self._workspaces, self._covers = workspaces, covers
        self._watched: dict[str, _Watched] = {}
        self._polling: asyncio.Task[None] | None = None
        self._measuring: asyncio.Task[None] | None = None

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        self._report = report
        for launch in running.values():
            self.prepare(launch)
            watched = self._watched.get(launch.id)
            if watched and (record := self._workspaces.find(launch, _HIGHEST_LIMIT)):
                with contextlib.suppress(OSError, ValueError):
                    watched.limit = watched.limit and max(watched.limit, int(record.read_bytes()))

    def prepare(self, launch: Launch) -> None:
        if self._covers(launch):
            self._watched[launch.id] = _Watched(launch, _limit_of(launch))
            if self._polling is None or self._polling.done():
                self._polling = _start(self._poll())

    def update(self, launch: Launch) -> None:
        if watched := self._watched.get(launch.id):
            limit = _limit_of(launch)  # Lowering it could kill an executor whose task has ended.
            watched.limit = limit and max(limit, watched.limit or 0)
            if watched.limit and watched.limit != limit:
                write_atomically(
                    self._workspaces.of(launch) / _HIGHEST_LIMIT, b"%d" % watched.limit
                )

    def usage(self, launch: Launch) -> dict[str, Any]:
        watched = self._watched.get(launch.id)
        return {"mem_limit_bytes": watched.limit} if watched and watched.limit else {}

    def limitation(self, launch: Launch) -> Limitation | None:
        watched = self._watched.get(launch.id)
        if watched and watched.limit and watched.used:
            return limits.memory_limitation(watched.limit, watched.used)
        return None

    def destroy(self, launch: Launch) -> None:
        if (watched := self._watched.pop(launch.id, None)) and watched.used:
            launch.peak_memory_bytes = max(watched.used, launch.peak_memory_bytes or 0)

    async def close(self) -> None:
        await cancel_and_wait(self._polling, self._measuring, ignore_errors=True)

    async def _poll(self) -> None:
        cost = 0.0
        while self._watched:
            await asyncio.sleep(max(_MIN_INTERVAL, _IDLE_PER_CPU_SECOND * cost))
            suspects, cost = await asyncio.to_thread(_find_suspects, list(self._watched.values()))
            if suspects and (self._measuring is None or self._measuring.done()):
                self._measuring = _start(self._measure_exactly(suspects))  # It can take seconds.

    async def _measure_exactly(self, suspects: dict[_Watched, set[int]]) -> None:
        """Measure the suspects exactly, and report those that are over their limits."""
        for watched, processes in suspects.items():
            used, cost = await asyncio.to_thread(
                _measure_exactly, processes, bool(watched.launch.job)
            )
            delay = _IDLE_PER_CPU_SECOND * cost * len(suspects)
            watched.measure_due_at = time.monotonic() + delay
            is_there = self._watched.get(watched.launch.id) is watched
            if is_there and watched.limit and used > watched.limit:
                watched.used = used
                self._report(watched.launch.id, limits.memory_limitation(watched.limit, used))


def _start(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    def log_failure(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            _log.error("Failed to look at the memory of containers", exc_info=error)

    (task := asyncio.create_task(work)).add_done_callback(log_failure)
    return task


def _limit_of(launch: Launch) -> int | None:
    has_limits = launch.kind != "inside" and limits.has_limits(launch)
    return limits.memory_limits(launch)[1] if has_limits else None


def _find_suspects(containers: list[_Watched]) -> tuple[dict[_Watched, set[int]], float]:
    """Return the containers that may hold too much, with their pids, and the CPU time spent."""
    began, scan = time.thread_time(), ProcessScan()
    members: dict[str, set[int]] = {}
    for watched in containers:
        processes = _processes_of(watched, scan)
        holder: Launch | None = watched.launch
        while holder:  # A nested container counts for those around it too.
            members.setdefault(holder.id, set()).update(processes)
            holder = holder.parent
    suspects, now = {}, time.monotonic()
    for watched in containers:
        if watched.limit and not watched.used and watched.measure_due_at <= now:
            held = members[watched.launch.id]
            if resident_bytes(held, bool(watched.launch.job)) > watched.limit:
                suspects[watched] = held
    return suspects, time.thread_time() - began


def _processes_of(watched: _Watched, scan: ProcessScan) -> list[int]:
    """Return a container's processes.

    Those of a job's task may run on after the first has ended.
    """
    if not (pid := watched.launch.pid):
        return []
    if watched.has_exited:
        marked = scan.processes_with({watched.launch.id}) if watched.launch.job else ()
        return [member for pid in marked for member in process_tree(pid)]
    watched.start_time = watched.start_time or start_time_of(pid)
    watched.has_exited = not is_alive(pid, watched.start_time)  # Most are gone by the next look.
    return [] if watched.has_exited else process_tree(pid)


def _measure_exactly(processes: set[int], with_swap: bool) -> tuple[int, float]:
    """Return what the processes hold, and the CPU time that measuring took."""
    began = time.thread_time()
    return proportional_bytes(processes, with_swap), time.thread_time() - began


_SIZE_LINE = re.compile(rb"\n(PPid|Rss\w+|VmSize|VmSwap|Pss\w*|SwapPss|LazyFree):\s+(\d+)")
_KILOBYTE = 1024


class _ProcessMemory(NamedTuple):
    """What one process holds, in bytes, with its share of the pages that others have too."""

    held: int
    parent: int
    space: tuple[bytes, int, int] | None  # Its addresses and sizes. None if it may not be read.


def resident_bytes(processes: Iterable[int], with_swap: bool) -> int:
    """Return an upper bound of what processes hold, in which a page counts for each sharer."""
    return sum(_resident(_status(pid)[1], with_swap) for pid in processes)


def proportional_bytes(processes: Iterable[int], with_swap: bool) -> int:
    """Return what processes hold, with each shared page divided among those that share it.

    The kernel walks all their pages for this. A process's share grows when a sharer ends, so one
    pass could count a page twice. Hence the second, of which the lesser figure stands.
    """
    first = _held_by_process(processes, with_swap)
    second = _held_by_process(first, with_swap)
    return sum(min(held, first[pid]) for pid, held in second.items())


def _held_by_process(processes: Iterable[int], with_swap: bool) -> dict[int, int]:
    shares = {pid: share for pid in processes if (share := _process_memory(pid, with_swap))}
    held = {}
    for pid, share in shares.items():
        # Between `vfork` and `exec`, a child is in its parent's memory, and shows it as its own.
        parent = shares.get(share.parent)
        if share.space and not (parent and parent.space == share.space):
            held[pid] = share.held
    # What these share is not known, so only the largest is sure to count.
    if unreadable := [(share.held, pid) for pid, share in shares.items() if not share.space]:
        most, pid = max(unreadable)
        held[pid] = most
    return held


def _process_memory(pid: int, with_swap: bool) -> _ProcessMemory | None:
    thread, status = _status(pid)
    if not status:
        return None
    try:
        text = _rollup(thread)
    except (PermissionError, FileNotFoundError):  # It is not dumpable, or Linux is before 4.14.
        held = _resident(_status(pid)[1], with_swap)
        return _ProcessMemory(held, status[b"PPid"], None)
    except OSError:
        return None
    if not (sizes := _parse_sizes(text)):
        return None
    if b"Pss_Anon" in sizes:
        held = sizes[b"Pss_Anon"] + sizes[b"Pss_Shmem"]
    else:  # Before Linux 5.3.
        held = sizes[b"Pss"] - status[b"RssFile"]
    held += sizes.get(b"SwapPss", 0) * with_swap - sizes.get(b"LazyFree", 0)
    space = text.partition(b" ")[0], status[b"VmSize"], status[b"RssFile"]
    return _ProcessMemory(max(held, 0) * _KILOBYTE, status[b"PPid"], space)


def _rollup(thread: int) -> bytes:
    with open(f"/proc/{thread}/smaps_rollup", "rb", 0) as file:
        return file.readall()


def _resident(status: dict[bytes, int], with_swap: bool) -> int:
    names = (b"RssAnon", b"RssShmem", *[b"VmSwap"] * with_swap)
    return sum(status.get(name, 0) for name in names) * _KILOBYTE


def _status(pid: int) -> tuple[int, dict[bytes, int]]:
    """Return a thread that shows the process's memory, and its sizes.

    An ended first one does not.
    """
    if b"RssAnon" in (status := _parse_sizes(read_proc(pid, "status"))):
        return pid, status
    with suppress(OSError):
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            if b"RssAnon" in (status := _parse_sizes(read_proc(thread, "status"))):
                return thread, status
    return pid, {}


def _parse_sizes(text: bytes) -> dict[bytes, int]:
    return {name: int(number) for name, number in _SIZE_LINE.findall(text)}
