"""Bounds on what all of a server's connections together hold: descriptors, memory and time."""

import asyncio
import itertools
import resource
import time
from typing import Protocol

from runrig._internal.base.errors import ErrorCode, Refusal

MAX_CONNECTIONS = 100_000
MAX_HANDSHAKES = 4096
MAX_BUFFERED_BYTES = 256 * 2**20
REQUEST_TIMEOUT_SECONDS = 60.0  # For the whole of a request, plus a second for each `SLOWEST_RATE`.
SLOWEST_RATE = 16 * 2**10


class LimitedConnection(Protocol):
    """What the limiter needs of a connection."""

    transport: asyncio.Transport

    @property
    def is_busy(self) -> bool: ...

    def refuse(self, refusal: Refusal) -> None: ...


class ConnectionLimiter:
    """Closes connections when there are too many, or their requests are too large or slow.

    Those that have not authenticated go first. An idle connection stays until its place is needed,
    because some clients never retry.
    """

    def __init__(self) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.most_connections = min(MAX_CONNECTIONS, descriptors * 5 // 8)
        self.most_handshakes = min(MAX_HANDSHAKES, descriptors // 8)
        # All of these have the oldest first.
        self.connections: dict[LimitedConnection, None] = {}
        self.unauthenticated: dict[
            LimitedConnection, None
        ] = {}  # No request of theirs has been let in yet.
        self._unfinished: dict[
            LimitedConnection, tuple[float, int]
        ] = {}  # Since when, and the bytes held.
        self._buffered = 0
        self._sweep: asyncio.TimerHandle | None = None

    def join(self, connection: LimitedConnection) -> None:
        """Count a new connection. At the limit, abort an unauthenticated, idle or new one."""
        if len(self.connections) >= self.most_connections:
            idle = (other for other in self.connections if not other.is_busy)
            victim = next(itertools.chain(self.unauthenticated, idle), connection)
            self.leave(victim)
            victim.transport.abort()
            if victim is connection:
                return
        self.connections[connection] = self.unauthenticated[connection] = None

    def leave(self, connection: LimitedConnection) -> None:
        self.connections.pop(connection, None)
        self.unauthenticated.pop(connection, None)
        self.release(connection)

    def hold(self, connection: LimitedConnection, size: int) -> None:
        """Note that the connection has buffered this many bytes of a request that has not ended."""
        since, before = self._unfinished.get(connection) or (time.monotonic(), 0)
        self._unfinished[connection] = (since, size)
        self._buffered += size - before
        if self._buffered > MAX_BUFFERED_BYTES:
            self._shed_buffered()
        if self._sweep is None:
            self._sweep_later()

    def release(self, connection: LimitedConnection) -> None:
        """Note that the connection no longer buffers a request."""
        if held := self._unfinished.pop(connection, None):
            self._buffered -= held[1]

    def close(self) -> None:
        if self._sweep:
            self._sweep.cancel()
        for connection in list(self.connections):
            connection.transport.close()

    def _shed_buffered(self) -> None:
        """Refuse unfinished requests until well below the limit, so that the sorting is rare."""
        for connection in sorted(
            self._unfinished, key=lambda connection: connection not in self.unauthenticated
        ):
            if self._buffered <= MAX_BUFFERED_BYTES * 7 // 8:
                return
            connection.refuse(
                Refusal("Too many large requests are under way; try again", ErrorCode.UNAVAILABLE)
            )

    def _sweep_later(self) -> None:
        self._sweep = asyncio.get_running_loop().call_later(
            REQUEST_TIMEOUT_SECONDS / 4, self._refuse_slow
        )

    def _refuse_slow(self) -> None:
        self._sweep, now = None, time.monotonic()
        for connection, (since, size) in list(self._unfinished.items()):
            if (
                now - since > REQUEST_TIMEOUT_SECONDS + size / SLOWEST_RATE
                and not connection.is_busy
            ):
                connection.refuse(
                    Refusal("The request took too long to arrive", ErrorCode.TOO_SLOW)
                )
        if self._unfinished:
            self._sweep_later()
