"""The blocking front: one connection, which carries one request at a time."""

import contextlib
import select
import socket
import threading
from collections.abc import Iterator, Mapping

from runrig._internal.net.address import Address
from runrig._internal.net.errors import Unreachable
from runrig._internal.net.http_client.protocol import NotHttp, ResponseParser, encode_request

_HEAD_READ_BYTES = 64 * 2**10
_BODY_READ_BYTES = 256 * 2**10
_MAX_MESSAGE_CHARACTERS = 4096


class HttpConnection:
    """A connected socket that speaks HTTP. `response` belongs to the latest request.

    Every failure closes it, and is raised as Unreachable. One thread uses it at a time, but any
    may close it, which fails what the first is waiting for.
    """

    def __init__(
        self, connected: socket.socket, address: Address, headers: Mapping[str, str]
    ) -> None:
        """`headers` go with every request."""
        self.address = address
        self.response = ResponseParser()
        self.closed = False
        self._socket = connected
        self._headers = {"Host": str(address), **headers}
        self._in_use = threading.Lock()
        self._has_answered = False  # An earlier request on this connection.

    def fileno(self) -> int:
        return self._socket.fileno()

    def set_timeout(self, seconds: float | None) -> None:
        """Set how long the server may be silent. None is for ever."""
        if seconds != self._socket.gettimeout():
            with contextlib.suppress(OSError):  # If it is closed, the next read says so.
                self._socket.settimeout(seconds)

    def send(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str],
        timeout: float | None,
        body: bytes | None = None,
    ) -> None:
        """Send a request. `read_head` comes next, or `write` for a body that is streamed."""
        self._has_answered |= self.response.has_head
        self.response = ResponseParser()
        self.set_timeout(timeout)
        self.write(encode_request(method, target, {**self._headers, **headers}, body))

    def write(self, data: bytes) -> None:
        with self._using():
            self._socket.sendall(data)

    def read_head(self) -> ResponseParser:
        """Wait for the response's status and headers, and return it."""
        with self._using():
            while not self.response.has_head:
                self._receive(_HEAD_READ_BYTES)
        return self.response

    def read_some(self) -> bytes:
        """Return more of the body, or nothing at its end."""
        response = self.response
        while not (pieces := response.take_pieces()) and not response.is_complete:
            with self._using():
                self._receive(_BODY_READ_BYTES)
        return b"".join(pieces)

    def read_body(self) -> Iterator[bytes]:
        """Yield the rest of the body as it arrives."""
        return iter(self.read_some, b"")

    def read_message(self) -> str:
        """Return the body of a refusal as text, cut short if it is long."""
        body = b""
        while len(body) < 4 * _MAX_MESSAGE_CHARACTERS and (more := self.read_some()):
            body += more
        return body.decode(errors="replace").strip()[:_MAX_MESSAGE_CHARACTERS]

    def hand_over(self) -> tuple[socket.socket, bytes]:
        """Return the socket after an upgrade, and what has already come in the new protocol."""
        return self._socket, self.response.after_upgrade

    def has_ended(self) -> bool:
        """Return whether either side has hung up, even if data still waits to be read."""
        if self.closed or (descriptor := self._socket.fileno()) < 0:
            return True
        poller = select.poll()
        poller.register(descriptor, select.POLLRDHUP)
        return bool(poller.poll(0))

    def close(self) -> None:
        """Close without blocking: a thread that waits on the socket wakes, and releases it."""
        self.closed = True
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # Beneath any TLS.
        if self._in_use.acquire(blocking=False):
            self._socket.close()
            self._in_use.release()

    def _receive(self, most_bytes: int) -> None:
        response = self.response
        if data := self._socket.recv(most_bytes):
            response.feed(data)
        elif not response.has_head:
            raise ConnectionError("it hung up")
        elif self.closed or not response.ends_at_close:
            raise ConnectionError("it ended in the middle of an answer")
        else:
            response.is_complete = True

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        """Keep the socket's descriptor from being closed, and turn failures into Unreachable."""
        try:
            with self._in_use:
                yield
        except NotHttp:
            self.closed = True
            # Only a peer that has never sounded like a web server cannot have carried it out.
            is_web_server = self._has_answered or self.response.has_status_line
            message = f"{self.address} does not speak HTTP"
            raise Unreachable(message, outcome_unknown=is_web_server) from None
        except OSError as error:
            self.closed = True
            is_silent = isinstance(error, TimeoutError)
            cause = "it has been silent for too long" if is_silent else error.strerror or error
            message = f"lost the connection to {self.address}: {cause}"
            raise Unreachable(message, outcome_unknown=True) from None
        except BaseException:
            self.closed = True
            raise
        finally:
            if self.closed:
                self.close()
