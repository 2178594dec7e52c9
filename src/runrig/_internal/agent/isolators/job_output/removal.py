"""Deleting what removed jobs have left on this agent, when the queue orders it."""

import asyncio
import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from runrig._internal.agent.isolators.disk.trash import Trash
from runrig._internal.agent.isolators.job_output.scratch import ScratchCollector
from runrig._internal.agent.storage import trees
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.base.logs import Logger
from runrig._internal.jobs.agent_api import JobToDelete

_TIMEOUT = 15.0
_TRASH_TIMEOUT = 2.0  # So that, as a rule, the space is free by the time of the answer.

_log = Logger(__name__)


class OutputRemover:
    """Deletes all the sandboxes of jobs, in both layouts. It works on one order at a time."""

    def __init__(self, sandboxes: Sandboxes, scratch: ScratchCollector, trash: Trash) -> None:
        self._sandboxes, self._scratch, self._trash = sandboxes, scratch, trash
        self._work: asyncio.Task[None] | None = None
        self._is_open = True

    def close(self) -> None:
        self._is_open = False

    async def remove(self, jobs: Collection[JobToDelete]) -> list[str]:
        """Delete the jobs' sandboxes, and return the keys of the jobs that are not gone yet.

        Those have a running task, or met an error, or are still being deleted at the timeout.
        """
        removed: set[str] = set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT):
                while self._work and not self._work.done():
                    await asyncio.wait([self._work])
                self._work = asyncio.create_task(self._remove(jobs, removed))
                await asyncio.shield(self._work)
                async with asyncio.timeout(_TRASH_TIMEOUT):
                    await self._trash.emptied()
        return [job.key for job in jobs if job.key not in removed]

    async def _remove(self, jobs: Collection[JobToDelete], removed: set[str]) -> None:
        in_use = list(self._scratch.in_use)
        emptied = await asyncio.to_thread(self._remove_all, jobs, in_use, removed)
        self._trash.empty_soon()
        for executors in emptied:
            self._sandboxes.remove_empty_parents(f"{executors}/")

    def _remove_all(
        self, jobs: Collection[JobToDelete], in_use: list[str], removed: set[str]
    ) -> set[str]:
        """Delete the jobs that have no running task, and add their keys to `removed`.

        Return the `executors` directories that were listed, which may now be empty.
        """
        busy = {str(directory) for sandbox in in_use for directory in Path(sandbox).parents[:2]}
        places = {job.key: [f"{self._sandboxes.jobs_root}/{job.key}"] for job in jobs}
        keys = {
            (framework, str(job.id)): job.key for job in jobs for framework in job.framework_ids
        }
        listed = set()
        for framework, executors in self._executors({framework for framework, _ in keys}):
            listed.add(executors)
            try:
                for name in _names_in(executors):
                    job_id, dot, _ = name.partition(".")
                    if dot and (key := keys.get((framework, job_id))) in places:
                        places[key].append(f"{executors}/{name}")
            except OSError as error:
                _log.warning("Cannot look for the output of removed jobs: {}", error)
                for job in jobs:
                    if framework in job.framework_ids:
                        places.pop(job.key, None)
        for key, directories in places.items():
            if busy.isdisjoint(directories) and all(list(map(self._delete, directories))):
                removed.add(key)
        self._scratch.forget_jobs(removed)
        return listed

    def _executors(self, frameworks: Collection[str]) -> Iterator[tuple[str, str]]:
        if not frameworks:
            return
        for entry in self._sandboxes.frameworks():
            if entry.name in frameworks:
                yield entry.name, f"{entry.path}/executors"

    def _delete(self, directory: str) -> bool:
        try:
            if not self._trash.take(directory):
                trees.remove(Path(directory), lambda: self._is_open)
        except OSError as error:
            _log.warning("Cannot remove all the output of a job: {}", error)
            return False
        return True


def _names_in(directory: str) -> list[str]:
    try:
        return [] if os.path.islink(directory) else os.listdir(directory)
    except FileNotFoundError:
        return []
