"""The link's transport: an HTTP upgrade on the master's port, then frames.

A frame is a 4-byte length and a MessagePack array of messages.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, cast

import msgspec

from runrig.link import messages

PATH = "/internal/agent"
PROTOCOL = f"runrig-link/{messages.VERSION}"
MAX_FRAME_BYTES = 256 * 2**20
_MAX_HEAD_BYTES = 8192

_log = logging.getLogger(__name__)
_encode = msgspec.msgpack.Encoder().encode
_Received = TypeVar("_Received")


class Link(asyncio.Protocol, Generic[_Received]):
    """One end. `on_close` is called exactly once, with the cause."""

    _decoder: msgspec.msgpack.Decoder[Any]

    def __init__(
        self, on_messages: Callable[[list[_Received]], None], on_close: Callable[[str], None]
    ) -> None:
        self._on_messages = on_messages
        self._on_close = on_close
        self._buffer = bytearray()
        self._cause = "the connection was closed"

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close(str(exc) if exc else self._cause)

    def send(self, batch: Sequence[messages.ToAgent | messages.ToMaster]) -> None:
        if self._transport.is_closing():
            return
        if self._transport.get_write_buffer_size() > MAX_FRAME_BYTES:
            self.abort("the other end has stopped reading")
            return
        frame = _encode(batch)
        self._transport.write(len(frame).to_bytes(4) + frame)

    def close(self) -> None:
        """Close once all that was sent has left."""
        self._transport.close()

    def abort(self, cause: str) -> None:
        self._cause = cause
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= 4 and not self._transport.is_closing():
            end = 4 + int.from_bytes(buffer[:4])
            if end > MAX_FRAME_BYTES:
                self.abort(f"a frame of {end} bytes is over the limit of {MAX_FRAME_BYTES}")
                return
            if end > len(buffer):
                return
            try:
                batch = self._decoder.decode(buffer[4:end])
            except (ValueError, RecursionError) as error:
                _log.warning("Dropping a link that sent a malformed frame: %s", error)
                self.abort(f"a frame was malformed: {error}")
                return
            del buffer[:end]
            self._on_messages(batch)


class LinkToAgent(Link[messages.ToMaster]):
    """The master's end, which takes over from the HTTP server."""

    _decoder = msgspec.msgpack.Decoder(list[messages.ToMaster])


class LinkToMaster(Link[messages.ToAgent]):
    """An agent's end. It may send once `on_open` has been called."""

    _decoder = msgspec.msgpack.Decoder(list[messages.ToAgent])

    def __init__(
        self,
        host: str,
        on_open: Callable[[], None],
        on_messages: Callable[[list[messages.ToAgent]], None],
        on_close: Callable[[str], None],
    ) -> None:
        super().__init__(on_messages, on_close)
        self._host = host
        self._on_open = on_open
        self._head: bytes | None = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        headers = f"Host: {self._host}\r\nConnection: upgrade\r\nUpgrade: {PROTOCOL}\r\n"
        self._transport.write(f"GET {PATH} HTTP/1.1\r\n{headers}\r\n".encode())

    def data_received(self, data: bytes) -> None:
        if self._head is None:
            super().data_received(data)
            return
        self._head += data
        head, complete, rest = self._head.partition(b"\r\n\r\n")
        if complete and head.startswith(b"HTTP/1.1 101"):
            self._head = None
            self._on_open()
            super().data_received(rest)
        elif complete or len(head) > _MAX_HEAD_BYTES:
            answer = b" ".join((head.partition(b"\r\n")[0][:80], rest[:200]))
            self.abort(f"it answered {answer.decode(errors='replace').strip()!r}")
