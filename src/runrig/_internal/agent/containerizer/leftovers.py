"""Finding and killing the processes that no supervisor is the ancestor of any more.

When a supervisor is killed, what its containers leave behind falls to init. Such a process is known
by the markers in its environment or, if it has cleared that, by its stderr being a sandbox's. These
functions block.
"""

import time
from collections.abc import Callable, Collection
from pathlib import Path

from runrig._internal.agent.isolators.marking import mark_of
from runrig._internal.base.logs import Logger
from runrig._internal.jobs import job_layout
from runrig._internal.supervisor.linux.markers import EnvironmentMarkers
from runrig._internal.supervisor.linux.processes import (
    all_processes,
    is_protected,
    is_same_file,
    kill_trees,
    open_file_of,
    parent_of,
    sees,
)

_TIMEOUT_SECONDS = 5.0
_log = Logger(__name__)


def end_all_but(
    work_dir: Path, containers: Collection[str], first: Collection[int], sandboxes: Collection[str]
) -> None:
    """Kill the processes of this agent's containers, with their descendants, but for these.

    What lacks a marker is spared if it descends from one of the `first` processes, or writes to one
    of the `sandboxes`.
    """
    roots = [work_dir / name for name in ("slaves", "containers", job_layout.ROOT)]
    agent = mark_of(work_dir)

    def is_leftover(pid: int) -> bool:
        if (markers := EnvironmentMarkers(pid)).agent:
            is_ours = markers.agent == agent and markers.container not in containers
        else:
            place = _place_of_stderr(pid, roots)
            is_ours = place is not None and place not in sandboxes
        return is_ours and not _descends(pid, first)

    if any(root.exists() for root in roots):
        _end(is_leftover)


def end_those_of(work_dir: Path, container: str, sandbox: str) -> None:
    """Kill the processes of one container and of those nested in it, with their descendants."""
    agent = mark_of(work_dir)

    def is_leftover(pid: int) -> bool:
        if (markers := EnvironmentMarkers(pid)).agent:
            return markers.agent == agent and f"{markers.container}.".startswith(f"{container}.")
        if markers.sandbox and markers.sandbox == sandbox:  # Release 0.1.0 set no marker.
            return sees(pid, sandbox)
        return _place_of_stderr(pid, [Path(sandbox)]) is not None

    _end(is_leftover)


def _place_of_stderr(pid: int, directories: list[Path]) -> str | None:
    """Return the sandbox, within these directories, whose `stderr` is the process's own."""
    file = Path(open_file_of(pid, 2))
    is_inside = file.name == "stderr" and any(place in file.parents for place in directories)
    return str(file.parent) if is_inside and is_same_file(f"/proc/{pid}/fd/2", str(file)) else None


def _end(is_leftover: Callable[[int], bool]) -> None:
    """Kill all such processes and their descendants, until none is left or time is up."""

    def found() -> set[int]:
        return {pid for pid in all_processes() if is_leftover(pid) and not is_protected(pid)}

    if survivors := kill_trees(found, time.monotonic() + _TIMEOUT_SECONDS):
        _log.error("Cannot end the processes {}, left by earlier tasks", sorted(survivors))


def _descends(pid: int, ancestors: Collection[int]) -> bool:
    """Return whether a process is one of these or descends from one, or has gone."""
    ancestor, retries = pid, 5
    while ancestor and ancestor not in ancestors:
        if (parent := parent_of(ancestor)) is not None:
            ancestor = parent
        elif ancestor == pid:
            return True  # It has gone, so there is nothing to kill.
        elif retries := retries - 1:  # An ancestor has just gone, so look for the new parent.
            ancestor = pid
        else:  # Or /proc hides other users' processes.
            return False
    return bool(ancestor)
