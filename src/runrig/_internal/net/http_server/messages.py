"""An HTTP request, and the ways in which a handler can answer it."""

import asyncio
import urllib.parse
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from http import HTTPStatus

from runrig._internal.auth.acls import NOBODY, Caller
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.net.http_server.streams import Stream

TEXT = "text/plain; charset=utf-8"

_STATUSES = {
    ErrorCode.INVALID: 400,
    ErrorCode.UNAUTHENTICATED: 401,
    ErrorCode.FORBIDDEN: 403,
    ErrorCode.NOT_FOUND: 404,
    ErrorCode.WRONG_METHOD: 405,
    ErrorCode.NOT_ACCEPTABLE: 406,
    ErrorCode.TOO_SLOW: 408,
    ErrorCode.CONFLICT: 409,
    ErrorCode.TOO_LARGE: 413,
    ErrorCode.WRONG_CONTENT_TYPE: 415,
    ErrorCode.WRONG_PROTOCOL: 426,
    ErrorCode.TOO_MANY: 429,
    ErrorCode.HEADERS_TOO_LARGE: 431,
    ErrorCode.INTERNAL: 500,
    ErrorCode.UNSUPPORTED: 501,
    ErrorCode.UNAVAILABLE: 503,
    ErrorCode.STORAGE_FAILED: 507,
}


def http_status(code: ErrorCode) -> int:
    """Return the status with which a refusal of this kind is answered."""
    return _STATUSES[code]


@dataclass(slots=True)
class HttpRequest:
    """An HTTP request, as a handler gets it."""

    method: bytes
    target: bytes
    headers: dict[bytes, bytes]  # Names are in lower case.
    body: bytes
    caller: Caller = NOBODY  # The router sets it.
    # In place of `body`, if the Content-Type is application/recordio: the bytes as they arrive.
    incoming: AsyncIterator[bytes] | None = None
    uid: int | None = None  # Of whoever connected, if the guard asks and the kernel knows.

    @property
    def query(self) -> dict[str, str]:
        return _parameters(self.target.partition(b"?")[2])

    @property
    def form(self) -> dict[str, str]:
        return _parameters(self.body)


def _parameters(encoded: bytes) -> dict[str, str]:
    return dict(urllib.parse.parse_qsl(encoded.decode(errors="replace"), keep_blank_values=True))


def head(status: int, content_type: str | None, headers: dict[str, str]) -> bytes:
    """Return the status line and the headers of a response."""
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}"]
    if content_type:
        lines += [f"Content-Type: {content_type}", "X-Content-Type-Options: nosniff"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode()


class HttpResponse:
    """A whole response. It is encoded when made, so that a constant one costs nothing to send."""

    __slots__ = ("body", "head", "status")

    def __init__(
        self,
        status: int = 200,
        body: bytes = b"",
        content_type: str = TEXT,
        headers: dict[str, str] | None = None,
    ) -> None:
        self.status, self.body = status, body
        length = {"Content-Length": str(len(body))}
        self.head = head(status, content_type if body else None, length | (headers or {}))

    @classmethod
    def text(cls, status: int, text: str, headers: dict[str, str] | None = None) -> "HttpResponse":
        return cls(status, text.encode(errors="replace") + b"\n", headers=headers)


OK = HttpResponse(200)
ACCEPTED = HttpResponse(202)


@dataclass(slots=True)
class Sliced:
    """A reply whose body is made as it is read.

    Other clients are served between slices, which may be empty.
    """

    slices: Iterator[bytes]
    content_type: str
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class Awaited:
    """Like `Sliced`, for slices that must be waited for. It is closed if the client leaves."""

    slices: AsyncGenerator[bytes, None]
    content_type: str
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class Streaming:
    """A reply without end, such as events. `on_open` is called even if the client has gone."""

    on_open: Callable[[Stream], None]
    content_type: str
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class Upgrade:
    """A reply that hands the connection over to another protocol."""

    name: str
    protocol: asyncio.Protocol
    headers: dict[str, str] = field(default_factory=dict)


Reply = HttpResponse | Sliced | Awaited | Streaming | Upgrade
Handler = Callable[[HttpRequest], Reply | Awaitable[Reply]]


_HIGH_WATER_BYTES = 256 * 2**10


class Incoming:
    """A request's body that is handed over as it arrives.

    It yields bytes until the body's end, and raises `Refusal` if the client leaves before that.
    """

    def __init__(self, on_drained: Callable[[], None]) -> None:
        self.ended = False
        self._on_drained = on_drained
        self._buffer = bytearray()
        self._changed = asyncio.Event()
        self._broken = False

    @property
    def is_full(self) -> bool:
        return len(self._buffer) > _HIGH_WATER_BYTES

    def feed(self, data: bytes) -> None:
        self._buffer += data
        self._changed.set()

    def end(self, *, broken: bool = False) -> None:
        if not self.ended:
            self.ended, self._broken = True, broken
            self._changed.set()

    def __aiter__(self) -> "Incoming":
        return self

    async def __anext__(self) -> bytes:
        while not self._buffer:
            if self._broken:
                raise Refusal("The request's body broke off")
            if self.ended:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        data = bytes(self._buffer)
        self._buffer.clear()
        self._on_drained()
        return data
