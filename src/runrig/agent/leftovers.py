"""Ending the processes that have lost their supervisor."""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path

from runrig.agent.supervisor import family, send_signal

_PATIENCE_SECONDS = 5.0
_log = logging.getLogger(__name__)


def end_leftovers(sandboxes: Path, known: Iterable[int] = ()) -> None:
    """Kill the `known` processes, all that bear the mark of a sandbox, and their descendants."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    roots = {*known, *_marked(sandboxes)}
    while doomed := _frozen(roots):
        for pid in doomed:
            send_signal(pid, signal.SIGKILL)
        if time.monotonic() > deadline:
            _log.error("Cannot end the processes %s, left by earlier tasks", sorted(doomed))
            return
        time.sleep(0.01)
        roots = {*filter(_is_alive, doomed), *_marked(sandboxes)}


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


def _marked(sandboxes: Path) -> list[int]:
    prefix = os.fsencode(sandboxes) + b"/"
    pids = (int(name) for name in os.listdir("/proc") if name.isdecimal())
    return [pid for pid in pids if _bears_mark(pid, prefix)]


def _bears_mark(pid: int, prefix: bytes) -> bool:
    """A process that has cleared its environment usually still writes to the sandbox's stderr."""
    with contextlib.suppress(OSError):
        if b"\0MESOS_SANDBOX=" + prefix in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
            return True
        errors = os.readlink(b"/proc/%d/fd/2" % pid)
        return errors.startswith(prefix) and errors.endswith(b"/stderr")
    return False


def _is_alive(pid: int) -> bool:
    try:
        return not Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    except OSError:
        return False
