"""A child that ends when its socket to us closes, however that comes about."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator

READY = "ready "  # Begins a child's first line. Any other line says why it has failed.


@contextlib.contextmanager
def forked(serve: Callable[[socket.socket], None]) -> Iterator[socket.socket]:
    """Fork a child that runs `serve`, and give our end of a socket to it.

    It has a session of its own, so that no signal from our terminal reaches it.
    """
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        try:
            ours.close()
            _detach()
            serve(theirs)
        except Exception as error:
            theirs.sendall(f"{error}\n".encode(errors="replace"))
        finally:
            os._exit(0)
    theirs.close()
    try:
        with ours:
            yield ours
    finally:
        os.waitpid(child, 0)


def _detach() -> None:
    os.setsid()
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    os.close(nothing)
