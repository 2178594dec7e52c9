"""Keeps the inventory up with the GPUs' health."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from runrig._internal.agent.isolators.gpus.inventory import Gpu, GpuInventory
from runrig._internal.agent.isolators.gpus.nvml import NvmlReport, NvmlWorkers
from runrig._internal.base.backoff import Backoff
from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.logs import Logger

_LEAST_PAUSE, _LONGEST_PAUSE_WHILE_FAILED, _USUAL_PAUSE = 1.0, 15.0, 60.0
_MOST_PROBES = 6
_log = Logger(__name__)


class GpuMonitor:
    """One probe watches the GPUs that are in use or free, and short-lived ones survey them all.

    A failed GPU is not watched, since it cannot be reset while a process has it open.
    """

    def __init__(self, inventory: GpuInventory, on_news: Callable[[], None]) -> None:
        self._inventory, self._on_news = inventory, on_news
        self._probes = NvmlWorkers()
        self._doubt = asyncio.Event()  # Brings the next survey forward.
        self._watchers: list[asyncio.Task[None]] = []
        self._watched: dict[int, Gpu] = {}
        self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        tasks = [self._task, *self._watchers]
        await cancel_and_wait(*tasks)
        await self._probes.close()

    async def _run(self) -> None:
        backoff = Backoff(1.2 * _LEAST_PAUSE, _LONGEST_PAUSE_WHILE_FAILED, factor=1.2)
        while True:
            self._choose_watcher()
            if any(gpu.failure for gpu in self._inventory.offered):
                delay = backoff.next_delay()
            else:
                delay = _USUAL_PAUSE
                backoff.reset()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._doubt.wait()
            self._doubt.clear()
            if self._probes.alive < _MOST_PROBES:
                try:
                    self._inventory.apply_survey(await self._probes.survey(), time.time())
                except OSError as error:
                    _log.warning("Cannot survey the GPUs: {}", error)
                self._on_news()
                self._choose_watcher()
            await asyncio.sleep(_LEAST_PAUSE)

    def _choose_watcher(self) -> None:
        # One that rests after a mild Xid may still have its task.
        sound = {
            gpu.number: gpu
            for gpu in self._inventory.offered
            if not (gpu.problem or gpu.is_mig or gpu.is_fatal)
        }
        self._watchers = [task for task in self._watchers if not task.done()]
        if not sound:
            self._end_watchers_before(len(self._watchers))
        elif (sound != self._watched or not self._watchers) and self._probes.alive < _MOST_PROBES:
            self._watched = sound
            self._watchers.append(asyncio.create_task(self._watch(sound)))

    def _end_watchers_before(self, place: int) -> None:
        for task in self._watchers[:place]:
            task.cancel()

    async def _watch(self, gpus: dict[int, Gpu]) -> None:
        """Those before it go on until it has reported, so that no Xid is missed."""
        task = asyncio.current_task()
        assert task
        try:
            async with contextlib.aclosing(self._probes.watch(gpus)) as reports:
                async for report in reports:
                    self._end_watchers_before(self._watchers.index(task))
                    if not self._take(report, gpus):
                        break
        except OSError as error:
            _log.warning("Cannot watch the GPUs: {}", error)
        self._doubt.set()

    def _take(self, report: NvmlReport, gpus: dict[int, Gpu]) -> bool:
        """Whether its watcher is to go on. If the numbers have shifted, only a survey can tell."""
        changed = [each for each in report.readings if not gpus[each.number].agrees_with(each)]
        if all(each.uuid in (None, gpus[each.number].uuid) for each in changed):
            for reading in changed:
                if reading.problem or reading.is_mig:
                    gpus[reading.number].take(reading)
        self._inventory.apply_xids(report.xids, time.time())
        self._on_news()
        if report.xids and any(gpu.failure for gpu in gpus.values()):
            self._doubt.set()
        return not (changed or report.problem)
