"""Making private the sandboxes of jobs that an earlier release left open to their owners' groups.

An agent may keep millions, so it goes through them once, and then leaves a marker file.
"""

import asyncio
import itertools
from collections.abc import Mapping
from pathlib import Path

from runrig._internal.agent.isolators.interface import Isolator, Launch, OnLimitation
from runrig._internal.agent.storage.sandboxes import Sandboxes, make_private
from runrig._internal.base.logs import Logger

_STARTUP_WAIT = 2.0  # What is left after them is done while the agent works.

_log = Logger(__name__)


class PermissionMigration(Isolator):
    """Runs that pass in a thread at the agent's start, unless it has been done."""

    def __init__(self, sandboxes: Sandboxes, marker: Path) -> None:
        self._sandboxes, self._marker = sandboxes, marker
        self._work: asyncio.Task[None] | None = None
        self._is_stopping = False

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        if not self._marker.exists():
            self._work = asyncio.create_task(asyncio.to_thread(self._migrate_all))
            await asyncio.wait([self._work], timeout=_STARTUP_WAIT)

    async def close(self) -> None:
        self._is_stopping = True
        if self._work:
            await self._work

    def _migrate_all(self) -> None:
        failure = None
        for entry in itertools.chain(
            self._sandboxes.job_sandboxes(), self._sandboxes.legacy_job_sandboxes()
        ):
            if self._is_stopping:
                return
            try:
                make_private(entry.path)
            except FileNotFoundError:
                pass
            except OSError as error:
                failure = error
        try:
            if failure:
                raise failure
            self._marker.touch()
        except OSError as error:
            _log.warning("The next start will close jobs' sandboxes to others again: {}", error)
