"""The format of an agent's answer to `POST /internal/output`.

The request lists parts: an attempt's stdout, stderr or results. The answer has the frames of each
part in turn, and each part closes with END. Unlike tar, it can say in the middle of a file that
the file could not be read, and it names an entry within its directory, so depth has no limit.
"""

import struct
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

ROUTE = "/internal/output"
RESULTS = "results"
MAX_PARTS = 1000

DATA = 0  # Of a log or the open file, from the offset `number`. A file's gaps are zeros.
START = 1  # The log starts at the offset `number` of the user's own file.
DIRECTORY = 2  # `data` is its name. What follows is inside it, until LEAVE.
LEAVE = 3
FILE = 4  # `data` is its name, and `number` its size. A PROBLEM before CLOSE voids it.
CLOSE = 5
LINK = 6  # `data` is its name, a NUL and its target.
PROBLEM = 7  # `data` says what could not be read. `number` may be MAY_PASS or NO_DATA.
MISSING = 8  # The sandbox is not there: not yet, or no longer.
END = 9  # `number` is the log's size, or the count of entries in the results.
# A client's reader adds these.
AGAIN = 10  # The connection broke. A log goes on from its offset, and results start over.
AWAY = 11  # The agent cannot be reached, and `data` says why. `number` is any HTTP status.

MAY_PASS = 1  # The files may well be there, and a later read may get them.
NO_DATA = 2  # It is a pipe, a socket or a device, so nothing is lost without it.

SLICE_BYTES = 2**20
_SLICE_SECONDS = 0.5
_HEAD = struct.Struct("!BIqHq")


class Frame(NamedTuple):
    """One unit of the stream. What `data` and `number` mean depends on its `kind`, as above."""

    kind: int
    data: bytes = b""
    number: int = 0
    mode: int = 0
    modified_ns: int = 0

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


def problem(text: str, *, may_pass: bool = False) -> Frame:
    """Return a PROBLEM frame with this text."""
    return Frame(PROBLEM, text.encode(errors="backslashreplace"), MAY_PASS if may_pass else 0)


def packed(frame: Frame) -> bytes:
    """Return a frame's bytes."""
    modified_ns = max(-(2**63), min(frame.modified_ns, 2**63 - 1))
    return (
        _HEAD.pack(frame.kind, len(frame.data), frame.number, frame.mode, modified_ns) + frame.data
    )


def next_slice(frames: Iterator[Frame]) -> tuple[bytes, bool]:
    """Pack frames for a bounded time and size. Return them, and whether the frames have ended."""
    pieces, size, deadline = [], 0, time.monotonic() + _SLICE_SECONDS
    while frame := next(frames, None):
        pieces.append(packed(frame))
        size += len(pieces[-1])
        if size >= SLICE_BYTES or time.monotonic() > deadline:
            break
    return b"".join(pieces), frame is None


def unpacked(slices: Iterable[bytes]) -> Iterator[Frame]:
    """Yield the frames in a stream of bytes, which may be cut anywhere."""
    buffer = bytearray()
    for data in slices:
        buffer += data
        while len(buffer) >= _HEAD.size:
            kind, length, *numbers = _HEAD.unpack_from(buffer)
            if len(buffer) < (end := _HEAD.size + length):
                break
            frame = Frame(kind, bytes(buffer[_HEAD.size : end]), *numbers)
            del buffer[:end]
            yield frame
