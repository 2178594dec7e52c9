"""Sums of what tasks really use, which may be far less than they hold.

Use has four names: `cpus`, `mem`, `gpus` and `gpu_mem`. `gpus` counts busy GPUs, so two at a
utilization of 25% are 0.5. Memory is in MiB. What was not measured is absent, and never zero.
"""

from typing import Self

from runrig.wire import mesos

NAMES = ("cpus", "mem", "gpus", "gpu_mem")
_MEASURED_GPUS = "measured_gpus"  # Those whose utilization is known.


class UseSum:
    """What some running tasks use now. It is kept in thousandths, so that nothing drifts."""

    __slots__ = ("_sums", "_tasks")

    def __init__(self) -> None:
        self._sums: dict[str, int] = {}
        self._tasks: dict[str, int] = {}  # How many have a part in each sum.

    def __bool__(self) -> bool:
        return bool(self._sums)

    def add(self, use: mesos.TaskUse, gpus: int, sign: int = 1) -> None:
        """Count a task that holds so many `gpus`. A `sign` of -1 takes the same out again."""
        parts = [("cpus", use.cpus), ("mem", use.mem), ("gpu_mem", use.gpu_mem)]
        if use.gpu_utilization is not None:
            parts += [("gpus", gpus * use.gpu_utilization / 100), (_MEASURED_GPUS, gpus)]
        for name, amount in parts:
            if amount is None:
                continue
            self._sums[name] = self._sums.get(name, 0) + sign * round(amount * 1000)
            self._tasks[name] = self._tasks.get(name, 0) + sign
            if not self._tasks[name]:
                del self._sums[name], self._tasks[name]

    def include(self, other: Self) -> None:
        """Count all the tasks of another sum."""
        for name, amount in other._sums.items():
            self._sums[name] = self._sums.get(name, 0) + amount
            self._tasks[name] = self._tasks.get(name, 0) + other._tasks[name]

    @property
    def amounts(self) -> dict[str, float]:
        """The sums, by name."""
        return {name: self._sums[name] / 1000 for name in NAMES if name in self._sums}

    @property
    def gpu_utilization(self) -> float | None:
        """The mean over the GPUs that were measured, in percent."""
        measured = self._sums.get(_MEASURED_GPUS)
        return 100 * self._sums["gpus"] / measured if measured else None

    @property
    def metrics(self) -> dict[str, float]:
        """Its part of /metrics/snapshot, in which Mesos's `cpus_used` means allocated."""
        amounts, utilization = self.amounts, self.gpu_utilization
        figures = amounts if utilization is None else amounts | {"gpu_utilization": utilization}
        return {f"use/{name}": figure for name, figure in figures.items()}


def totals_of(use: mesos.TaskUse) -> dict[str, float]:
    """Return what a task has used since it started, by name, in amounts times seconds."""
    totals = (use.cpu_seconds, use.mem_seconds, use.gpu_seconds, use.gpu_mem_seconds)
    return {name: total for name, total in zip(NAMES, totals, strict=True) if total is not None}
