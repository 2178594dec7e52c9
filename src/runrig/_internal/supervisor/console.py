"""A container's terminal, or the pipe to its standard input. The agent may come and go."""

from __future__ import annotations

import errno
import os
import select
import stat
import termios

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from runrig._internal.supervisor.messages import StartContainer
    from runrig._internal.supervisor.poller import Poller

_MOST_READS_AT_THE_END = 64


class Console:
    """The supervisor's end of a container's terminal or input pipe. `theirs` is the other end.

    A terminal's output is copied to the sandbox's stdout, or for a job to the first pipe of `logs`.
    `on_written` is called whenever all input so far has been passed on.
    """

    def __init__(
        self, order: StartContainer, logs: list[int], poller: Poller, on_written: Callable[[], None]
    ) -> None:
        self._poller, self._on_written = poller, on_written
        self._input, self._output = bytearray(), b""
        self._log: int | None = None
        self._reads_left = _MOST_READS_AT_THE_END
        if window := order.terminal:
            self._log = os.dup(logs[0]) if logs else _open_log(f"{order.sandbox}/stdout")
            os.set_blocking(self._log, False)
            self._ours, self.theirs = os.openpty()
            self.resize(window)
            poller.watch(self._ours, self._serve)
        else:
            self.theirs, self._ours = os.pipe()
        if order.account:
            os.fchown(self.theirs, order.account[0], -1)
        os.set_blocking(self._ours, False)
        self._is_open = True

    def resize(self, window: tuple[int, int]) -> None:
        if self._log is not None:
            termios.tcsetwinsize(self._ours, window)

    def write(self, data: bytes) -> None:
        """Pass on input, without blocking. No data ends the input."""
        if self._is_open and (data or self._log is not None):
            self._input += data or termios.tcgetattr(self._ours)[6][termios.VEOF]
            self._serve()
        else:
            self._close_ours()
            self._on_written()

    def pass_on_output(self) -> bool:
        """Copy what an ended container left in its terminal. Return whether the log took it all."""
        while self._reads_left and self._copy_output():
            self._reads_left -= 1
        return not self._output

    def close(self) -> None:
        if self._log is not None:
            self.pass_on_output()
            self._poller.unwatch(self._log)
            os.close(self._log)
        self._close_ours()
        os.close(self.theirs)

    def _serve(self) -> None:
        """Move what can be moved in both directions, and watch for when more can."""
        if self._input:
            try:
                del self._input[: os.write(self._ours, self._input)]
            except BlockingIOError:
                pass
            except OSError:  # The terminal was hung up.
                self._input.clear()
            if not self._input:
                self._on_written()
        self._copy_output()
        reading = 0 if self._log is None or self._output else select.POLLIN
        if events := reading | (select.POLLOUT if self._input else 0):
            self._poller.watch(self._ours, self._serve, events)
        else:
            self._poller.unwatch(self._ours)

    def _copy_output(self) -> bool:
        """Copy one piece of the terminal's output, and return whether any was written.

        What a full pipe does not take is kept, and holds the container back.
        """
        if self._log is None:
            return False
        try:
            self._output = self._output or os.read(self._ours, 2**16)
            written = os.write(self._log, self._output)
        except BlockingIOError:
            written = 0
        except OSError:
            written = len(self._output)
        self._output = self._output[written:]
        if self._output:
            self._poller.watch(self._log, self._serve, select.POLLOUT)
        else:
            self._poller.unwatch(self._log)
        return written > 0

    def _close_ours(self) -> None:
        if self._is_open:
            self._is_open = False
            self._poller.unwatch(self._ours)
            os.close(self._ours)


def _open_log(path: str) -> int:
    """Open a log to append to, following no link: the task can change any part of the path."""
    found = os.open(path, os.O_PATH)
    try:
        pinned, status = f"/proc/self/fd/{found}", os.fstat(found)
        if os.readlink(pinned) != path or not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
            raise OSError(errno.EPERM, "its stdout is not a plain file")
        return os.open(pinned, os.O_WRONLY | os.O_APPEND)
    finally:
        os.close(found)
