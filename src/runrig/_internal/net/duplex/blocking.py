"""A client's end of a duplex connection, which any number of threads may use."""

import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from runrig._internal.net.duplex.protocol import (
    HEARTBEAT_SECONDS,
    MESSAGES,
    SILENT,
    SILENT_SECONDS,
    Multiplexer,
)

_SLICE_BYTES = 256 * 2**10

T = TypeVar("T")


class Duplex:
    """The blocking form of `Multiplexer`, whose methods say what these do.

    One thread of its own has the socket, since TLS allows no two. `received` is what has already
    been read from that.
    """

    def __init__(self, connected: socket.socket, received: bytes, most_streams: int) -> None:
        self._socket = connected
        self._streams = Multiplexer(most_streams)
        self._lock = threading.RLock()
        self._waiters: dict[int, threading.Condition] = {}  # By stream: idle ones cost nothing.
        self._wakeup = os.eventfd(0)
        threading.Thread(target=self._serve, args=(received,), daemon=True).start()

    def send_message(self, message: bytes) -> None:
        self._do(lambda: self._streams.send_message(message))

    def receive_message(self, deadline: float | None = None) -> bytes:
        """Raises TimeoutError at the `deadline`, a monotonic time."""
        return self._wait_for(MESSAGES, self._streams.take_message, deadline)

    def read(self, number: int) -> bytes:
        return self._wait_for(number, lambda: self._streams.read(number))

    def write(self, number: int, data: bytes) -> None:
        def write_some() -> bytes | None:
            return self._streams.write(number, data)

        while data:
            data = self._wait_for(number, write_some)

    def write_eof(self, number: int) -> None:
        self._do(lambda: self._streams.write_eof(number))

    def close_stream(self, number: int) -> None:
        with self._lock:
            self._do(lambda: self._streams.close_stream(number))
            self._notify([number])

    def close(self, cause: str = "the connection has been closed") -> None:
        """Hang up, and fail whoever waits. What has not been sent yet is lost."""
        with self._lock:
            self._wake()
            self._streams.failure = self._streams.failure or cause
            self._notify(list(self._waiters))

    def _do(self, action: Callable[[], None]) -> None:
        with self._lock:
            action()
            self._wake()

    def _wait_for(
        self, number: int, attempt: Callable[[], T | None], deadline: float | None = None
    ) -> T:
        with self._lock:
            while (result := attempt()) is None:
                left = None if deadline is None else deadline - time.monotonic()
                if left is not None and left <= 0:
                    raise TimeoutError
                self._waiters.setdefault(number, threading.Condition(self._lock)).wait(left)
            self._wake()
            return result

    def _notify(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if waiters := self._waiters.pop(number, None):
                waiters.notify_all()

    def _wake(self) -> None:
        """Have the socket's thread look at what there is to send."""
        if not self._streams.failure:  # After one, the descriptor is closed.
            os.eventfd_write(self._wakeup, 1)

    def _serve(self, received: bytes) -> None:
        try:
            self._take_in(received)
            self._carry()
        except OSError as error:
            self.close(error.strerror or str(error))
        finally:
            self.close()
            self._socket.close()
            os.close(self._wakeup)

    def _carry(self) -> None:
        """Send and receive until the connection is closed. Raises OSError if it is lost."""
        self._socket.setblocking(False)
        poller, unsent = select.poll(), b""
        poller.register(self._wakeup, select.POLLIN)
        heard_at = beat_at = time.monotonic()
        while not self._streams.failure:
            with self._lock:
                if time.monotonic() >= beat_at:
                    beat_at = time.monotonic() + HEARTBEAT_SECONDS
                    self._streams.heartbeat()
                if not unsent:  # TLS must be offered the same bytes until it takes them.
                    unsent = bytes(self._streams.outgoing)
                    self._streams.outgoing.clear()
            poller.register(self._socket, select.POLLIN | (select.POLLOUT if unsent else 0))
            if self._wakeup in dict(poller.poll(max(beat_at - time.monotonic(), 0) * 1000)):
                os.eventfd_read(self._wakeup)
            while (data := _unless_blocked(self._socket.recv, _SLICE_BYTES)) is not None:
                if not data:
                    raise ConnectionError("the other end hung up")
                heard_at = time.monotonic()
                self._take_in(data)
            if time.monotonic() > heard_at + SILENT_SECONDS:
                raise ConnectionError(SILENT)
            if unsent:
                with contextlib.suppress(ConnectionError):  # Its last words are still to be read.
                    unsent = unsent[_unless_blocked(self._socket.send, unsent) or 0 :]

    def _take_in(self, data: bytes) -> None:
        with self._lock:
            self._notify(self._streams.feed(data))


def _unless_blocked(call: Callable[..., T], argument: object) -> T | None:
    """Return the result of a socket's method, or None if it would block."""
    try:
        return call(argument)
    except OSError as error:
        # By name, since `ssl` is slow to import and a plain connection has no need of it.
        if type(error).__name__ in ("BlockingIOError", "SSLWantReadError", "SSLWantWriteError"):
            return None
        raise
