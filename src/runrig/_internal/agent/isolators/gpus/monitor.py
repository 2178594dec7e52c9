"""Keeping the inventory up to date with the GPUs' health, and recording how busy they are."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from runrig._internal.agent.isolators.gpus.activity import GpuActivity
from runrig._internal.agent.isolators.gpus.inventory import Gpu, GpuInventory
from runrig._internal.agent.isolators.gpus.nvml import NvmlReport, NvmlWorkers
from runrig._internal.base.backoff import Backoff
from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.logs import Logger

_MIN_INTERVAL, _MAX_INTERVAL_WHILE_FAILED, _USUAL_INTERVAL = 1.0, 15.0, 60.0
_MAX_WORKERS = 6
_log = Logger(__name__)


class GpuMonitor:
    """One worker watches the healthy GPUs, and short-lived ones survey them all.

    A failed GPU is not watched, since it cannot be reset while a process has it open.
    """

    def __init__(self, inventory: GpuInventory, on_change: Callable[[], None]) -> None:
        self._inventory, self._on_change = inventory, on_change
        self.activity = GpuActivity()
        self._workers = NvmlWorkers()
        self._survey_wanted = asyncio.Event()  # Brings the next survey forward.
        self._watchers: list[asyncio.Task[None]] = []
        self._watched: dict[int, Gpu] = {}
        self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        tasks = [self._task, *self._watchers]
        await cancel_and_wait(*tasks)
        await self._workers.close()

    async def _run(self) -> None:
        """Survey the GPUs now and then: sooner while one has failed, or when a watcher asks."""
        backoff = Backoff(1.2 * _MIN_INTERVAL, _MAX_INTERVAL_WHILE_FAILED, factor=1.2)
        while True:
            self._choose_watcher()
            if any(gpu.failure for gpu in self._inventory.offered):
                delay = backoff.next_delay()
            else:
                delay = _USUAL_INTERVAL
                backoff.reset()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._survey_wanted.wait()
            self._survey_wanted.clear()
            if self._workers.alive < _MAX_WORKERS:
                try:
                    self._inventory.apply_survey(await self._workers.survey(), time.time())
                except OSError as error:
                    _log.warning("Cannot survey the GPUs: {}", error)
                self._on_change()
                self._choose_watcher()
            await asyncio.sleep(_MIN_INTERVAL)

    def _choose_watcher(self) -> None:
        """Start a new watcher if the set of healthy GPUs has changed, or none is running."""
        # One in quarantine after a mild Xid may still have its task.
        healthy = {
            gpu.number: gpu
            for gpu in self._inventory.offered
            if not (gpu.problem or gpu.is_mig or gpu.is_fatal)
        }
        self._watchers = [task for task in self._watchers if not task.done()]
        if not healthy:
            self._end_watchers_before(len(self._watchers))
            return
        is_due = healthy != self._watched or not self._watchers
        if is_due and self._workers.alive < _MAX_WORKERS:
            self._watched = healthy
            self._watchers.append(asyncio.create_task(self._watch(healthy)))

    def _end_watchers_before(self, index: int) -> None:
        for task in self._watchers[:index]:
            task.cancel()

    async def _watch(self, gpus: dict[int, Gpu]) -> None:
        """Apply one worker's reports, until a later watcher has made its first.

        Once a GPU has changed, the worker's view may be stale, so it is due to be replaced, and
        only its Xids count. It is not ended yet, as the Xid behind the change may still be to come.
        """
        task = asyncio.current_task()
        assert task
        is_stale = False
        try:
            async with contextlib.aclosing(self._workers.watch(gpus)) as reports:
                async for report in reports:
                    self._end_watchers_before(self._watchers.index(task))
                    if not is_stale and _apply_statuses(report, gpus):
                        is_stale, self._watched = True, {}
                        self._survey_wanted.set()
                    if not report.xids:  # Those come with old statuses.
                        self.activity.record(report.statuses, time.monotonic())
                    self._inventory.apply_xids(report.xids, time.time())
                    self._on_change()
                    if report.xids and any(gpu.failure for gpu in gpus.values()):
                        self._survey_wanted.set()
                    if is_stale and self._workers.alive >= _MAX_WORKERS:
                        break  # Or there would be no place for the survey.
        except OSError as error:
            _log.warning("Cannot watch the GPUs: {}", error)
        self._survey_wanted.set()


def _apply_statuses(report: NvmlReport, gpus: dict[int, Gpu]) -> bool:
    """Take on the failures in a watcher's report, and return whether any GPU has changed.

    If the GPUs' numbers have shifted, only a survey can tell which is which.
    """
    changed = [each for each in report.statuses if not gpus[each.number].agrees_with(each)]
    if all(each.uuid in (None, gpus[each.number].uuid) for each in changed):
        for status in changed:
            if status.problem or status.is_mig:
                gpus[status.number].update(status)
    return bool(changed)
