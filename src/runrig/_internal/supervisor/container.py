"""One container's processes, and the signals that end them."""

from __future__ import annotations

import os
import signal
from contextlib import suppress

from runrig._internal.supervisor.tree import family, send_signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from runrig._internal.supervisor.adoption import Adoptee
    from runrig._internal.supervisor.console import Console

PATIENCE_SECONDS = 2.0  # With a process that SIGKILL does not end.


class Container:
    def __init__(self, name: str, durable: bool) -> None:
        self.name, self.durable = name, durable
        self.pid = 0
        self.birth: int | None = None
        self.report: int | None = None  # Closes on exec, or says why that failed.
        self.console: Console | None = None
        self.adoptee: Adoptee | None = None
        self.is_running = True
        self.had_sigterm = False
        self.in_grace: set[int] = set()  # These had SIGTERM, and may outlast the first process.
        self.report_by = 0.0
        self.outcome: dict[str, Any] = {}

    def terminate(self) -> None:
        if self.had_sigterm or not self.is_running:
            return
        self.had_sigterm, self.in_grace = True, set(family(self.pid))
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
