"""Progress bars, which show only when stderr is a terminal."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from runrig._internal.cli.output import printable

if TYPE_CHECKING:
    from tqdm import tqdm

_TASKS_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n}/{total} [{elapsed}<{remaining}{postfix}]"


class ProgressBar:
    """A progress bar on stderr. Without a terminal, every method does nothing."""

    def __init__(self, meter: "tqdm[NoReturn] | None") -> None:
        self._meter = meter

    @property
    def is_shown(self) -> bool:
        return self._meter is not None

    def advance(self, amount: int) -> None:
        if self._meter is not None:
            self._meter.update(amount)

    def show(self, done: int, remark: str) -> None:
        if self._meter is not None:
            self._meter.set_postfix_str(remark, refresh=False)
            self._meter.update(done - self._meter.n)

    def clear(self) -> None:
        """Erase it until the next update, to make way for a line."""
        if self._meter is not None:
            self._meter.clear()

    def close(self) -> None:
        if self._meter is not None:
            self._meter.close()
            self._meter = None


@contextlib.contextmanager
def progress(label: str, total: int | None, unit: str, *, done: int = 0) -> Iterator[ProgressBar]:
    """Show a progress bar for the length of a block. `unit` is "B" for bytes, or "task"."""
    with contextlib.closing(
        ProgressBar(_meter(label, total, unit, done) if os.isatty(2) else None)
    ) as bar:
        yield bar


def _meter(label: str, total: int | None, unit: str, done: int) -> "tqdm[NoReturn]":
    import threading

    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # Its own would load multiprocessing.
    size = os.get_terminal_size(2)
    return tqdm(
        desc=printable(label),
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit == "B",
        unit_divisor=1024,
        bar_format=None if unit == "B" else _TASKS_FORMAT,
        ncols=(size.columns or 80) - 1,
        nrows=size.lines or 24,
        miniters=0,
        smoothing=0,
        leave=False,
    )
