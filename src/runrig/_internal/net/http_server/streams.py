"""A chunked response that is written no faster than it is read.

Bytes go straight to the transport while it takes them, and otherwise wait in a queue. The queue
also holds iterators, which are advanced only when the client is ready, so a large answer is never
whole in memory. A client that falls too far behind is dropped.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator

from runrig._internal.base.logs import Logger

# A reader is dropped when this much waits for it...
MAX_BACKLOG_BYTES = 64 * 2**20
# ...or when this much does, and it has taken nothing for so long.
STALLED_BACKLOG_BYTES = 8 * 2**20
STALLED_SECONDS = 10.0
# The kernel ends a connection whose peer acknowledges nothing for so long: five heartbeats.
DEAD_PEER_SECONDS = 75

_BYTES_PER_ITERATION = 256 * 2**10
_log = Logger(__name__)


def chunk(data: bytes) -> bytes:
    """Frame bytes as one chunk. An empty one ends the body."""
    return b"%x\r\n%b\r\n" % (len(data), data)


class Stream:
    """The body of one chunked response. `on_close` is called once it has ended."""

    def __init__(self, transport: asyncio.Transport, on_finish: Callable[[], None]) -> None:
        self.on_close: Callable[[], None] = lambda: None
        self._transport = transport
        self._on_finish = on_finish
        self._loop = asyncio.get_running_loop()
        self._queue: deque[tuple[bytes | Iterator[bytes], int]] = deque()
        self._queued_bytes = 0
        self._promised_bytes = 0
        self._paused = self._ending = self._closed = False
        self._next_tick: asyncio.Handle | None = None
        self._stall_check: asyncio.TimerHandle | None = None
        self._sender: asyncio.Task[None] | None = None
        self._writable: asyncio.Future[None] | None = None  # What the sender waits for.
        if transport.is_closing():
            self._loop.call_soon(self.connection_lost)

    def send(self, chunks: bytes) -> None:
        """Send bytes that `chunk` has framed."""
        if self._ending or self._transport.is_closing():
            return
        if not self._queue and not self._paused:
            self._transport.write(chunks)
        elif self._queued_bytes > MAX_BACKLOG_BYTES:
            self._drop()
        else:
            self._queue.append((chunks, len(chunks)))
            self._queued_bytes += len(chunks)

    def send_lazily(self, slices: Iterator[bytes], about_bytes: int = 0) -> None:
        """Send the framed bytes that `slices` yields, one slice in each iteration of the loop."""
        if self._ending or self._transport.is_closing():
            return
        if self._queue and self._promised_bytes > 16 * MAX_BACKLOG_BYTES:
            self._drop()
            return
        self._queue.append((slices, about_bytes))
        self._promised_bytes += about_bytes
        self._tick_soon()

    def send_awaited(self, slices: AsyncGenerator[bytes, None]) -> None:
        """Frame and send a whole body. A slice is asked for once the last has been taken."""
        self._sender = self._loop.create_task(self._send_all(slices))

    async def _send_all(self, slices: AsyncGenerator[bytes, None]) -> None:
        try:
            async with contextlib.aclosing(slices):
                async for data in slices:
                    if data:
                        self.send(chunk(data))
                    if self._transport.is_closing():  # `connection_lost` comes only later.
                        return
                    while self._paused:
                        self._writable = self._loop.create_future()
                        await self._writable
        except Exception:
            _log.exception("Failed to finish an answer")
            self.abort()
        else:
            self.end()

    def end(self) -> None:
        """Finish the response after all that was sent."""
        self._ending = True
        self._tick_soon()

    def abort(self) -> None:
        self._transport.abort()

    def pause_writing(self) -> None:
        self._paused = True
        self._watch_for_stall()

    def resume_writing(self) -> None:
        self._paused = False
        if self._writable and not self._writable.done():
            self._writable.set_result(None)
        if self._stall_check:
            self._stall_check.cancel()
        self._tick_soon()

    def connection_lost(self) -> None:
        if not self._closed:
            self._closed = self._ending = True
            self._queue.clear()
            if self._sender:
                self._sender.cancel()
            if self._stall_check:
                self._stall_check.cancel()
            self.on_close()

    def _tick_soon(self) -> None:
        if self._next_tick is None:
            self._next_tick = self._loop.call_soon(self._tick)

    def _tick(self) -> None:
        self._next_tick = None
        if self._closed or self._transport.is_closing():
            return
        if self._queue and not self._paused:
            try:
                self._write_some()
            except Exception:
                self._transport.abort()  # Half an answer must not look like a whole one.
                raise
        if self._queue:
            if not self._paused:
                self._tick_soon()
        elif self._ending:
            self._transport.write(chunk(b""))
            self.connection_lost()
            self._on_finish()

    def _write_some(self) -> None:
        queue = self._queue
        first, size = queue[0]
        if not isinstance(first, bytes):
            if (data := next(first, None)) is None:
                queue.popleft()
                self._promised_bytes -= size
            elif data:
                self._transport.write(data)
            return
        parts, written = [], 0
        while queue and isinstance(part := queue[0][0], bytes) and written < _BYTES_PER_ITERATION:
            parts.append(part)
            written += queue.popleft()[1]
        self._queued_bytes -= written
        self._transport.write(b"".join(parts))

    def _watch_for_stall(self) -> None:
        unsent = self._transport.get_write_buffer_size()
        self._stall_check = self._loop.call_later(STALLED_SECONDS, self._check_stall, unsent)

    def _check_stall(self, unsent_before: int) -> None:
        unsent = self._transport.get_write_buffer_size()
        backlog = unsent + self._queued_bytes + self._promised_bytes
        if unsent >= unsent_before and backlog > STALLED_BACKLOG_BYTES:
            self._drop()
        else:
            self._watch_for_stall()

    def _drop(self) -> None:
        peer = self._transport.get_extra_info("peername")
        _log.warning("Closing the stream to {}, whose reader has fallen too far behind", peer)
        self._transport.abort()
