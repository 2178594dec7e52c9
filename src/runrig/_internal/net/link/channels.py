"""Byte streams inside the link, so that an agent is reached through its master's port.

Flow is controlled by credit. A sender may have only a window of bytes under way, and the receiver
grants more as its protocol takes them. So a large download holds up no ping or order.
"""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from runrig._internal.net.link.messages import (
    ChannelCredit,
    ChannelData,
    ChannelTraffic,
    CloseChannel,
)

WINDOW_BYTES = 128 * 2**10
# A few long downloads at a time get a wider window, so that round trips do not set their pace.
_WIDE_WINDOW_BYTES, _MOST_WIDE_CHANNELS = 2 * 2**20, 4


class Channels:
    """The open channels at one end of one link, by number."""

    def __init__(self, send: Callable[[ChannelTraffic], None]) -> None:
        self.send = send
        self.open: dict[int, ChannelTransport] = {}
        self.wide: set[int] = set()

    def attach(self, number: int, protocol: asyncio.Protocol, owner: str | None = None) -> None:
        """Open a channel as this protocol's transport. It counts against `owner`."""
        channel = self.open[number] = ChannelTransport(self, number, protocol, owner)
        protocol.connection_made(channel)

    def receive(self, message: ChannelTraffic) -> None:
        if channel := self.open.get(message.number):
            channel.receive(message)

    def lose_all(self) -> None:
        """End every channel with an error, as the link is lost."""
        for channel in list(self.open.values()):
            channel.end(ConnectionResetError("the link between master and agent was lost"))


class ChannelTransport(asyncio.Transport):
    """One byte stream, as an asyncio transport."""

    def __init__(
        self, channels: Channels, number: int, protocol: asyncio.Protocol, owner: str | None
    ) -> None:
        super().__init__()
        self.owner = owner
        self._channels = channels
        self._number = number
        self._protocol = protocol
        self._unsent = bytearray()
        self._credit = WINDOW_BYTES
        self._window = WINDOW_BYTES  # What the other end may have under way.
        self._owed = self._received = 0
        self._closing = self._writing_paused = self._reading_paused = False

    def receive(self, message: ChannelTraffic) -> None:
        match message:
            case ChannelData(data=data):
                self._owed += len(data)
                self._received += len(data)
                if self._owed > self._window:
                    self.abort()
                    return
                if not self._closing:
                    self._protocol.data_received(data)
                self._give_credit()
            case ChannelCredit(size=size):
                self._credit += size
                self._flush()
            case CloseChannel():
                self.end(None)

    def end(self, error: Exception | None) -> None:
        """Forget the channel and tell its protocol, without a word to the other end."""
        if self._channels.open.pop(self._number, None):
            self._channels.wide.discard(self._number)
            self._closing = True
            self._unsent.clear()
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, error)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self._closing:
            self._unsent += data
            self._flush()

    def close(self) -> None:
        self._closing = True
        self._flush()

    def write_eof(self) -> None:
        self.close()

    def abort(self) -> None:
        self._unsent.clear()
        self.close()

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = cast(asyncio.Protocol, protocol)

    def is_closing(self) -> bool:
        return self._closing

    def pause_reading(self) -> None:
        """Stop granting credit. What is under way still arrives."""
        self._reading_paused = True

    def resume_reading(self) -> None:
        self._reading_paused = False
        self._give_credit()

    def get_write_buffer_size(self) -> int:
        return len(self._unsent)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return default

    def _give_credit(self) -> None:
        """Grant what has been taken once it is a quarter of the window, and perhaps widen that."""
        if self._owed < self._window // 4 or self._reading_paused:
            return
        before, wide = self._window, self._channels.wide
        is_long = self._received > _WIDE_WINDOW_BYTES and not self._closing
        if is_long and len(wide) < _MOST_WIDE_CHANNELS:
            wide.add(self._number)
            self._window = _WIDE_WINDOW_BYTES
        self._channels.send(ChannelCredit(self._number, self._owed + self._window - before))
        self._owed = 0

    def _flush(self) -> None:
        """Send what the credit allows, and then finish closing, or pause or resume the writer."""
        if piece := bytes(self._unsent[: self._credit]):
            del self._unsent[: self._credit]
            self._credit -= len(piece)
            self._channels.send(ChannelData(self._number, piece))
        if self._closing:
            if not self._unsent and self._number in self._channels.open:
                self._channels.send(CloseChannel(self._number))
                self.end(None)
        elif bool(self._unsent) != self._writing_paused:
            self._writing_paused = bool(self._unsent)
            (self._protocol.pause_writing if self._unsent else self._protocol.resume_writing)()
