"""What a process that runs servers needs: an event loop, limits, and a clean end on a signal."""

import asyncio
import contextlib
import gc
import resource
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

from runrig._internal.base.errors import StartupError
from runrig._internal.server import gc_policy
from runrig._internal.store.interface import StoreError

T = TypeVar("T")

_MOST_OPEN_FILES = 2**20  # Tasks inherit the limit, and some programs walk every number below it.
# The options of the shell's `ulimit`, and the size of the unit that each counts in.
_ULIMITS = {
    "-n": (resource.RLIMIT_NOFILE, 1),
    "-u": (resource.RLIMIT_NPROC, 1),
    "-c": (resource.RLIMIT_CORE, 1024),
    "-l": (resource.RLIMIT_MEMLOCK, 1024),
    "-s": (resource.RLIMIT_STACK, 1024),
}


def run(main: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on uvloop. A store's failure becomes a StartupError."""
    try:
        return uvloop.run(main)
    except StoreError as error:
        raise StartupError(str(error)) from None


def run_until_signalled(main: Coroutine[Any, Any, None]) -> None:
    """Run a server until SIGTERM or SIGINT cancels it, which is a clean end."""
    _raise_file_limit()
    run(_until_signalled(main))


def started() -> None:
    """Exempt all that start-up made from the cycle collector, since it lives for ever."""
    gc.freeze()


def apply_ulimit(options: str) -> None:
    """Set limits as `ulimit OPTIONS` would."""
    words = options.split()
    try:
        for option, text in zip(words[::2], words[1::2], strict=True):
            which, unit = _ULIMITS[option]
            limit = resource.RLIM_INFINITY if text == "unlimited" else int(text) * unit
            resource.setrlimit(which, (limit, limit))
    except (KeyError, ValueError, OverflowError):
        raise StartupError(
            f"cannot set ULIMIT={options!r}; write as in '-n 8192', with {' '.join(_ULIMITS)}"
            " and within this user's hard limits"
        ) from None


def _raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_OPEN_FILES)), hard))


async def _until_signalled(main: Coroutine[Any, Any, None]) -> None:
    gc_policy.take_over()
    task = asyncio.ensure_future(main)
    for number in (signal.SIGTERM, signal.SIGINT):
        # A second signal must not cancel the clean-up that the first began.
        task.get_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
    with contextlib.suppress(asyncio.CancelledError):
        await task
