"""Our standard streams and our terminal, for the commands that pass them on to a task."""

import contextlib
import os
import termios
import tty
from collections.abc import Iterator

USUAL_WINDOW = (24, 80)


def fill_closed() -> None:
    """Open /dev/null on any of descriptors 0 to 2 that is closed, lest a socket be taken for it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def window_size() -> tuple[int, int] | None:
    """Return our terminal's rows and columns, if any standard stream is a terminal."""
    for descriptor in (0, 1, 2):
        with contextlib.suppress(termios.error):
            if all(size := termios.tcgetwinsize(descriptor)):
                return size
    return None


@contextlib.contextmanager
def raw_terminal() -> Iterator[None]:
    """Make stdin raw if it is a terminal, so that Ctrl-C too is read as a key."""
    if not os.isatty(0):
        yield
        return
    mode = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # It may have hung up.
            termios.tcsetattr(0, termios.TCSADRAIN, mode)
