"""A base for isolators that go over the running containers from time to time."""

import abc
import asyncio
from collections.abc import Mapping

from runrig._internal.agent.isolators.interface import Isolator, Launch, OnLimitation, Waiting
from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.logs import Logger

_RETRY_DELAY = 10.0

_log = Logger(__name__)


class PeriodicIsolator(Isolator, abc.ABC):
    """Tracks the containers that have sandboxes, and calls `_poll` from recovery until closing."""

    def __init__(self) -> None:
        self._running: dict[str, Launch] = {}
        self._task: asyncio.Task[None] | None = None

    @abc.abstractmethod
    async def _poll(self) -> float:
        """Do one round of work, and return the seconds until the next."""

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        for launch in running.values():
            self.prepare(launch)
        self._task = asyncio.create_task(self._run())

    def prepare(self, launch: Launch) -> None:
        if not (launch.parent and launch.parent.sandbox == launch.sandbox):  # A check has none.
            self._running[launch.id] = launch

    def destroy(self, launch: Launch) -> Waiting:
        self._running.pop(launch.id, None)
        return None

    async def close(self) -> None:
        self._running.clear()
        if task := self._task:
            self._task = None
            await cancel_and_wait(task)

    async def _run(self) -> None:
        while True:
            try:
                delay = await self._poll()
            except Exception:
                _log.exception("{} failed to look at the disk", type(self).__name__)
                delay = _RETRY_DELAY
            await asyncio.sleep(delay)
