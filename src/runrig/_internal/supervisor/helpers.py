"""Processes that do for the supervisor what could stall it, or what must outlive it."""

from __future__ import annotations

import gc
import os
import signal
import sys

from runrig._internal.supervisor.linux import kernel
from runrig._internal.supervisor.linux.processes import send_signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

SOCKET_DESCRIPTOR = 3


class Helpers:
    """The helper processes. Each is a fork, so it needs no file that an upgrade may replace."""

    def __init__(self) -> None:
        self.pids: set[int] = set()  # Until each is reaped.

    def start(self, title: str, work: Callable[[], None], connection: int = 0) -> int:
        """Run `work` in a new process, and return its pid.

        It has `title` for a command line, and `connection` as its `SOCKET_DESCRIPTOR`.
        """
        highest = max(map(int, os.listdir("/proc/self/fd")))
        if pid := kernel.fork():
            self.pids.add(pid)
            return pid
        try:
            gc.freeze()  # Or an old socket could be collected, and close a number that is in use.
            signal.set_wakeup_fd(-1)
            kernel.set_title(title)
            os.dup2(connection, SOCKET_DESCRIPTOR)
            os.closerange(SOCKET_DESCRIPTOR + 1, highest + 1)
            os.setsid()
            os.chdir("/")
            work()
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)

    def kill(self, pid: int | None) -> None:
        """Kill a helper, unless it has been reaped."""
        if pid is not None and pid in self.pids:
            send_signal(pid, signal.SIGKILL)
