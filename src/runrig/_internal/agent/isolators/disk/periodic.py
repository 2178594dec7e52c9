"""An isolator that looks at the running containers from time to time."""

import abc
import asyncio
from collections.abc import Mapping

from runrig._internal.agent.isolators.interface import Isolator, Launch, OnLimitation, Waiting
from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.logs import Logger

_SECONDS_AFTER_A_FAILURE = 10.0

_log = Logger(__name__)


class PeriodicIsolator(Isolator, abc.ABC):
    def __init__(self) -> None:
        self._running: dict[str, Launch] = {}
        self._loop: asyncio.Task[None] | None = None

    @abc.abstractmethod
    async def _look(self) -> float:
        """Return the seconds until the next look."""

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        for launch in running.values():
            self.prepare(launch)
        self._loop = asyncio.create_task(self._keep_looking())

    def prepare(self, launch: Launch) -> None:
        if not (launch.parent and launch.parent.sandbox == launch.sandbox):  # A check has none.
            self._running[launch.id] = launch

    def destroy(self, launch: Launch) -> Waiting:
        self._running.pop(launch.id, None)
        return None

    async def close(self) -> None:
        self._running.clear()
        if loop := self._loop:
            self._loop = None
            await cancel_and_wait(loop)

    async def _keep_looking(self) -> None:
        while True:
            try:
                pause = await self._look()
            except Exception:
                _log.exception("{} failed to look at the disk", type(self).__name__)
                pause = _SECONDS_AFTER_A_FAILURE
            await asyncio.sleep(pause)
