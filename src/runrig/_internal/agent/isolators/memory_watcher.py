"""Looks at each container's processes several times a second, and reports one that holds too much.

The pause between looks grows with their cost.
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

from runrig._internal.agent.isolators.cgroups import limits
from runrig._internal.agent.isolators.interface import Isolator, Launch, Limitation, OnLimitation
from runrig._internal.agent.isolators.workspaces import Workspaces, write_whole
from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.logs import Logger
from runrig._internal.supervisor.linux.markers import ProcessScan
from runrig._internal.supervisor.linux.processes import (
    is_alive,
    process_tree,
    read_proc,
    start_time_of,
)

_LEAST_PAUSE_SECONDS = 0.1
_PAUSE_FOR_EACH_SECOND = 30  # So that looking takes a thirtieth of a CPU at most.
_HIGHEST_LIMIT = "memory_limit"  # In the workspace of one whose resources have shrunk.
_log = Logger(__name__)


@dataclass(slots=True, eq=False)
class _Watched:
    launch: Launch
    limit: int | None  # None if it has none of its own.
    birth: int | None = None  # Of its first process.
    has_exited: bool = False
    count_due_at: float = 0.0
    used: int | None = None  # Once that was too much.


class MemoryWatcher(Isolator):
    def __init__(self, workspaces: Workspaces, covers: Callable[[Launch], bool]) -> None:
        """It `covers` all of a group's containers or none. The swap of a job's task counts too."""
        self._workspaces, self._covers = workspaces, covers
        self._watched: dict[str, _Watched] = {}
        self._looking: asyncio.Task[None] | None = None
        self._counting: asyncio.Task[None] | None = None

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
            if self._looking is None or self._looking.done():
                self._looking = _start(self._keep_looking())

    def update(self, launch: Launch) -> None:
        if watched := self._watched.get(launch.id):
            limit = _limit_of(launch)  # Lowering it could kill an executor whose task has ended.
            watched.limit = limit and max(limit, watched.limit or 0)
            if watched.limit and watched.limit != limit:
                write_whole(self._workspaces.of(launch) / _HIGHEST_LIMIT, b"%d" % watched.limit)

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
        await cancel_and_wait(self._looking, self._counting, ignore_errors=True)

    async def _keep_looking(self) -> None:
        cost = 0.0
        while self._watched:
            await asyncio.sleep(max(_LEAST_PAUSE_SECONDS, _PAUSE_FOR_EACH_SECOND * cost))
            suspects, cost = await asyncio.to_thread(_look, list(self._watched.values()))
            if suspects and (self._counting is None or self._counting.done()):
                self._counting = _start(self._count(suspects))  # It can take seconds.

    async def _count(self, suspects: dict[_Watched, set[int]]) -> None:
        for watched, processes in suspects.items():
            used, cost = await asyncio.to_thread(_count, processes, bool(watched.launch.job))
            rest = _PAUSE_FOR_EACH_SECOND * cost * len(suspects)
            watched.count_due_at = time.monotonic() + rest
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


def _look(everything: list[_Watched]) -> tuple[dict[_Watched, set[int]], float]:
    """Those that may hold too much, with their processes; and the CPU seconds that it took."""
    began, census = time.thread_time(), ProcessScan()
    members: dict[str, set[int]] = {}
    for watched in everything:
        processes = _processes_of(watched, census)
        holder: Launch | None = watched.launch
        while holder:  # A nested container counts for those around it too.
            members.setdefault(holder.id, set()).update(processes)
            holder = holder.parent
    suspects, now = {}, time.monotonic()
    for watched in everything:
        if watched.limit and not watched.used and watched.count_due_at <= now:
            held = members[watched.launch.id]
            if resident_bytes(held, bool(watched.launch.job)) > watched.limit:
                suspects[watched] = held
    return suspects, time.thread_time() - began


def _processes_of(watched: _Watched, census: ProcessScan) -> list[int]:
    """All are beneath the first, until that ends. Those of a job's task may then run on."""
    if not (pid := watched.launch.pid):
        return []
    if watched.has_exited:
        bearers = census.bearers({watched.launch.id}) if watched.launch.job else ()
        return [member for bearer in bearers for member in process_tree(bearer)]
    watched.birth = watched.birth or start_time_of(pid)
    watched.has_exited = not is_alive(pid, watched.birth)  # Most are gone by the next look.
    return [] if watched.has_exited else process_tree(pid)


def _count(processes: set[int], with_swap: bool) -> tuple[int, float]:
    began = time.thread_time()
    return proportional_bytes(processes, with_swap), time.thread_time() - began


_FIGURE = re.compile(rb"\n(PPid|Rss\w+|VmSize|VmSwap|Pss\w*|SwapPss|LazyFree):\s+(\d+)")
_KILOBYTE = 1024


class _Share(NamedTuple):
    held: int
    parent: int
    space: tuple[bytes, int, int] | None  # Its addresses and sizes. None if it may not be read.


def resident_bytes(processes: Iterable[int], with_swap: bool) -> int:
    """Quick, from the kernel's counters, but a page counts for each process that has it."""
    return sum(_whole(_status(pid)[1], with_swap) for pid in processes)


def proportional_bytes(processes: Iterable[int], with_swap: bool) -> int:
    """Each page counts once, or in part if others share it. The kernel walks them all for this.

    A process's share grows when a sharer ends, so one pass could count a page twice. Hence the
    second, of which the lesser figure stands.
    """
    first = _shares(processes, with_swap)
    second = _shares(first, with_swap)
    return sum(min(held, first[pid]) for pid, held in second.items())


def _shares(processes: Iterable[int], with_swap: bool) -> dict[int, int]:
    shares = {pid: share for pid in processes if (share := _share_of(pid, with_swap))}
    held = {}
    for pid, share in shares.items():
        # Between `vfork` and `exec`, a child is in its parent's memory, and shows it as its own.
        parent = shares.get(share.parent)
        if share.space and not (parent and parent.space == share.space):
            held[pid] = share.held
    # What these share is not known, so only the largest is sure to count.
    if closed := [(share.held, pid) for pid, share in shares.items() if not share.space]:
        most, pid = max(closed)
        held[pid] = most
    return held


def _share_of(pid: int, with_swap: bool) -> _Share | None:
    thread, status = _status(pid)
    if not status:
        return None
    try:
        text = _rollup(thread)
    except (PermissionError, FileNotFoundError):  # It is not dumpable, or Linux is before 4.14.
        held = _whole(_status(pid)[1], with_swap)
        return _Share(held, status[b"PPid"], None)
    except OSError:
        return None
    if not (sizes := _figures(text)):
        return None
    if b"Pss_Anon" in sizes:
        held = sizes[b"Pss_Anon"] + sizes[b"Pss_Shmem"]
    else:  # Before Linux 5.3.
        held = sizes[b"Pss"] - status[b"RssFile"]
    held += sizes.get(b"SwapPss", 0) * with_swap - sizes.get(b"LazyFree", 0)
    space = text.partition(b" ")[0], status[b"VmSize"], status[b"RssFile"]
    return _Share(max(held, 0) * _KILOBYTE, status[b"PPid"], space)


def _rollup(thread: int) -> bytes:
    with open(f"/proc/{thread}/smaps_rollup", "rb", 0) as file:
        return file.readall()


def _whole(status: dict[bytes, int], with_swap: bool) -> int:
    names = (b"RssAnon", b"RssShmem", *[b"VmSwap"] * with_swap)
    return sum(status.get(name, 0) for name in names) * _KILOBYTE


def _status(pid: int) -> tuple[int, dict[bytes, int]]:
    """A thread that shows the process's memory, as the first does not once it has ended."""
    if b"RssAnon" in (status := _figures(read_proc(pid, "status"))):
        return pid, status
    with suppress(OSError):
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            if b"RssAnon" in (status := _figures(read_proc(thread, "status"))):
                return thread, status
    return pid, {}


def _figures(text: bytes) -> dict[bytes, int]:
    return {name: int(number) for name, number in _FIGURE.findall(text)}
