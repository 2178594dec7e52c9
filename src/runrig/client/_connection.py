"""One HTTP connection, which any thread may close."""

import contextlib
import select
import socket
import threading
from collections.abc import Iterator, Mapping

import httptools

from runrig._internal.net.discovery.address import Address
from runrig._internal.net.discovery.errors import Unreachable
from runrig._internal.net.discovery.masters import Masters

_CONNECT_SECONDS = 5.0
_READ_BYTES = 64 * 2**10
_MAX_HEAD_BYTES = 256 * 2**10
_NOT_HTTP = "it does not speak HTTP"


class Response:
    """As much of an answer as the parser has seen. Its headers' names are in lower case."""

    def __init__(self) -> None:
        self.status, self.reason = 0, ""
        self.headers: dict[str, str] = {}
        self.unread: list[bytes] = []
        self.has_head = self.is_complete = False

    def on_status(self, piece: bytes) -> None:
        self.reason += piece.decode("latin-1")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self.has_head = True

    def on_body(self, piece: bytes) -> None:
        self.unread.append(piece)

    def on_message_complete(self) -> None:
        self.is_complete = True

    def take_unread(self) -> bytes:
        pieces, self.unread = self.unread, []
        return b"".join(pieces)


class Connection:
    """Every failure closes it, and is raised as Unreachable."""

    def __init__(self, masters: Masters, address: Address, timeout: float) -> None:
        self.address = address
        try:
            self._socket, self._login = masters.connect(address, min(timeout, _CONNECT_SECONDS))
        except OSError as error:
            raise Unreachable(f"cannot connect to {address}: {_cause(error)}") from None
        self._in_use = threading.Lock()
        self.closed = False
        self.set_timeout(timeout)

    def set_timeout(self, seconds: float | None) -> None:
        with contextlib.suppress(OSError):  # If it is closed, the next read says so.
            self._socket.settimeout(seconds)

    def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> Response:
        """In one write, so that the server is woken only once."""
        fields = {"Host": self.address, "Content-Length": len(body), **self._login, **headers}
        lines = "".join([f"{name}: {value}\r\n" for name, value in fields.items()])
        response, received = Response(), 0
        self._parser = httptools.HttpResponseParser(response)
        with self._using():
            self._socket.sendall(f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode() + body)
            while not response.has_head:
                if received > _MAX_HEAD_BYTES:
                    raise ConnectionError(_NOT_HTTP)
                received += self._receive(response)
        response.status = self._parser.get_status_code()
        return response

    def read_all(self, response: Response) -> bytes:
        with self._using():
            while not response.is_complete:
                self._receive(response)
        says_close = response.headers.get("connection", "").lower() == "close"
        if says_close or self._parser.get_http_version() != "1.1":
            self.close()
        return response.take_unread()

    def read_some(self, response: Response) -> bytes:
        """Empty at the end of the response."""
        with self._using():
            while not (response.unread or response.is_complete):
                self._receive(response)
        return response.take_unread()

    def has_ended(self) -> bool:
        """Whether either side has hung up, even if data still waits to be read."""
        if self.closed or (descriptor := self._socket.fileno()) < 0:
            return True
        poller = select.poll()
        poller.register(descriptor, select.POLLRDHUP)
        return bool(poller.poll(0))

    def close(self) -> None:
        """Never blocks: a thread that is waiting on the socket wakes, and releases it."""
        self.closed = True
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # Beneath any TLS.
        if self._in_use.acquire(blocking=False):
            self._socket.close()
            self._in_use.release()

    def _receive(self, response: Response) -> int:
        if data := self._socket.recv(_READ_BYTES):
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                raise ConnectionError(_NOT_HTTP) from None
        elif not response.has_head:
            raise ConnectionError("it hung up")
        elif self.closed or response.headers.keys() & {"content-length", "transfer-encoding"}:
            raise ConnectionError("it ended in the middle of an answer")
        else:
            response.is_complete = True
        return len(data)

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._in_use:
                yield
        except BaseException as error:
            self.closed = True
            if not isinstance(error, OSError):
                raise
            message = f"lost the connection to {self.address}: {_cause(error)}"
            raise Unreachable(message, outcome_unknown=True) from None
        finally:
            if self.closed:
                self.close()


def _cause(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "it has been silent for too long"
    return error.strerror or str(error)
