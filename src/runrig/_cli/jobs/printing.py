"""Tasks' output, on our own stdout and stderr."""

import sys
from collections.abc import Callable

from runrig._cli.calling import warn
from runrig.jobs._client.sandbox import STREAMS, Sandbox

_LONGEST_LINE_BYTES = 2**20  # A longer one is broken, so that memory stays bounded.


class Printer:
    """One attempt's logs, each byte once. With `prefixed`, as whole lines, after the index."""

    def __init__(
        self, index: int, *, prefixed: bool, before_writing: Callable[[], None] = lambda: None
    ) -> None:
        self._index = index
        self._prefix = f"{index}: ".encode() if prefixed else b""
        self._before_writing = before_writing
        self._offsets = dict.fromkeys(STREAMS, 0)
        self._unfinished = dict.fromkeys(STREAMS, b"")

    def catch_up(self, sandbox: Sandbox) -> bool:
        """Whether there was anything new."""
        before = dict(self._offsets)
        for stream in STREAMS:
            for offset, data in sandbox.log(stream, self._offsets[stream]):
                if dropped := offset - self._offsets[stream]:
                    self._before_writing()
                    warn(
                        f"task {self._index}: {dropped} bytes of {stream} were dropped,"
                        " past the agent's --max_log_size"
                    )
                self._offsets[stream] = offset + len(data)
                self._write(stream, self._as_lines(stream, data) if self._prefix else data)
        return self._offsets != before

    def finish(self) -> None:
        for stream in STREAMS:
            if self._unfinished[stream]:
                self._write(stream, self._as_lines(stream, b"\n"))

    def _as_lines(self, stream: str, data: bytes) -> bytes:
        *lines, rest = (self._unfinished[stream] + data).split(b"\n")
        if len(rest) > _LONGEST_LINE_BYTES:
            lines, rest = [*lines, rest], b""
        self._unfinished[stream] = rest
        return b"".join(b"%b%b\n" % (self._prefix, line) for line in lines)

    def _write(self, stream: str, data: bytes) -> None:
        if data and (file := getattr(sys, stream)):
            self._before_writing()
            file.buffer.write(data)
            file.flush()
