"""The asyncio front: one request on a connection of its own, which can be cancelled at any time."""

import asyncio
import contextlib
import re
import ssl
from collections.abc import AsyncIterator, Mapping

from runrig._internal.net.address import Address
from runrig._internal.net.http_client.protocol import NotHttp, ResponseParser, encode_request

_READ_BYTES = 2**20
_LONGEST_CAUSE = 300
_LOOSE_STATUS_LINE = re.compile(rb"HTTP/\S+ +(\d{3})\b")


class TransferError(Exception):
    """The answer did not arrive whole. It is no OSError, so that one of the local disk differs."""


class AsyncResponse:
    """A response that is read from a stream. Its methods raise TransferError.

    The body must have a length or be chunked, so that a cut is never taken for its end. `timeout`
    is for each silence. `lenient` is as for `ResponseParser`, and also takes any spelling of the
    version, such as `HTTP/2`.
    """

    def __init__(
        self, reader: asyncio.StreamReader, timeout: float | None, *, lenient: bool = False
    ) -> None:
        self._reader, self._timeout, self._lenient = reader, timeout, lenient
        self._parser = ResponseParser(lenient=lenient)

    @property
    def status(self) -> int:
        return self._parser.status

    @property
    def headers(self) -> Mapping[str, str]:
        """The headers, by their names in lower case."""
        return self._parser.headers

    @property
    def location(self) -> str:
        """The Location header, or nothing."""
        return self._parser.headers.get("location", "")

    async def read_head(self) -> None:
        if self._lenient:
            await self._receive_loose_status_line()
        while not self._parser.has_head:
            await self._receive()

    async def pieces(self) -> AsyncIterator[bytes]:
        """Yield the body as it arrives."""
        while True:
            if pieces := self._parser.take_pieces():
                yield b"".join(pieces)
            elif self._parser.is_complete:
                return
            else:
                await self._receive()

    async def read(self) -> bytes:
        return b"".join([piece async for piece in self.pieces()])

    async def cause(self) -> str:
        """Return the beginning of a refusal's text, as one line."""
        text = await anext(self.pieces(), b"")
        return " ".join(text[:_LONGEST_CAUSE].decode(errors="replace").split())

    async def _receive_loose_status_line(self) -> None:
        """Read the first line, and give the parser a correct one with the same status."""
        line = b""
        with contextlib.suppress(ValueError):  # It is too long.
            async with _in_time(self._timeout):
                line = await self._reader.readline()
        if not (status := _LOOSE_STATUS_LINE.match(line)):
            raise TransferError("the answer is not HTTP")
        self._parser.feed(b"HTTP/1.1 %b \r\n" % status[1])

    async def _receive(self) -> None:
        async with _in_time(self._timeout):
            data = await self._reader.read(_READ_BYTES)
        try:
            if data:
                self._parser.feed(data)
            elif self._parser.has_head or not self._lenient:
                raise TransferError("the connection was closed before the answer's end")
            elif not self._parser.accept_partial_head():
                raise NotHttp
        except NotHttp:
            raise TransferError("the answer is not HTTP") from None


@contextlib.asynccontextmanager
async def request(
    address: Address,
    tls: ssl.SSLContext | None,
    headers: Mapping[str, str],
    target: str,
    body: bytes | None = None,
    *,
    timeout: float,
) -> AsyncIterator[AsyncResponse]:
    """Send a POST if there is a body, or else a GET, and yield the response once its head is in.

    `timeout` is for each silence, not for the whole.
    """
    async with _in_time(timeout):
        reader, writer = await asyncio.open_connection(*address, ssl=tls, limit=_READ_BYTES)
    try:
        # Callers without credentials must use a name that the master knows, or else a number.
        peer = writer.get_extra_info("peername") or address
        fields = {"Host": str(Address(*peer[:2])), "Connection": "close", **headers}
        if not writer.is_closing():
            writer.write(encode_request("GET" if body is None else "POST", target, fields, body))
        response = AsyncResponse(reader, timeout)
        await response.read_head()
        yield response
    finally:
        writer.transport.abort()


@contextlib.asynccontextmanager
async def _in_time(seconds: float | None) -> AsyncIterator[None]:
    """Turn a network failure, or taking longer than this, into TransferError."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except OSError as error:
        if seconds is not None and isinstance(error, TimeoutError):
            raise TransferError(f"it was silent for {seconds:g} seconds") from None
        raise TransferError(error.strerror or str(error) or "the connection failed") from None
