"""Importing the bulk of a command."""

import contextlib
import gc
import os
import signal
from collections.abc import Iterator

from runrig._internal.cli import INTERRUPTED


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Ctrl-C exits at once: an extension module may lose a KeyboardInterrupt, or crash on it.

    What is imported lives for ever, so the collector is kept from it, now and at exit.
    """
    gc.disable()
    usual = signal.getsignal(signal.SIGINT)
    if usual is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        signal.signal(signal.SIGINT, usual)
