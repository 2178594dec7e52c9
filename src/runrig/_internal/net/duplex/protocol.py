"""The frames of a duplex connection, and what either end knows of its streams. It does no I/O.

A frame is as in `base.framing`, and holds a byte for its kind, four for a stream's number, and the
rest. A stream exists from its first use until both ends have closed it. Its sender may have only a
window of bytes unread, so the connection itself can always be read: a stream whose reader is slow
holds up no other, nor a message or a heartbeat.
"""

import struct
from collections import deque

from runrig._internal.base.framing import frame, frame_size, take_frame

WINDOW_BYTES = 512 * 2**10
MAX_MESSAGE_BYTES = 2**20  # Of one, and also of all that are unread.
HEARTBEAT_SECONDS = 3.0
SILENT_SECONDS = 30.0  # After so long without a frame, the other end is taken to be gone.
SILENT = f"nothing has been heard for {SILENT_SECONDS:g} s"
MESSAGES = -1  # Stands for the messages, among the numbers of streams.

_HEARTBEAT, _MESSAGE, _DATA, _CREDIT, _END, _CLOSE, _GOODBYE = range(7)
_HEAD = struct.Struct(">BI")


class _Stream:
    """One stream, in both directions."""

    def __init__(self) -> None:
        self.unread = bytearray()
        self.credit = WINDOW_BYTES
        self.has_end = self.is_closed_here = self.is_closed_there = False


class Multiplexer:
    """One end of a duplex connection. Its owner sends what gathers in `outgoing`.

    A method that would have to wait returns None. Failures are raised as ConnectionError.
    """

    def __init__(self, most_streams: int) -> None:
        self.outgoing = bytearray()
        self.failure: str | None = None  # Why the connection is over. Its owner sets it.
        self._most_streams = most_streams
        self._incoming = bytearray()
        self._streams: dict[int, _Stream] = {}
        self._messages: deque[bytes] = deque()
        self._message_bytes = 0

    def feed(self, data: bytes) -> set[int]:
        """Take in what has arrived, and return the streams that it has changed.

        Raises ConnectionError at a goodbye or a bad frame.
        """
        changed = set()
        self._incoming += data
        while (payload := take_frame(self._incoming)) is not None:
            if len(payload) < _HEAD.size:
                raise ConnectionError("a frame is too short")
            kind, number = _HEAD.unpack_from(payload)
            if kind == _MESSAGE:
                changed.add(MESSAGES)
                self._messages.append(bytes(payload[_HEAD.size :]))
                self._message_bytes += len(payload)
                if self._message_bytes > MAX_MESSAGE_BYTES + _HEAD.size:
                    raise ConnectionError("too many messages are unread")
            elif kind == _GOODBYE:
                raise ConnectionError("the other end has finished")
            elif kind != _HEARTBEAT:
                changed.add(number)
                self._on_stream_frame(kind, number, payload[_HEAD.size :])
            if len(self._streams) > self._most_streams:  # Also those that only we have closed.
                raise ConnectionError(f"there are over {self._most_streams} streams")
        if frame_size(self._incoming) > 2 * MAX_MESSAGE_BYTES:
            raise ConnectionError("a frame is too long")
        return changed

    def heartbeat(self) -> None:
        self._send(_HEARTBEAT, 0)

    def say_goodbye(self) -> None:
        """Have the other end hang up, once it has all that was sent."""
        self._send(_GOODBYE, 0)

    def send_message(self, message: bytes) -> None:
        self._send(_MESSAGE, 0, message)

    def take_message(self) -> bytes | None:
        """Return the next message. Those that came before a failure are still returned."""
        if not self._messages:
            self._check()
            return None
        message = self._messages.popleft()
        self._message_bytes -= _HEAD.size + len(message)
        return message

    def read(self, number: int) -> bytes | None:
        """Return all that is unread of a stream, or nothing at its end."""
        stream = self._stream(number)
        if data := bytes(stream.unread):
            stream.unread.clear()
            self._send(_CREDIT, number, len(data).to_bytes(4))
        elif not stream.has_end:
            self._check(stream)
            return None
        return data

    def write(self, number: int, data: bytes) -> bytes | None:
        """Send as much as the stream's window allows, and return the rest."""
        self._check(stream := self._stream(number))
        if not (size := min(stream.credit, len(data))):
            return None
        stream.credit -= size
        self._send(_DATA, number, data[:size])
        return data[size:]

    def write_eof(self, number: int) -> None:
        """End a stream in this direction."""
        self._send(_END, number)

    def close_stream(self, number: int) -> None:
        """Give a stream up, in both directions. It must not be used again.

        The other end can still read what was sent, and then fails unless `write_eof` came first.
        """
        stream = self._stream(number)
        stream.is_closed_here = True
        stream.unread.clear()
        self._send(_CLOSE, number)
        if stream.is_closed_there:
            del self._streams[number]

    def _on_stream_frame(self, kind: int, number: int, body: bytearray) -> None:
        stream = self._stream(number)
        if kind == _CLOSE:
            stream.is_closed_there = True
            if stream.is_closed_here:
                del self._streams[number]
        elif kind == _END:
            stream.has_end = True
        elif kind == _CREDIT:
            stream.credit += int.from_bytes(body[:4])
        elif kind != _DATA:
            raise ConnectionError(f"a frame is of the unknown kind {kind}")
        elif not stream.is_closed_here:
            stream.unread += body
        if max(stream.credit, len(stream.unread)) > WINDOW_BYTES:
            raise ConnectionError("a stream has overrun its window")

    def _stream(self, number: int) -> _Stream:
        if number not in self._streams:
            self._streams[number] = _Stream()
        return self._streams[number]

    def _check(self, stream: _Stream | None = None) -> None:
        if self.failure:
            raise ConnectionAbortedError(self.failure)
        if stream and (stream.is_closed_here or stream.is_closed_there):
            raise BrokenPipeError("the stream has been closed")

    def _send(self, kind: int, number: int, body: bytes = b"") -> None:
        if not self.failure:
            self.outgoing += frame(_HEAD.pack(kind, number) + body)
