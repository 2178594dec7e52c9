"""What ends a task early: a signal, or that nobody reads its stdout any more."""

import asyncio
import contextlib
import select
import signal
from collections.abc import Iterator

# A task whose reader has left is often about to end anyway, as in `run -- echo a | head -1`.
_SECONDS_AFTER_CLOSED_STDOUT = 1.0


@contextlib.contextmanager
def watched() -> Iterator[asyncio.Queue[int]]:
    """Each interruption arrives as a signal's number."""
    loop = asyncio.get_running_loop()
    interruptions: asyncio.Queue[int] = asyncio.Queue()
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
        if number != signal.SIGHUP or not under_nohup:
            loop.add_signal_handler(number, interruptions.put_nowait, number)

    def stdout_closed() -> None:
        loop.remove_reader(hang_up)
        loop.call_later(_SECONDS_AFTER_CLOSED_STDOUT, interruptions.put_nowait, signal.SIGPIPE)

    with select.epoll() as hang_up:
        with contextlib.suppress(PermissionError):  # A plain file, which has no reader to lose.
            hang_up.register(1, select.EPOLLERR | select.EPOLLHUP)
        loop.add_reader(hang_up, stdout_closed)
        try:
            yield interruptions
        finally:
            loop.remove_reader(hang_up)
