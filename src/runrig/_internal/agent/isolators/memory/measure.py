"""How much memory some processes hold, in bytes: anonymous and shared, but not the page cache."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from runrig._internal.supervisor.tree import read_proc

_FIGURE = re.compile(rb"\n(PPid|Rss\w+|VmSize|VmSwap|Pss\w*|SwapPss|LazyFree):\s+(\d+)")
_KILOBYTE = 1024


class _Share(NamedTuple):
    held: int
    parent: int
    space: tuple[bytes, int, int] | None  # Its addresses and sizes. None if it may not be read.


def at_most(processes: Iterable[int], with_swap: bool) -> int:
    """Quick, from the kernel's counters, but a page counts for each process that has it."""
    return sum(_whole(_status(pid)[1], with_swap) for pid in processes)


def fairly(processes: Iterable[int], with_swap: bool) -> int:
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
