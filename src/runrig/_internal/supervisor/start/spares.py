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

from runrig._internal.base.framing import frame
from runrig._internal.supervisor.linux import kernel
from runrig._internal.supervisor.protocol import encode, send_with_descriptors
from runrig._internal.supervisor.start.child import await_order

TYPE_CHECKING = False
if TYPE_CHECKING:
    from runrig._internal.supervisor.messages import StartContainer

KEPT_SECONDS = 1.0
_LARGEST_BATCH = 16


class Spares:
    """The children that wait for an order. They are dismissed after a second without a start."""

    def __init__(self) -> None:
        self.sockets: dict[int, socket.socket] = {}  # By pid. A spare exits when its socket closes.
        self._batch = 1
        self._kept_until = 0.0

    def start(self, order: StartContainer, console: int | None, logs: list[int]) -> tuple[int, int]:
        """Give the order to a child. Return its pid, and the descriptor of the socket to it.

        One with a `console` must inherit that, so it is forked afresh.
        """
        self._kept_until = time.monotonic() + KEPT_SECONDS
        while self.sockets and console is None:
            with suppress(ConnectionError):  # Something has killed it.
                return self._hand_over(order, logs)
        self._fork(self._batch if console is None else 1, console)
        self._batch = min(2 * self._batch, _LARGEST_BATCH)
        return self._hand_over(order, logs)

    def forget(self, pid: int) -> None:
        """Drop a spare that has been reaped. Any other pid is ignored."""
        if connection := self.sockets.pop(pid, None):
            connection.close()

    def dismiss_if_idle(self) -> None:
        if time.monotonic() > self._kept_until:
            self.dismiss()

    def dismiss(self) -> None:
        self._batch = 1
        for pid in list(self.sockets):
            self.forget(pid)
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def _hand_over(self, order: StartContainer, logs: list[int]) -> tuple[int, int]:
        pid, connection = self.sockets.popitem()
        with connection:
            data = frame(encode(order))
            if rest := data[send_with_descriptors(connection, data, logs) :]:
                connection.sendall(rest)
            return pid, connection.detach()

    def _fork(self, count: int, console: int | None) -> None:
        """Fork `count` children, doing as little as can be between one fork and the next."""
        pairs, pids = [], []
        try:
            for _ in range(count):
                pairs.append(socket.socketpair())
            highest = max(map(int, os.listdir("/proc/self/fd")))
            for connection in [theirs.fileno() for _, theirs in pairs]:
                if not (pid := kernel.fork()):
                    await_order(connection, console, highest)
                pids.append(pid)
        except OSError:
            if not pids:
                raise
        finally:
            self.sockets.update(zip(pids, (ours for ours, _ in pairs), strict=False))
            for ours, _ in pairs[len(pids) :]:
                ours.close()
            for _, theirs in pairs:
                theirs.close()
