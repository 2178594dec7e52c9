"""RecordIO, the framing of event streams: a length in decimal, a newline, and that many bytes."""

from runrig.wire.codec import WireError

_LONGEST_HEADER = 21


def frame(record: bytes) -> bytes:
    """Return a record with its length before it."""
    return b"%d\n%b" % (len(record), record)


class Reader:
    """Finds the records in a stream, however it is cut into pieces."""

    def __init__(self, max_record_bytes: int = 2**31) -> None:
        self._max_record_bytes = max_record_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Take the next piece of the stream, and return the records that it completes."""
        buffer = self._buffer
        records: list[bytes] = []
        buffer += data
        while (newline := buffer.find(b"\n", 0, _LONGEST_HEADER)) >= 0:
            end = newline + 1 + self._length(buffer[:newline])
            if end > len(buffer):
                return records
            records.append(bytes(buffer[newline + 1 : end]))
            del buffer[:end]
        if len(buffer) >= _LONGEST_HEADER:
            raise WireError(f"a record starts with {bytes(buffer[:20])!r}, not with its length")
        return records

    def _length(self, header: bytearray) -> int:
        if not header.isdigit():
            raise WireError(f"a record starts with {bytes(header)!r}, not with its length")
        if (length := int(header)) > self._max_record_bytes:
            raise WireError(f"a record has {length} bytes; the limit is {self._max_record_bytes}")
        return length
