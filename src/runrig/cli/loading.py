"""Importing the bulk of a command."""

import contextlib
import os
import signal
from collections.abc import Iterator

from runrig.cli import INTERRUPTED


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Ctrl-C exits at once: an extension module may lose a KeyboardInterrupt, or crash on it."""
    usual = signal.getsignal(signal.SIGINT)
    if usual is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
