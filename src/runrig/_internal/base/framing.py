"""Length-prefixed frames: four big-endian bytes of length, and then that many bytes of payload.

The agent's link, the queue's socket and the supervisor's socket are all framed so, and each encodes
its payloads in its own way. The supervisor imports this module, so it imports nothing itself.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    import asyncio

HEADER_BYTES = 4


def frame(payload: bytes) -> bytes:
    """Return the payload with its length before it."""
    return len(payload).to_bytes(HEADER_BYTES) + payload


def frame_size(received: bytes | bytearray) -> int:
    """Return the size of the first frame, header included.

    While the header itself is incomplete, the result is still more than has been received.
    """
    return HEADER_BYTES + int.from_bytes(received[:HEADER_BYTES])


def take_frame(received: bytearray) -> bytearray | None:
    """Remove the first frame from the buffer and return its payload, or None if it is not whole."""
    if len(received) < (end := frame_size(received)):
        return None
    payload = received[HEADER_BYTES:end]
    del received[:end]
    return payload


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    """Return the next payload of a stream. Raises EOFError if the stream ends first."""
    return await reader.readexactly(int.from_bytes(await reader.readexactly(HEADER_BYTES)))
