"""Ending the processes that have lost their supervisor."""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from runrig._agent import job_layout
from runrig._agent.supervisor.tree import family, is_alive, parent_of, send_signal

_PATIENCE_SECONDS = 5.0
_log = logging.getLogger(__name__)


def sandbox_roots(work_dir: Path) -> list[str]:
    roots = (work_dir / name for name in ("slaves", "containers", job_layout.ROOT))
    return [str(root) for root in roots if root.exists()]


def end_leftovers(
    directories: Iterable[str], spared: Collection[int] = (), spared_sandboxes: Iterable[str] = ()
) -> None:
    """Kill all that bear the mark of a sandbox in these, with their descendants.

    The `spared` are the first processes of containers, so all of theirs descend from them. The
    processes of a job's task may outlive its first, so that is spared by its sandbox.
    """
    prefixes = tuple(os.fsencode(directory) + b"/" for directory in directories)
    kept = set(map(os.fsencode, spared_sandboxes))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    roots = set(_marked(prefixes, kept, spared))
    while doomed := _frozen(roots):
        for pid in doomed:
            send_signal(pid, signal.SIGKILL)
        if time.monotonic() > deadline:
            _log.error("Cannot end the processes %s, left by earlier tasks", sorted(doomed))
            return
        time.sleep(0.01)
        roots = {*filter(is_alive, doomed), *_marked(prefixes, kept, spared)}


def _frozen(roots: set[int]) -> set[int]:
    """Stop the families first, so that none forks out of sight while its elders are killed."""
    stopped = {os.getpid()}
    for _ in range(100):
        if not (found := {pid for root in roots for pid in family(root)} - stopped):
            break
        for pid in found:
            send_signal(pid, signal.SIGSTOP)
        stopped |= found
    return stopped - {os.getpid()}


def _marked(prefixes: tuple[bytes, ...], kept: set[bytes], spared: Collection[int]) -> list[int]:
    pids = (int(name) for name in os.listdir("/proc") if name.isdecimal())
    return [pid for pid in pids if _bears_mark(pid, prefixes, kept) and not _descends(pid, spared)]


def _bears_mark(pid: int, prefixes: tuple[bytes, ...], kept: set[bytes]) -> bool:
    """A process that has cleared its environment usually still writes to the sandbox's stderr."""
    with contextlib.suppress(OSError):
        environment = b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
        sandbox = environment.partition(b"\0MESOS_SANDBOX=")[2].partition(b"\0")[0]
        if (sandbox + b"/").startswith(prefixes):
            return sandbox not in kept
        errors = os.readlink(b"/proc/%d/fd/2" % pid)
        return errors.startswith(prefixes) and errors.endswith(b"/stderr")
    return False


def _descends(pid: int, elders: Collection[int]) -> bool:
    ancestor, retries = pid, 5
    while ancestor and ancestor not in elders:
        if (parent := parent_of(ancestor)) is not None:
            ancestor = parent
        elif ancestor == pid:
            return True  # It has gone, so there is nothing to kill.
        elif retries := retries - 1:  # An ancestor has just gone, so look for the new parent.
            ancestor = pid
        else:  # Or /proc hides other users' processes.
            return False
    return bool(ancestor)
