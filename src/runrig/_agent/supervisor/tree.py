"""Processes and their descendants, as /proc shows them."""

import ctypes
import os
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def become_subreaper() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children(pid: int, thread: int | str) -> list[int]:
    with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb", 0) as file:
        return list(map(int, file.readall().split()))
    return []


def family(pid: int) -> list[int]:
    """A process and its descendants."""
    members = [pid]
    for member in members:
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{member}/task"):
                members += children(member, thread)
    return members


def birth_of(pid: int) -> int | None:
    """Its start time in clock ticks, which tells it from a later process of the same number."""
    with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb", 0) as file:
        return int(file.readall().rpartition(b") ")[2].split()[19])
    return None


def send_signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
