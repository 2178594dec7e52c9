"""Tasks' output, on our own stdout and stderr."""

import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from typing import IO

from runrig._internal.cli.arguments import CommandError
from runrig._internal.jobs.client.logs import Logs
from runrig._internal.jobs.client.queue import Document

_HOLD_SECONDS = 1.0  # How long half a line waits for its end, so that no other task's splits it.
_MOST_HELD_IN_MEMORY = 256 * 2**10
_DESCRIPTORS = {"stdout": 1, "stderr": 2}


class Screen:
    """Our stdout and stderr, and whose line is unfinished on each."""

    def __init__(self, before_writing: Callable[[], None] = lambda: None) -> None:
        self._before_writing = before_writing
        is_shared = bool(sys.stdout and sys.stderr) and os.path.sameopenfile(1, 2)
        self._files = {"stdout": "stdout", "stderr": "stdout" if is_shared else "stderr"}
        self._terminals = {stream for stream, number in _DESCRIPTORS.items() if os.isatty(number)}
        self._unfinished: dict[str, tuple[bytes, str]] = {}  # By file: the prefix and the stream.

    @property
    def is_at_a_line_start(self) -> bool:
        """Of stderr, where progress bars and warnings go."""
        return self._files["stderr"] not in self._unfinished

    def has_unfinished(self, prefix: bytes, stream: str) -> bool:
        return self._unfinished.get(self._files[stream]) == (prefix, stream)

    def write_after(self, prefix: bytes, stream: str, data: bytes) -> None:
        """With the prefix at the start of each line."""
        if self.has_unfinished(prefix, stream):
            start = b""
        else:
            self.end_line(stream)
            start = prefix
        ends_line = data.endswith(b"\n")
        data = data[: len(data) - ends_line].replace(b"\n", b"\n" + prefix)
        if stream in self._terminals:  # Or a progress bar would write over its prefix.
            data = data.replace(b"\r", b"\r" + prefix)
        self.write(stream, b"".join([start, data, b"\n" * ends_line]))
        if ends_line:
            self._unfinished.pop(self._files[stream], None)
        else:
            self._unfinished[self._files[stream]] = prefix, stream

    def end_line(self, stream: str) -> None:
        if unfinished := self._unfinished.get(self._files[stream]):
            self.write(unfinished[1], b"\n")
            del self._unfinished[self._files[stream]]

    def make_way(self) -> None:
        """For a line of our own on stderr."""
        self._before_writing()
        self.end_line("stderr")

    def write(self, stream: str, data: bytes) -> None:
        """Python's own files lose bytes if they are unbuffered, or the descriptor never blocks."""
        if not getattr(sys, stream):
            return
        if self.is_at_a_line_start:
            self._before_writing()
        descriptor, rest = _DESCRIPTORS[stream], memoryview(data)
        while rest:
            try:
                rest = rest[os.write(descriptor, rest) :]
            except BlockingIOError:
                select.select([], [descriptor], [])
            except BrokenPipeError:
                raise
            except OSError as error:
                raise CommandError(f"cannot write {stream} ({error.strerror})") from None


class Printer(Logs):
    """One attempt's logs: as they are, or with `prefixed` after the index on each line."""

    def __init__(self, screen: Screen, index: int, attempt: Document, *, prefixed: bool) -> None:
        super().__init__(index, attempt)
        self.is_last_read = False  # No more will come, so no line waits for its end.
        self._screen = screen
        self._prefix = f"{index}: ".encode() if prefixed else b""
        self._held: dict[str, _HalfLine] = {}

    def write(self, stream: str, data: bytes) -> None:
        if not self._prefix:
            self._screen.write(stream, data)
            return
        cut = data.rfind(b"\n") + 1
        if self.is_last_read or (not cut and self._screen.has_unfinished(self._prefix, stream)):
            cut = len(data)
        if cut:
            self._release(stream)
            self._screen.write_after(self._prefix, stream, data[:cut])
        if cut < len(data):
            self._held.setdefault(stream, _HalfLine()).add(data[cut:])

    def caught_up(self, stream: str) -> None:
        if self.is_last_read or (stream in self._held and self._held[stream].is_due):
            self._release(stream)
        if self.is_last_read and self._screen.has_unfinished(self._prefix, stream):
            self._screen.end_line(stream)

    def _release(self, stream: str) -> None:
        if held := self._held.pop(stream, None):
            for data in held.pieces():
                self._screen.write_after(self._prefix, stream, data)


class _HalfLine:
    """A very long one is data, and no prompt: it waits in a file for as long as it grows."""

    def __init__(self) -> None:
        self._data = b""
        self._file: IO[bytes] | None = None
        self._since = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._since + _HOLD_SECONDS

    def add(self, data: bytes) -> None:
        self._data += data
        if self._file or len(self._data) > _MOST_HELD_IN_MEMORY:
            import tempfile

            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(self._data)
            self._data, self._since = b"", time.monotonic()

    def pieces(self) -> Iterator[bytes]:
        if self._file is None:
            yield self._data
            return
        with self._file as file:
            file.seek(0)
            yield from iter(lambda: file.read(_MOST_HELD_IN_MEMORY), b"")
