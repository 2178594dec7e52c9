"""Children that are forked ahead of their orders.

After a fork, the parent pays a fault for each page that it next writes, which comes to more than
the fork. So while starts follow one another, several children are forked in a row.
"""

from __future__ import annotations

import os
import signal
import socket
import time
from contextlib import suppress

from runrig._internal.supervisor.linux import kernel
from runrig._internal.supervisor.protocol import frame, send_with_descriptors
from runrig._internal.supervisor.start.child import await_order

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

KEPT_SECONDS = 1.0
_LARGEST_BATCH = 16


class Spares:
    def __init__(self) -> None:
        self.lines: dict[int, socket.socket] = {}  # By pid. A spare exits when its line closes.
        self._batch = 1
        self._kept_until = 0.0

    def start(self, order: dict[str, Any], console: int | None, logs: list[int]) -> tuple[int, int]:
        """The child's pid, and a descriptor that closes on exec or says why that failed."""
        self._kept_until = time.monotonic() + KEPT_SECONDS
        while self.lines and console is None:
            with suppress(ConnectionError):  # Something has killed it.
                return self._hand_over(order, logs)
        self._fork(self._batch if console is None else 1, console)
        self._batch = min(2 * self._batch, _LARGEST_BATCH)
        return self._hand_over(order, logs)

    def forget(self, pid: int) -> None:
        if line := self.lines.pop(pid, None):
            line.close()

    def dismiss_if_idle(self) -> None:
        if time.monotonic() > self._kept_until:
            self.dismiss()

    def dismiss(self) -> None:
        self._batch = 1
        for pid in list(self.lines):
            self.forget(pid)
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def _hand_over(self, order: dict[str, Any], logs: list[int]) -> tuple[int, int]:
        pid, line = self.lines.popitem()
        with line:
            data = frame(order)
            if rest := data[send_with_descriptors(line, data, logs) :]:
                line.sendall(rest)
            return pid, line.detach()

    def _fork(self, count: int, console: int | None) -> None:
        """As little as can be is done between one fork and the next."""
        pairs, pids = [], []
        try:
            for _ in range(count):
                pairs.append(socket.socketpair())
            highest = max(map(int, os.listdir("/proc/self/fd")))
            for line in [theirs.fileno() for _, theirs in pairs]:
                if not (pid := kernel.fork()):
                    await_order(line, console, highest)
                pids.append(pid)
        except OSError:
            if not pids:
                raise
        finally:
            self.lines.update(zip(pids, (ours for ours, _ in pairs), strict=False))
            for ours, _ in pairs[len(pids) :]:
                ours.close()
            for _, theirs in pairs:
                theirs.close()
