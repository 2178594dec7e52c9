"""A server's end of a duplex connection."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar, cast

from runrig._internal.base.logs import Logger
from runrig._internal.net.duplex.protocol import (
    HEARTBEAT_SECONDS,
    MAX_MESSAGE_BYTES,
    MESSAGES,
    SILENT,
    SILENT_SECONDS,
    WINDOW_BYTES,
    Multiplexer,
)

_serving: set[asyncio.Task[None]] = set()
_log = Logger(__name__)

T = TypeVar("T")


class Duplex(asyncio.Protocol):
    """The asyncio form of `Multiplexer`, whose methods say what these do.

    `serve` runs once it is connected, and its return ends the connection. If that is lost first,
    it is cancelled.
    """

    def __init__(
        self, serve: Callable[["Duplex"], Coroutine[Any, Any, None]], most_streams: int
    ) -> None:
        self._serve = serve
        self._streams = Multiplexer(most_streams)
        self._most_unsent = most_streams * WINDOW_BYTES + MAX_MESSAGE_BYTES
        self._waiters: dict[int, asyncio.Event] = {}  # By stream, so that idle ones cost nothing.
        self._silent_beats = 0  # Not a time, so that our own stall is not blamed on the client.

    def send_message(self, message: bytes) -> None:
        self._streams.send_message(message)
        self._flush()

    async def receive_message(self) -> bytes:
        return await self._wait_for(MESSAGES, self._streams.take_message)

    async def read(self, number: int) -> bytes:
        return await self._wait_for(number, lambda: self._streams.read(number))

    async def write(self, number: int, data: bytes) -> None:
        def write_some() -> bytes | None:
            return self._streams.write(number, data)

        while data:
            data = await self._wait_for(number, write_some)

    def write_eof(self, number: int) -> None:
        self._streams.write_eof(number)
        self._flush()

    def close_stream(self, number: int) -> None:
        self._streams.close_stream(number)
        self._flush()
        self._wake([number])

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._task = asyncio.create_task(self._serve(self))
        _serving.add(self._task)
        self._task.add_done_callback(self._on_served)
        self._beat()
        if transport.is_closing():  # The client left before the upgrade, and we will not be told.
            self.connection_lost(None)

    def data_received(self, data: bytes) -> None:
        self._silent_beats = 0
        try:
            self._wake(self._streams.feed(data))
        except ConnectionError as error:
            self._fail(str(error))

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("the connection was lost")

    def _fail(self, cause: str) -> None:
        if not self._streams.failure:
            self._streams.failure = cause
            self._next_beat.cancel()
            self._task.cancel()
            self._transport.abort()
            self._wake(list(self._waiters))

    def _on_served(self, task: asyncio.Task[None]) -> None:
        _serving.discard(task)
        if not task.cancelled() and not isinstance(task.exception(), ConnectionError | None):
            _log.error("Failed to serve a duplex connection", exc_info=task.exception())
        # If we hung up, the client's next write could reset what it has not read yet.
        self._streams.say_goodbye()
        self._flush()

    def _beat(self) -> None:
        self._next_beat = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._beat)
        self._silent_beats += 1
        if self._silent_beats > SILENT_SECONDS / HEARTBEAT_SECONDS:
            self._fail(SILENT)
        self._streams.heartbeat()
        self._flush()

    async def _wait_for(self, number: int, attempt: Callable[[], T | None]) -> T:
        while (result := attempt()) is None:
            await self._waiters.setdefault(number, asyncio.Event()).wait()
        self._flush()
        return result

    def _wake(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if waiters := self._waiters.pop(number, None):
                waiters.set()

    def _flush(self) -> None:
        data = bytes(self._streams.outgoing)
        self._streams.outgoing.clear()
        if data and not self._transport.is_closing():
            self._transport.write(data)
            if self._transport.get_write_buffer_size() > self._most_unsent:
                self._fail("the client does not read")
