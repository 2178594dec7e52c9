"""Keeping the cycle collector's pauses short in a server that holds millions of objects.

Young objects are collected as usual. Few old ones become garbage in cycles, and looking at them
all stalls every client. So that is done while it is quick, and otherwise at most once an hour, for
growth that the server's load does not explain.
"""

import asyncio
import contextlib
import gc
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

_THRESHOLDS = (20_000, 1, 2**30)
_CHECK_SECONDS = 20.0
_GROWTH = 1.25
_QUICK_BLOCKS = 600_000  # About 30 ms.
_SLOW_EVERY_SECONDS = 3600.0

_loads: list[Callable[[], int]] = []


@dataclass
class Baseline:
    """A size of the heap that is taken to be free of garbage, and the load that it held."""

    blocks: int
    load: int
    collected_at: float

    def is_outgrown(self, blocks: int, load: int, now: float) -> bool:
        """Move the baseline if the heap allows, and return whether a full collection is due."""
        is_quick = blocks < _QUICK_BLOCKS
        # Only a record load raises it, or a load that comes and goes would hide a leak.
        is_new_baseline = (blocks < self.blocks) if is_quick else (load > self.load)
        if is_new_baseline:
            self.blocks, self.load = blocks, load
        may_collect = is_quick or now - self.collected_at > _SLOW_EVERY_SECONDS
        return may_collect and blocks > self.blocks * _GROWTH


def take_over() -> None:
    """Turn off automatic full collections, and check from the event loop when one is due."""
    gc.set_threshold(*_THRESHOLDS)
    _check_later(Baseline(*_measure()))


@contextlib.contextmanager
def allowing_for(load: Callable[[], int]) -> Iterator[None]:
    """While this lasts, let the heap grow uncollected with the count that `load` returns."""
    _loads.append(load)
    try:
        yield
    finally:
        _loads.remove(load)


def _measure() -> tuple[int, int, float]:
    """Return the heap's blocks, the load and the time."""
    return sys.getallocatedblocks(), sum(load() for load in _loads), time.monotonic()


def _check_later(baseline: Baseline) -> None:
    asyncio.get_running_loop().call_later(_CHECK_SECONDS, _check, baseline)


def _check(baseline: Baseline) -> None:
    if baseline.is_outgrown(*_measure()):
        gc.collect()
        baseline = Baseline(*_measure())
    _check_later(baseline)
