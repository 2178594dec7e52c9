"""Processes and their descendants, as /proc shows them."""

from __future__ import annotations

import ctypes
import os
import signal
import time
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl
_protected: set[int] = set()  # As last seen.


def become_subreaper() -> None:
    """Have this process's orphaned descendants fall to it, and not to init."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def all_processes() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def children(pid: int, thread: int | str) -> list[int]:
    """Return the children that one thread of a process has."""
    with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb", 0) as file:
        return list(map(int, file.readall().split()))
    return []


def process_tree(pid: int) -> list[int]:
    """Return a process and its descendants, parents before their children."""
    members = [pid]
    for member in members:
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{member}/task"):
                members += children(member, thread)
    return members


def read_proc(pid: int, name: str) -> bytes:
    """Return a file of /proc/PID, or nothing if the process has gone or may not be looked at."""
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb", 0) as file:
        return file.readall()
    return b""


def _status_of(pid: int) -> list[bytes]:
    return read_proc(pid, "stat").rpartition(b") ")[2].split()


def start_time_of(pid: int) -> int | None:
    """Return a process's start in clock ticks, which tells it from a later one of the same pid."""
    return int(fields[19]) if (fields := _status_of(pid)) else None


def cpu_ticks_of(pid: int) -> int:
    """Return the clock ticks that a process has run for, with the children that it waited for."""
    return sum(map(int, _status_of(pid)[11:15]))


def parent_of(pid: int) -> int | None:
    return int(fields[1]) if (fields := _status_of(pid)) else None


def session_of(pid: int) -> int | None:
    with suppress(OSError):
        return os.getsid(pid)
    return None


def open_file_of(pid: int, descriptor: int) -> str:
    """Return what a process has open as this descriptor, such as `pipe:[INODE]`."""
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return ""


def is_same_file(path: str, other: str) -> bool:
    with suppress(OSError, ValueError):
        return os.path.samefile(path, other)
    return False


def sees(pid: int, path: str) -> bool:
    """Return whether a path leads to the same file for a process as for us, in any namespace."""
    return path.startswith("/") and is_same_file(f"/proc/{pid}/root{path}", path)


def is_alive(pid: int, start_time: int | None = None) -> bool:
    """Return whether a process runs and, if a start time is given, is the one that had it.

    A process whose first thread has ended looks like a zombie, but has other threads.
    """
    fields = _status_of(pid)
    if not fields or start_time not in (None, int(fields[19])):
        return False
    return fields[0] not in b"ZX" or int(fields[17]) > 1


def is_protected(pid: int) -> bool:
    """Return whether a signal to `pid` could reach process 1, this process or an ancestor.

    As for `kill`, a negative number is a process group, 0 is our own, and -1 is everyone.
    """
    global _protected
    if abs(pid) <= 1:
        return True
    # A process gains no ancestors, but the number of one that has ended may be used again.
    if pid in _protected or os.getpid() not in _protected:
        _protected = _lineage()
    return pid in _protected


def _lineage() -> set[int]:
    """Return this process and its ancestors, and their groups as negative numbers."""
    found, pid = {os.getpid(), -os.getpgrp()}, os.getppid()
    while pid and pid not in found:
        found.add(pid)
        with suppress(OSError):
            found.add(-os.getpgid(pid))
        pid = parent_of(pid) or 0
    return found


def send_signal(pid: int, number: int) -> None:
    """Signal a process, or a group if `pid` is negative, unless that is protected."""
    if not is_protected(pid):
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill_trees(find: Callable[[], set[int]], deadline: float) -> set[int]:
    """Kill what `find` returns, with all descendants, until none is left. Return any survivors.

    It gives up at the `deadline`, a monotonic time.
    """
    roots = find()
    while victims := _stop_trees(roots):
        for pid in victims:
            send_signal(pid, signal.SIGKILL)
        if time.monotonic() > deadline:
            break
        time.sleep(0.01)
        roots = {*filter(is_alive, victims), *find()}
    return victims


def _stop_trees(roots: set[int]) -> set[int]:
    """Stop these processes and their descendants, and return them all.

    Stopped, none can fork out of sight while its ancestors are killed.
    """
    stopped: set[int] = set()
    for _ in range(100):
        if not (found := {pid for root in roots for pid in process_tree(root)} - stopped):
            break
        for pid in found:
            send_signal(pid, signal.SIGSTOP)
        stopped |= found
    return stopped
