"""A container's terminal, or the pipe to its standard input. The agent may come and go."""

from __future__ import annotations

import errno
import os
import select
import stat
import termios
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from runrig._agent.supervisor.poller import Poller

_MOST_READS_AT_THE_END = 64


class Console:
    """`theirs` is the container's end. A terminal's output is copied to the sandbox's stdout."""

    def __init__(self, order: dict[str, Any], poller: Poller, consumed: Callable[[], None]) -> None:
        self._poller, self._consumed = poller, consumed
        self._input = bytearray()
        self._log: int | None = None
        if window := order.get("terminal"):
            self._log = _open_log(f"{order['directory']}/stdout")
            self._ours, self.theirs = os.openpty()
            self.resize(window)
            if order["account"]:
                os.fchown(self.theirs, order["account"][0], -1)
            poller.watch(self._ours, self._serve)
        else:
            self.theirs, self._ours = os.pipe()
        os.set_blocking(self._ours, False)
        self._is_open = True

    def resize(self, window: tuple[int, int]) -> None:
        if self._log is not None:
            termios.tcsetwinsize(self._ours, window)

    def write(self, data: bytes) -> None:
        """No data ends the input."""
        if self._is_open and (data or self._log is not None):
            self._input += data or termios.tcgetattr(self._ours)[6][termios.VEOF]
            self._serve()
        else:
            self._close_ours()
            self._consumed()

    def close(self) -> None:
        if self._log is not None:
            for _ in range(_MOST_READS_AT_THE_END):
                if not self._copy_output():
                    break
            os.close(self._log)
        self._close_ours()
        os.close(self.theirs)

    def _serve(self) -> None:
        if self._input:
            try:
                del self._input[: os.write(self._ours, self._input)]
            except BlockingIOError:
                pass
            except OSError:  # The terminal was hung up.
                self._input.clear()
            if not self._input:
                self._consumed()
        self._copy_output()
        reading = 0 if self._log is None else select.POLLIN
        if events := reading | (select.POLLOUT if self._input else 0):
            self._poller.watch(self._ours, self._serve, events)
        else:
            self._poller.unwatch(self._ours)

    def _copy_output(self) -> bool:
        with suppress(OSError):
            return self._log is not None and os.write(self._log, os.read(self._ours, 2**16)) > 0
        return False

    def _close_ours(self) -> None:
        if self._is_open:
            self._is_open = False
            self._poller.unwatch(self._ours)
            os.close(self._ours)


def _open_log(path: str) -> int:
    """The sandbox is its task's, so any part of the path may have been made a link."""
    found = os.open(path, os.O_PATH)
    try:
        pinned, status = f"/proc/self/fd/{found}", os.fstat(found)
        if os.readlink(pinned) != path or not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
            raise OSError(errno.EPERM, "its stdout is not a plain file")
        return os.open(pinned, os.O_WRONLY | os.O_APPEND)
    finally:
        os.close(found)
