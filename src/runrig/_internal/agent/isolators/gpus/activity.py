"""How busy each GPU has lately been. It reads no clock or driver.

No two tasks have the same GPU, so a GPU's figures are its task's, and no process need be traced.
NVML's utilization is the part of its last sample period, at most a second, in which a kernel ran.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from runrig._internal.agent.container_types import GpuMeasurement
from runrig._internal.agent.isolators.gpus.nvml import GpuStatus

_READINGS_KEPT = 120  # They come once a second, and containers are measured at least each minute.
_FRESH_SECONDS = 10.0  # One GPU that hangs delays the readings of all by half of this.


class _Reading(NamedTuple):
    at: float
    utilization: int | None
    memory: int | None


class GpuActivity:
    """The latest readings of each GPU, by UUID."""

    def __init__(self) -> None:
        self._readings: dict[str, deque[_Reading]] = {}

    def record(self, statuses: Iterable[GpuStatus], now: float) -> None:
        for status in statuses:
            if status.uuid:
                readings = self._readings.setdefault(status.uuid, deque(maxlen=_READINGS_KEPT))
                readings.append(_Reading(now, status.utilization, status.memory_used))

    def measure(self, names: Sequence[str], since: float, now: float) -> GpuMeasurement:
        """Return what these GPUs have done `since`. One unknown makes the whole unknown."""
        windows = [self._window(name, since, now) for name in names]
        utilizations = [[reading.utilization for reading in window] for window in windows]
        memories = [window[-1].memory if window else None for window in windows]
        is_known = all(each and None not in each for each in utilizations)
        return GpuMeasurement(
            fmean(math.fsum(filter(None, each)) / len(each) for each in utilizations)
            if is_known
            else None,
            None if None in memories else sum(filter(None, memories)),
        )

    def _window(self, name: str, since: float, now: float) -> list[_Reading]:
        """Return a GPU's readings `since`, or else its last. It has none if that is stale."""
        readings = self._readings.get(name)
        if not readings or readings[-1].at < now - _FRESH_SECONDS:
            return []
        return [reading for reading in readings if reading.at > since] or [readings[-1]]
