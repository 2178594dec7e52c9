"""The supervisor's copy of the lease that `agent.core.lease` keeps renewing."""

from __future__ import annotations

import os
import time
from contextlib import suppress

_FILE = "lease"
_WIDTH = 32
_NONE = float("inf")


class LeaseFile:
    """The time until which pausable tasks may run, kept in a file for the next supervisor.

    The file is overwritten in place, so that a full disk is no bar.
    """

    def __init__(self, has_tasks: bool) -> None:
        """Read the file, unless there are no tasks: it may then date from another boot."""
        self._file = os.open(_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        until = _NONE
        if has_tasks:
            with suppress(OSError, ValueError):
                until = float(os.pread(self._file, _WIDTH, 0))
        self.renew(until)

    @property
    def seconds_left(self) -> float:
        return self._until - time.monotonic()

    def renew(self, until: float) -> None:
        self._until = until
        with suppress(OSError):
            os.pwrite(self._file, repr(until).encode().ljust(_WIDTH), 0)
