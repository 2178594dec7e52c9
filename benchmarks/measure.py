"""Clocks, CPU and memory meters, percentiles and the calibration loop."""

from __future__ import annotations

import math
import os
import platform
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.processes import Supervisor, machine_cpu_s, peak_rss_bytes
from benchmarks.wire import Json

MEBIBYTE = 1 << 20

now = time.perf_counter


def calibrate() -> float:
    """CPU seconds for a fixed pure-Python loop, best of three. Changing it voids baselines."""

    def once() -> float:
        start = time.process_time()
        table: dict[int, int] = {}
        for i in range(2_000_000):
            table[i & 1023] = table.get(i * 7 & 1023, 0) + i & 0xFFFF
        return time.process_time() - start

    return min(once() for _ in range(3))


def describe_machine() -> Json:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(names, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
    }


def percentiles_ms(name: str, seconds: Sequence[float]) -> Json:
    """The nearest-rank p50 and p99."""
    ordered = sorted(seconds)
    return {
        f"{name}_p{rank}_ms": 1000 * ordered[math.ceil(len(ordered) * rank / 100) - 1]
        for rank in (50, 99)
    }


class Window:
    """Who spent how much CPU from its creation until `close`."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._start = self._read()

    def _read(self) -> dict[str, float]:
        reading = {
            f"{name}_cpu_s": sum(process.cpu_s for process in tree)
            for name, tree in self._supervisor.trees().items()
        }
        reading["driver_cpu_s"] = time.process_time()
        worked, stolen = machine_cpu_s()
        reading["other_cpu_s"] = worked - sum(reading.values())
        reading["stolen_cpu_s"] = stolen
        reading["wall_s"] = now()
        return reading

    def close(self) -> dict[str, float]:
        return {key: value - self._start.get(key, 0.0) for key, value in self._read().items()}


class MasterMemory:
    """The resident memory of the master's process tree."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.peak_mib = 0.0

    def sample_mib(self) -> float:
        tree = self._supervisor.trees().get("master", [])
        current = sum(process.rss_bytes for process in tree) / MEBIBYTE
        # The kernel's high-water marks catch spikes that fall between two samples.
        marks = (peak_rss_bytes(process.pid) / MEBIBYTE for process in tree)
        self.peak_mib = max(self.peak_mib, current, *marks)
        return current
