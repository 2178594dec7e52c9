"""What shows which container a process comes from, once it has lost its parent.

A marker is its session, its cgroup, the container that its environment names, or a pipe that it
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
    """The agent, container and sandbox that a process's environment names. Each may be empty."""

    def __init__(self, pid: int) -> None:
        environment = b"\0" + read_proc(pid, "environ")
        self.agent, _, self.container = _value(environment, VARIABLE).partition(":")
        self.sandbox = _value(environment, "MESOS_SANDBOX")


def _value(environment: bytes, name: str) -> str:
    return os.fsdecode(environment.partition(b"\0%b=" % name.encode())[2].partition(b"\0")[0])


def markers_of_task(
    session: int | None, name: str, sandbox: str, pipes: Iterable[int]
) -> set[int | str]:
    """Return the markers that the processes of a job's task may have."""
    markers: set[int | str] = {name, sandbox, *(f"pipe:[{inode}]" for inode in pipes)}
    return markers | {session} if session else markers


def markers_of(pid: int) -> set[int | str]:
    """Return the markers that a process has."""
    claims, cgroups = (
        EnvironmentMarkers(pid),
        map(os.fsdecode, _CGROUP.findall(read_proc(pid, "cgroup"))),
    )
    named = claims.container or claims.sandbox  # Release 0.1.0 named only the sandbox.
    markers = (session_of(pid), *cgroups, named, open_file_of(pid, 1), open_file_of(pid, 2))
    return {marker for marker in markers if marker}


class ProcessScan:
    """All of the machine's processes by their markers. /proc is read once, when first needed."""

    def __init__(self) -> None:
        self._by_marker: dict[int | str, set[int]] = {}

    def processes_with(self, markers: set[int | str]) -> set[int]:
        """Return the processes that have any of these markers, and that we may signal.

        A sandbox counts only if the process sees the same directory at that path.
        """
        if not self._by_marker:
            for pid in all_processes():
                for marker in markers_of(pid):
                    self._by_marker.setdefault(marker, set()).add(pid)
        return {
            pid
            for marker in markers
            for pid in self._by_marker.get(marker, ())
            if not is_protected(pid) and (not str(marker).startswith("/") or sees(pid, str(marker)))
        }
