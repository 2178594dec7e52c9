"""One HTTP request to a master, on the event loop, so that it can be cancelled at any moment."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Mapping

import httptools

from runrig._internal.net.discovery.address import Address

_READ_BYTES = 2**20
_LONGEST_CAUSE = 300


class TransferError(Exception):
    """The answer did not arrive whole. It is no OSError, so that one of the local disk differs."""


class Answer:
    """The body must have a length or be chunked, so that a cut is never taken for its end."""

    def __init__(self, reader: asyncio.StreamReader, patience: float) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}  # Names are in lower case.
        self._reader, self._patience = reader, patience
        self._parser = httptools.HttpResponseParser(self)
        self._body = bytearray()
        self._complete = False

    async def await_head(self) -> None:
        while not self.status:
            await self._receive()

    async def pieces(self) -> AsyncIterator[bytes]:
        while self._body or not self._complete:
            if self._body:
                piece = bytes(self._body)
                self._body.clear()
                yield piece
            else:
                await self._receive()

    async def read(self) -> bytes:
        return b"".join([piece async for piece in self.pieces()])

    async def cause(self) -> str:
        """What a refusal says."""
        text = await anext(self.pieces(), b"")
        return " ".join(text[:_LONGEST_CAUSE].decode(errors="replace").split())

    async def _receive(self) -> None:
        async with _in_time(self._patience):
            data = await self._reader.read(_READ_BYTES)
        if not data:
            raise TransferError("the connection was closed before the answer's end")
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise TransferError("the answer is not HTTP") from None

    # Called by the parser

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, piece: bytes) -> None:
        self._body += piece

    def on_message_complete(self) -> None:
        self._complete = True


@contextlib.asynccontextmanager
async def request(
    address: Address,
    tls: ssl.SSLContext | None,
    headers: Mapping[str, str],
    target: str,
    body: bytes | None = None,
    *,
    patience: float,
) -> AsyncIterator[Answer]:
    """A POST if it has a body, or else a GET. `patience` is for each silence, not for the whole."""
    async with _in_time(patience):
        reader, writer = await asyncio.open_connection(*address, ssl=tls, limit=_READ_BYTES)
    try:
        # Callers without credentials must use a name that the master knows, or else a number.
        peer = writer.get_extra_info("peername") or address
        fields = {"Host": str(Address(*peer[:2])), "Connection": "close", **headers}
        if body is not None:
            fields["Content-Length"] = str(len(body))
        lines = [f"{'GET' if body is None else 'POST'} {target} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in fields.items()]
        if not writer.is_closing():
            writer.write("\r\n".join([*lines, "", ""]).encode() + (body or b""))
        answer = Answer(reader, patience)
        await answer.await_head()
        yield answer
    finally:
        writer.transport.abort()


@contextlib.asynccontextmanager
async def _in_time(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise TransferError(f"it was silent for {seconds:g} seconds") from None
    except OSError as error:
        raise TransferError(error.strerror or str(error) or "the connection failed") from None
