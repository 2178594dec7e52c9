"""A connection that carries typed messages, each as MessagePack in a length-prefixed frame."""

import asyncio
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import msgspec

from runrig._internal.base.framing import frame, frame_size, take_frame
from runrig._internal.base.logs import Logger

_log = Logger(__name__)
_encode = msgspec.msgpack.Encoder().encode
_Received = TypeVar("_Received")
_Sent = TypeVar("_Sent")


class MessageConnection(asyncio.Protocol, Generic[_Received, _Sent]):
    """One end of the connection. `on_close` is called exactly once, with the cause.

    It is aborted if a frame is malformed or over `max_bytes`, or if that much waits to be sent.
    """

    def __init__(
        self,
        decoder: msgspec.msgpack.Decoder[Any],
        on_message: Callable[[_Received], None],
        on_close: Callable[[str], None],
        max_bytes: int = 2**32,
    ) -> None:
        self._decode = decoder.decode
        self._on_message = on_message
        self._on_close = on_close
        self._max_bytes = max_bytes
        self._buffer = bytearray()
        self._cause = "the connection was closed"

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close(str(exc) if exc else self._cause)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        self._take_frames()

    def send(self, message: _Sent) -> None:
        """Send a message, or drop it if the connection is closing."""
        if self._transport.is_closing():
            return
        if self._transport.get_write_buffer_size() > self._max_bytes:
            self.abort("the other end has stopped reading")
            return
        self._transport.write(frame(_encode(message)))

    def close(self) -> None:
        """Close once all that was sent has left."""
        self._transport.close()

    def abort(self, cause: str) -> None:
        """Close at once, and have `on_close` told this cause."""
        self._cause = cause
        self._transport.abort()

    def _take_frames(self) -> None:
        while self._buffer and not self._transport.is_closing():
            if (size := frame_size(self._buffer)) > self._max_bytes:
                self.abort(f"a frame of {size} bytes is over the limit of {self._max_bytes}")
                return
            if (payload := take_frame(self._buffer)) is None:
                return
            try:
                message = self._decode(payload)
            except (ValueError, RecursionError) as error:
                _log.warning("Dropping a link that sent a malformed frame: {}", error)
                self.abort(f"a frame was malformed: {error}")
                return
            self._on_message(message)
