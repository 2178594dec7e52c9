"""One container's processes, and the signals that end them."""

from __future__ import annotations

import fcntl
import os
import select
import signal
import struct
import time
from contextlib import suppress

from runrig._internal.supervisor.linux.kernel import open_pidfd
from runrig._internal.supervisor.linux.processes import (
    is_protected,
    process_tree,
    send_signal,
    start_time_of,
)
from runrig._internal.supervisor.messages import ContainerEnded
from runrig._internal.supervisor.notices import has_handler
from runrig._internal.supervisor.start.exec_session import END_SIGNAL

TYPE_CHECKING = False
if TYPE_CHECKING:
    from runrig._internal.supervisor.console import Console

KILL_TIMEOUT_SECONDS = 2.0  # How long to wait for a process that SIGKILL does not end.
_HANDLER_CHECK_SECONDS = 0.2
_PIDFD_GET_INFO, _INFO_EXIT = 0xC040FF0B, 8  # Since Linux 6.15.
_INFO = struct.Struct("Q52xi")  # What is asked for or present, and the wait status.
_REAPING_SECONDS = 5.0  # Some kinds of init take their time.


class Container:
    """The supervisor's record of a container, from its fork until its end is reported."""

    def __init__(self, container_id: str, durable: bool) -> None:
        self.id, self.durable = container_id, durable
        self.pid = 0  # Of its first process.
        self.start_time: int | None = None
        # While it is starting, the socket to the child. It closes on exec, or has `StartFailed`.
        self.child_socket: int | None = None
        self.console: Console | None = None
        self.adopted: AdoptedProcess | None = None
        self.is_running = True  # Its first process is.
        self.had_sigterm = False
        self.in_grace: set[int] = set()  # These had SIGTERM, and may outlast the first process.
        self.report_by = 0.0  # When its end is reported even if killed processes are left.
        self.end = ContainerEnded(container_id, None)  # Filled in as the facts become known.

    def note_unattended(self) -> None:
        """Record, for `journal.ended_by_shutdown`, that it still runs while there is no agent."""
        if not self.is_running:
            return
        end, now = self.end, time.time()
        is_due = now // _HANDLER_CHECK_SECONDS != (end.unattended_at or 0) // _HANDLER_CHECK_SECONDS
        end.unattended_at = now
        if is_due and not end.catches_sigterm:
            processes = process_tree(self.pid)
            end.catches_sigterm = any(has_handler(pid, signal.SIGTERM) for pid in processes)

    def note_attended(self) -> None:
        """Undo `note_unattended`, since an agent has come."""
        if self.end.unattended_at is not None:
            self.end.unattended_at = None

    def terminate(self) -> None:
        """Send SIGTERM to all its processes, unless that has been done."""
        if self.had_sigterm or not self.is_running:
            return
        self.had_sigterm, self.in_grace = True, set(process_tree(self.pid))
        if self.adopted:
            self.adopted.scan_descendants()
        self._terminate_each(self.in_grace)

    def kill(self) -> None:
        """Send SIGKILL to its first process. The others are killed once that has ended."""
        self.in_grace.clear()
        if self.is_running:
            if self.adopted:
                self.adopted.scan_descendants()
            send_signal(self.pid, signal.SIGKILL)

    def on_exit(self) -> None:
        """Note that its first process has ended, and kill its group unless that is in its grace."""
        self.is_running = False
        if not self.in_grace:
            send_signal(-self.pid, signal.SIGKILL)

    def write(self, data: bytes) -> bool:
        """Write to its standard input. Return whether the console will say when that is done."""
        if self.console:
            self.console.write(data)
        return bool(self.console)

    def _terminate_each(self, processes: set[int]) -> None:
        """Send SIGTERM so that each process gets it once, and the group's newest do not miss it."""
        for pid in processes:
            with suppress(ProcessLookupError):
                if os.getpgid(pid) != self.pid:
                    send_signal(pid, signal.SIGTERM)
        send_signal(-self.pid, signal.SIGTERM)


class ExecContainer(Container):
    """A `runrig exec`, whose first process kills the others itself."""

    def kill(self) -> None:
        if self.is_running:
            send_signal(self.pid, END_SIGNAL)
            send_signal(self.pid, signal.SIGCONT)


class AdoptedProcess:
    """The first process of a container that a killed supervisor started.

    It is no child of this one, so it is watched through a pidfd, and what it leaves falls to init.
    `pidfd` is None if it had already gone.
    """

    def __init__(self, pid: int, start_time: int | None) -> None:
        self._pid, self._start_time = pid, start_time
        self._descendants: dict[int, int | None] = {}
        self._reaped_by: float | None = None
        self.pidfd: int | None = None
        with suppress(OSError):
            pidfd = open_pidfd(pid)
            if start_time_of(pid) == start_time and not is_protected(pid):
                self.pidfd = pidfd
            else:
                os.close(pidfd)
        self.was_found = self.pidfd is not None
        self.scan_descendants()

    def has_ended(self) -> bool:
        if self.pidfd is None:
            return True
        poll = select.poll()
        poll.register(self.pidfd, select.POLLIN)
        return bool(poll.poll(0))

    def scan_descendants(self) -> None:
        """Remember its descendants, since nothing shows what it had started once it has ended."""
        if not self.has_ended():
            descendants = {pid: start_time_of(pid) for pid in process_tree(self._pid)[1:]}
            if not self.has_ended():
                self._descendants = descendants

    def survivors(self) -> set[int]:
        """Return the remembered descendants that are still there, with their own descendants."""
        known = (
            pid
            for pid, start_time in self._descendants.items()
            if start_time and start_time_of(pid) == start_time
        )
        return {member for pid in known for member in process_tree(pid)}

    def awaits_reaping(self) -> bool:
        """Return whether to wait for init to reap it. Only then does the kernel tell its status."""
        self._reaped_by = self._reaped_by or time.monotonic() + _REAPING_SECONDS
        is_there = self.pidfd is not None and start_time_of(self._pid) == self._start_time
        return is_there and time.monotonic() < self._reaped_by

    def close(self) -> int | None:
        """Close the pidfd, and return the wait status if the kernel has kept it."""
        if self.pidfd is None:
            return None
        try:
            answer = fcntl.ioctl(self.pidfd, _PIDFD_GET_INFO, _INFO.pack(_INFO_EXIT, 0))
        except OSError:
            return None
        finally:
            os.close(self.pidfd)
        present, wait_status = _INFO.unpack(answer)
        return int(wait_status) if present & _INFO_EXIT else None
