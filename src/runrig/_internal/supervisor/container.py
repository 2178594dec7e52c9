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

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from runrig._internal.supervisor.console import Console

PATIENCE_SECONDS = 2.0  # With a process that SIGKILL does not end.


class Container:
    def __init__(self, name: str, durable: bool) -> None:
        self.name, self.durable = name, durable
        self.pid = 0
        self.birth: int | None = None
        self.report: int | None = None  # Closes on exec, or says why that failed.
        self.console: Console | None = None
        self.adoptee: AdoptedProcess | None = None
        self.is_running = True
        self.had_sigterm = False
        self.in_grace: set[int] = set()  # These had SIGTERM, and may outlast the first process.
        self.report_by = 0.0
        self.outcome: dict[str, Any] = {}

    def terminate(self) -> None:
        if self.had_sigterm or not self.is_running:
            return
        self.had_sigterm, self.in_grace = True, set(process_tree(self.pid))
        if self.adoptee:
            self.adoptee.take_census()
        self._terminate_each(self.in_grace)

    def kill(self) -> None:
        self.in_grace.clear()
        if self.is_running:
            if self.adoptee:
                self.adoptee.take_census()
            send_signal(self.pid, signal.SIGKILL)

    def on_exit(self) -> None:
        self.is_running = False
        if not self.in_grace:
            send_signal(-self.pid, signal.SIGKILL)

    def write(self, data: bytes) -> bool:
        """To its standard input. Whether the console will say when that is done."""
        if self.console:
            self.console.write(data)
        return bool(self.console)

    def _terminate_each(self, processes: set[int]) -> None:
        """Each process gets the signal once, and the group's newest do not miss it."""
        for pid in processes:
            with suppress(ProcessLookupError):
                if os.getpgid(pid) != self.pid:
                    send_signal(pid, signal.SIGTERM)
        send_signal(-self.pid, signal.SIGTERM)


_PIDFD_GET_INFO, _INFO_EXIT = 0xC040FF0B, 8  # Since Linux 6.15.
_INFO = struct.Struct("Q52xi")  # What is asked for or present, and the wait status.
_REAPING_SECONDS = 5.0  # Some kinds of init take their time.


class AdoptedProcess:
    def __init__(self, pid: int, birth: int | None) -> None:
        self._pid, self._birth = pid, birth
        self._members: dict[int, int | None] = {}
        self._reaped_by: float | None = None
        self.pidfd: int | None = None
        with suppress(OSError):
            pidfd = open_pidfd(pid)
            if start_time_of(pid) == birth and not is_protected(pid):
                self.pidfd = pidfd
            else:
                os.close(pidfd)
        self.was_found = self.pidfd is not None
        self.take_census()

    def has_ended(self) -> bool:
        if self.pidfd is None:
            return True
        poll = select.poll()
        poll.register(self.pidfd, select.POLLIN)
        return bool(poll.poll(0))

    def take_census(self) -> None:
        """Once the first process has ended, nothing shows what it had started."""
        if not self.has_ended():
            members = {pid: start_time_of(pid) for pid in process_tree(self._pid)[1:]}
            if not self.has_ended():
                self._members = members

    def survivors(self) -> set[int]:
        known = (
            pid for pid, birth in self._members.items() if birth and start_time_of(pid) == birth
        )
        return {member for pid in known for member in process_tree(pid)}

    def awaits_reaping(self) -> bool:
        """Only after that does the kernel tell the wait status."""
        self._reaped_by = self._reaped_by or time.monotonic() + _REAPING_SECONDS
        is_there = self.pidfd is not None and start_time_of(self._pid) == self._birth
        return is_there and time.monotonic() < self._reaped_by

    def close(self) -> int | None:
        """Its wait status, if the kernel has kept it."""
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
