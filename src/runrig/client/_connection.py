"""One HTTP connection, which any thread may close."""

import contextlib
import http.client
import select
import socket
import threading
from collections.abc import Iterator, Mapping

from runrig.client._address import Address
from runrig.client._errors import Unreachable

_CONNECT_SECONDS = 5.0
_READ_BYTES = 256 * 2**10


class Connection:
    """Every failure closes it, and is raised as Unreachable."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.address = address
        self._http = http.client.HTTPConnection(*address, timeout=min(timeout, _CONNECT_SECONDS))
        self._http.auto_open = False  # Whether to send again is not for http.client to decide.
        try:
            self._http.connect()  # This also sets TCP_NODELAY.
        except OSError as error:
            raise Unreachable(f"cannot connect to {address}: {_cause(error)}") from None
        self._socket: socket.socket = self._http.sock
        self._response: http.client.HTTPResponse | None = None
        self._in_use = threading.Lock()
        self.closed = False
        self.set_timeout(timeout)

    def set_timeout(self, seconds: float | None) -> None:
        with contextlib.suppress(OSError):  # If it is closed, the next read says so.
            self._socket.settimeout(seconds)

    def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> http.client.HTTPResponse:
        with self._using():
            self._http.request("POST", path, body, headers)
            self._response = self._http.getresponse()
            return self._response

    def read_all(self, response: http.client.HTTPResponse) -> bytes:
        with self._using():
            body = response.read()
        if response.will_close:
            self.close()
        return body

    def read_some(self, response: http.client.HTTPResponse) -> bytes:
        """Empty at the end of the response."""
        with self._using():
            return response.read1(_READ_BYTES)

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
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._in_use.acquire(blocking=False):
            if self._response:
                self._response.close()
            self._http.close()
            self._in_use.release()

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._in_use:
                yield
        except BaseException as error:
            self.closed = True
            if not isinstance(error, OSError | http.client.HTTPException):
                raise
            message = f"lost the connection to {self.address}: {_cause(error)}"
            raise Unreachable(message, outcome_unknown=True) from None
        finally:
            if self.closed:
                self.close()


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it has been silent for too long"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    if isinstance(error, http.client.BadStatusLine):
        return "it does not speak HTTP"
    return "it ended in the middle of an answer"
