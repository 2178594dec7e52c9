"""One HTTP/1.1 connection. Importing `http.client` would take longer than running a task."""

import contextlib
import select
import socket
from collections.abc import Iterator, Mapping

from runrig._internal.net.discovery.address import Address
from runrig._internal.net.discovery.errors import Unreachable

_SLICE_BYTES = 256 * 2**10
_MAX_LINE_BYTES = 16 * 2**10
_MAX_HEADERS = 100


class Connection:
    """Every failure is raised as Unreachable, after which only `close` is of use."""

    def __init__(
        self, connected: socket.socket, address: Address, headers: Mapping[str, str]
    ) -> None:
        self.address = address
        self._socket = connected
        self._reader = connected.makefile("rb")
        self._headers = {"Host": str(address), **headers}
        self._reusable = True

    @property
    def is_idle(self) -> bool:
        """Whether its last answer was read to the end, and the server has not hung up since."""
        if not self._reusable:
            return False
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        return not poller.poll(0)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str],
        timeout: float | None,
        body: bytes = b"",
    ) -> None:
        self._reusable = False
        self._socket.settimeout(timeout)
        lines = [f"{name}: {value}" for name, value in {**self._headers, **headers}.items()]
        self.write("\r\n".join([f"{method} {target} HTTP/1.1", *lines, "", ""]).encode() + body)

    def write(self, data: bytes) -> None:
        try:
            self._socket.sendall(data)
        except OSError as error:
            raise self._failure(error) from None

    def read_head(self) -> tuple[int, dict[str, str]]:
        """The status, and the headers by their names in lower case."""
        version, _, rest = self._line().partition(" ")
        if not version.startswith("HTTP/"):
            raise self._not_http()
        status, headers = self._number(rest[:3], 10), dict[str, str]()
        for _ in range(_MAX_HEADERS):
            if not (line := self._line()):
                return status, headers
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()
        raise self._not_http()

    def read_body(self, headers: Mapping[str, str]) -> Iterator[bytes]:
        if headers.get("transfer-encoding") == "chunked":
            while size := self._number(self._line().partition(";")[0], 16):
                yield from self._exactly(size)
                self._line()
            self._line()
        elif "content-length" in headers:
            yield from self._exactly(self._number(headers["content-length"], 10))
        else:
            yield from iter(lambda: self._some(_SLICE_BYTES), b"")
            return
        self._reusable = headers.get("connection") != "close"

    def interrupt(self) -> None:
        """Fails what another thread is waiting for."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reusable = False
        self._reader.close()
        self._socket.close()

    def _line(self) -> str:
        try:
            line = self._reader.readline(_MAX_LINE_BYTES)
        except OSError as error:
            raise self._failure(error) from None
        if len(line) == _MAX_LINE_BYTES:
            raise self._not_http()
        if not line.endswith(b"\n"):
            raise self._failure("it hung up")
        return line.decode("latin-1").rstrip()

    def _some(self, most: int) -> bytes:
        try:
            return self._reader.read1(min(most, _SLICE_BYTES))
        except OSError as error:
            raise self._failure(error) from None

    def _exactly(self, size: int) -> Iterator[bytes]:
        while size > 0:
            if not (data := self._some(size)):
                raise self._failure("it ended in the middle of an answer")
            size -= len(data)
            yield data

    def _number(self, text: str, base: int) -> int:
        try:
            return int(text, base)
        except ValueError:
            raise self._not_http() from None

    def _not_http(self) -> Unreachable:
        return Unreachable(f"{self.address} does not speak HTTP")

    def _failure(self, cause: OSError | str) -> Unreachable:
        if isinstance(cause, TimeoutError):
            cause = "it has been silent for too long"
        text = getattr(cause, "strerror", None) or cause
        return Unreachable(f"lost the connection to {self.address}: {text}", outcome_unknown=True)


def quoted(text: str) -> str:
    """For a path's part or a query's value."""
    return "".join(
        chr(byte) if bytes([byte]).isalnum() or byte in b"-._" else f"%{byte:02X}"
        for byte in text.encode(errors="surrogateescape")
    )
