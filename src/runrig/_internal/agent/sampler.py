"""Measuring what the containers of tasks use, every few seconds, for the core.

A cgroup's counters are exact and cheap. Where a container has none, its processes are read from
/proc, which misses one that has left its parent. The interval grows with the cost.
"""

import asyncio
import os
import time
from collections.abc import Callable, Iterable
from typing import NoReturn

from runrig._internal.agent.container_types import GpuMeasurement, Measurement
from runrig._internal.agent.containerizer.containerizer import Containerizer
from runrig._internal.agent.core import events
from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.agent.isolators.memory_watcher import proportional_bytes, resident_bytes
from runrig._internal.base.logs import Logger
from runrig._internal.supervisor.linux.processes import cpu_ticks_of, process_tree

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 2.0, 60.0
_IDLE_PER_CPU_SECOND = 100  # So that measuring takes a hundredth of a CPU.
_log = Logger(__name__)


class Sampler:
    """Feeds the core a `ContainersMeasured` at each interval in which a task runs."""

    def __init__(
        self, core: Agent, containerizer: Containerizer, feed: Callable[[events.Event], None]
    ) -> None:
        self._core, self._containerizer, self._feed = core, containerizer, feed

    async def run(self) -> NoReturn:
        cost = 0.0
        while True:
            interval = max(_SHORTEST_INTERVAL, _IDLE_PER_CPU_SECOND * cost)
            await asyncio.sleep(min(interval, _LONGEST_INTERVAL))
            try:
                cost = await self._sample()
            except Exception:
                _log.exception("Failed to measure what tasks use")

    async def _sample(self) -> float:
        """Measure once, and return the CPU time that it took."""
        now, pipeline = time.monotonic(), self._containerizer.pipeline
        launches: dict[Launch, GpuMeasurement | None] = {
            launch: pipeline.measure_gpus(launch, since, now)
            for container_id, since in self._core.use.unmeasured_since(now).items()
            if (launch := self._containerizer.find(container_id))
        }
        if not launches:
            return 0.0
        found, cost = await asyncio.to_thread(self._measure_all, launches)
        measurements = {
            launch.id: measurement._replace(gpus=launches[launch])
            for launch, measurement in found.items()
            if self._containerizer.find(launch.id)  # Or its cgroup may have been another's by then.
        }
        self._feed(events.ContainersMeasured(measurements, now))
        return cost

    def _measure_all(self, launches: Iterable[Launch]) -> tuple[dict[Launch, Measurement], float]:
        began = time.thread_time()
        return {launch: self._measure(launch) for launch in launches}, time.thread_time() - began

    def _measure(self, launch: Launch) -> Measurement:
        cpu_seconds, memory, _ = self._containerizer.pipeline.measure(launch)
        if (cpu_seconds is None or memory is None) and launch.pid:
            processes = process_tree(launch.pid)
            if cpu_seconds is None:
                cpu_seconds = sum(map(cpu_ticks_of, processes)) / os.sysconf("SC_CLK_TCK")
            if memory is None:  # Only the slow measure counts once what several processes share.
                measure = proportional_bytes if len(processes) > 1 else resident_bytes
                memory = measure(processes, with_swap=False)
        return Measurement(cpu_seconds, memory)
