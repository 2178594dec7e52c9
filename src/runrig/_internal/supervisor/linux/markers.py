"""What shows which container a process comes from, once it has lost its parent.

A mark is its session, its cgroup, the container that its environment names, or a pipe that it
writes to. A daemon sheds some of these, but seldom all.
"""

from __future__ import annotations

import os
import re

from runrig._internal.supervisor.linux.processes import (
    all_processes,
    is_protected,
    open_file_of,
    read_proc,
    sees,
    session_of,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

VARIABLE = "RUNRIG_MARK"  # Its value is AGENT:CONTAINER.
_CGROUP = re.compile(rb"/container-([^/\n]+)")


class EnvironmentMarkers:
    """What a process's environment says of it. Each is empty if that says nothing."""

    def __init__(self, pid: int) -> None:
        environment = b"\0" + read_proc(pid, "environ")
        self.agent, _, self.container = _value(environment, VARIABLE).partition(":")
        self.sandbox = _value(environment, "MESOS_SANDBOX")


def _value(environment: bytes, name: str) -> str:
    return os.fsdecode(environment.partition(b"\0%b=" % name.encode())[2].partition(b"\0")[0])


def markers_of_task(
    session: int | None, name: str, sandbox: str, pipes: Iterable[int]
) -> set[int | str]:
    marks: set[int | str] = {name, sandbox, *(f"pipe:[{inode}]" for inode in pipes)}
    return marks | {session} if session else marks


def markers_of(pid: int) -> set[int | str]:
    claims, cgroups = (
        EnvironmentMarkers(pid),
        map(os.fsdecode, _CGROUP.findall(read_proc(pid, "cgroup"))),
    )
    named = claims.container or claims.sandbox  # Release 0.1.0 named only the sandbox.
    marks = (session_of(pid), *cgroups, named, open_file_of(pid, 1), open_file_of(pid, 2))
    return {mark for mark in marks if mark}


class ProcessScan:
    """All of the machine's processes by their marks. It is taken when first asked."""

    def __init__(self) -> None:
        self._bearers: dict[int | str, set[int]] = {}

    def bearers(self, marks: set[int | str]) -> set[int]:
        if not self._bearers:
            for pid in all_processes():
                for mark in markers_of(pid):
                    self._bearers.setdefault(mark, set()).add(pid)
        return {
            pid
            for mark in marks
            for pid in self._bearers.get(mark, ())
            if not is_protected(pid) and (not str(mark).startswith("/") or sees(pid, str(mark)))
        }
