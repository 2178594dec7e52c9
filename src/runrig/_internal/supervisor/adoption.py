"""A container that a killed supervisor started. Its processes are no children of this one."""

import fcntl
import os
import select
import struct
import time
from contextlib import suppress

from runrig._internal.supervisor.kernel import open_pidfd
from runrig._internal.supervisor.tree import birth_of, family, is_protected

_PIDFD_GET_INFO, _INFO_EXIT = 0xC040FF0B, 8  # Since Linux 6.15.
_INFO = struct.Struct("Q52xi")  # What is asked for or present, and the wait status.
_REAPING_SECONDS = 5.0  # Some kinds of init take their time.


class Adoptee:
    def __init__(self, pid: int, birth: int | None) -> None:
        self._pid, self._birth = pid, birth
        self._members: dict[int, int | None] = {}
        self._reaped_by: float | None = None
        self.pidfd: int | None = None
        with suppress(OSError):
            pidfd = open_pidfd(pid)
            if birth_of(pid) == birth and not is_protected(pid):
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
            members = {pid: birth_of(pid) for pid in family(self._pid)[1:]}
            if not self.has_ended():
                self._members = members

    def survivors(self) -> set[int]:
        known = (pid for pid, birth in self._members.items() if birth and birth_of(pid) == birth)
        return {member for pid in known for member in family(pid)}

    def awaits_reaping(self) -> bool:
        """Only after that does the kernel tell the wait status."""
        self._reaped_by = self._reaped_by or time.monotonic() + _REAPING_SECONDS
        is_there = self.pidfd is not None and birth_of(self._pid) == self._birth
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
