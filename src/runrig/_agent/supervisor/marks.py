"""What shows which job's task a process comes from, once it has lost its parent.

A mark is its session, its cgroup, the sandbox that its environment names, or a pipe that it writes
to. A daemon sheds some of these, but seldom all.
"""

from __future__ import annotations

import os
import re

from runrig._agent.supervisor.tree import read_proc, session_of, target_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_CGROUP = re.compile(rb"/container-([^/\n]+)")


def marks_of_task(
    session: int | None, name: str, sandbox: str, pipes: Iterable[int]
) -> set[int | str]:
    marks: set[int | str] = {name, sandbox, *(f"pipe:[{inode}]" for inode in pipes)}
    return marks | {session} if session else marks


def marks_of(pid: int) -> set[int | str]:
    sandbox = (b"\0" + read_proc(pid, "environ")).partition(b"\0MESOS_SANDBOX=")[2]
    names = (*_CGROUP.findall(read_proc(pid, "cgroup")), sandbox.partition(b"\0")[0])
    return {session_of(pid) or 0, *map(os.fsdecode, names), target_of(pid, 1), target_of(pid, 2)}


class Census:
    """All of the machine's processes by their marks. It is taken when first asked."""

    def __init__(self) -> None:
        self._bearers: dict[int | str, set[int]] = {}

    def bearers(self, marks: set[int | str]) -> set[int]:
        if not self._bearers:
            for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
                for mark in marks_of(pid):
                    self._bearers.setdefault(mark, set()).add(pid)
        return set().union(*(self._bearers.get(mark, ()) for mark in marks)) - {os.getpid()}
