"""Both ends of the link: an HTTP upgrade on the master's port, and then frames.

Each frame holds a MessagePack array of messages. The master's answer to the upgrade names its
epoch, or redirects to the leader.
"""

import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from runrig._internal.net.http_client.protocol import NotHttp, ResponseParser, encode_request
from runrig._internal.net.link import messages
from runrig._internal.net.link.pacing import Pacer
from runrig._internal.net.messaging import MessageConnection

PATH = "/internal/agent"
PROTOCOL = f"runrig-link/{messages.VERSION}"
EPOCH_HEADER = "Runrig-Epoch"
MAX_FRAME_BYTES = 256 * 2**20
BACKED_UP_BYTES = 16 * 2**20


class Epoch(NamedTuple):
    """A leader's term. Each elected leader of one cluster has a higher number than the last."""

    cluster: str
    number: int

    def __str__(self) -> str:
        return f"{self.cluster}/{self.number}"


class LinkToAgent(MessageConnection[list[messages.ToMaster], Sequence[messages.ToAgent]]):
    """The master's end, which takes over from the HTTP server.

    `on_backed_up` is told when over `BACKED_UP_BYTES` wait to be sent, and when most have left.
    """

    _decoder = msgspec.msgpack.Decoder(list[messages.ToMaster])

    def __init__(
        self,
        on_messages: Callable[[list[messages.ToMaster]], None],
        on_close: Callable[[str], None],
        pacer: Pacer,
        on_backed_up: Callable[[bool], None] = lambda _: None,
    ) -> None:
        super().__init__(self._decoder, on_messages, on_close, MAX_FRAME_BYTES)
        self._pacer = pacer
        self._on_backed_up = on_backed_up
        self._is_scheduled = self._is_paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._transport.set_write_buffer_limits(BACKED_UP_BYTES)

    def pause_writing(self) -> None:
        self._on_backed_up(True)

    def resume_writing(self) -> None:
        self._on_backed_up(False)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        if not self._is_scheduled:
            self._is_scheduled = True
            self._pacer.run(self._tick)
        elif not self._is_paused:
            self._is_paused = True
            self._transport.pause_reading()

    def eof_received(self) -> None:
        self._take_frames()  # An agent's last message may say that it leaves.

    def connection_lost(self, exc: Exception | None) -> None:
        self._buffer.clear()
        super().connection_lost(exc)

    def _tick(self) -> None:
        self._is_scheduled = False
        try:
            self._take_frames()
        except Exception:
            self.abort("its message could not be handled")  # As the loop does for a reader.
            raise
        if self._is_paused and not self._transport.is_closing():
            self._is_paused = False
            self._transport.resume_reading()


class LinkToMaster(MessageConnection[list[messages.ToAgent], Sequence[messages.ToMaster]]):
    """An agent's end. It may send once `on_open` has been called."""

    _decoder = msgspec.msgpack.Decoder(list[messages.ToAgent])

    def __init__(
        self,
        headers: Mapping[str, str],
        on_open: Callable[[], None],
        on_messages: Callable[[list[messages.ToAgent]], None],
        on_close: Callable[[str], None],
    ) -> None:
        super().__init__(self._decoder, on_messages, on_close, MAX_FRAME_BYTES)
        self._headers = {**headers, "Connection": "upgrade", "Upgrade": PROTOCOL}
        self.epoch: Epoch | None = None  # Of an elected master.
        self.redirect: str | None = None  # From a standby.
        self._on_open = on_open
        self._greeted = False
        self._response: ResponseParser | None = ResponseParser()  # Until the upgrade.

    def greet(self) -> None:
        """Send the request to upgrade. Until then, closing is left to the event loop."""
        if self._transport.is_closing():
            return
        self._greeted = True
        self._transport.write(encode_request("GET", PATH, self._headers))

    def abandon(self) -> None:
        """Close it if it was greeted, and call nothing back: a paused master may never hang up."""
        self._on_close = lambda _: None
        self._on_message = lambda _: None
        if self._greeted:
            self.close()

    def data_received(self, data: bytes) -> None:
        if (response := self._response) is None:
            super().data_received(data)
            return
        try:
            response.feed(data)
        except NotHttp:
            self.abort(f"it answered {data[:80].decode(errors='replace').strip()!r}")
            return
        if response.status == 101:
            self._response = None
            header = response.headers.get(EPOCH_HEADER.lower(), "")
            if epoch := re.fullmatch(r"(.+)/([0-9]{1,20})", header):
                self.epoch = Epoch(epoch[1], int(epoch[2]))
            self._on_open()
            super().data_received(response.after_upgrade)
        elif response.status == 307:
            self.redirect = response.headers.get("location", "")
            self.abort("it does not lead")
        elif response.has_head:
            text = b"".join(response.take_pieces())[:200].decode(errors="replace")
            answer = f"HTTP/1.1 {response.status} {response.reason[:80]} {text}"
            self.abort(f"it answered {answer.strip()!r}")
