"""Collecting the scratch in the sandboxes of jobs, whose output stays.

An agent may keep millions of those. So each one that may hold scratch has a marker, an empty file
`WORK_DIR/scratch/KEY+TASK_ID`, from its task's start until none is left, and only markers are
scanned. Legacy job sandboxes have no markers, and are scanned while any has scratch.
"""

import asyncio
import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from runrig._internal.agent.isolators.config import DiskConfig
from runrig._internal.agent.isolators.disk.gc import SandboxCollector
from runrig._internal.agent.isolators.interface import Launch, OnLimitation
from runrig._internal.agent.isolators.job_output.contents import SandboxContents
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.base.logs import Logger
from runrig._internal.jobs import job_layout
from runrig._internal.jobs.ids import JOB_KEY

_log = Logger(__name__)


class ScratchCollector(SandboxCollector):
    """A collector that removes only the scratch from each sandbox that is due."""

    _min_age = 0.0
    _subject = "the scratch of jobs' ended tasks is"

    def __init__(
        self, config: DiskConfig, sandboxes: Sandboxes, markers: Path, inner_sandbox: str
    ) -> None:
        super().__init__(config, sandboxes)
        self.in_use: Counter[str] = Counter()  # Sandboxes, by the number of their containers.
        self._markers = markers
        self._inner_sandbox = inner_sandbox
        self._may_be_unmarked = True
        self._all_linked: set[str] = set()  # Unmarked ones whose only other files are linked to.

    @property
    def disk(self) -> Path:
        return self._sandboxes.jobs_disk

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        with contextlib.suppress(OSError):
            self._markers.mkdir(0o700, exist_ok=True)
        await super().recover(running, report)

    def prepare(self, launch: Launch) -> None:
        super().prepare(launch)
        if launch.id not in self._running:
            return
        self.in_use[launch.sandbox] += 1
        if launch.job and not self._mark(
            launch.sandbox
        ):  # An earlier one of that name was moved aside.
            asides = (f"{launch.sandbox}~{number}" for number in itertools.count(1))
            for aside in itertools.takewhile(os.path.isdir, asides):
                self._mark(aside)

    def destroy(self, launch: Launch) -> None:
        if launch.id in self._running:
            self._release(launch.sandbox)
            self._may_be_unmarked |= not launch.job
            super().destroy(launch)

    def forget(self, launch: Launch) -> None:
        """Stop tracking a task that has ended, and has left no scratch."""
        if self._running.pop(launch.id, None):
            self._release(launch.sandbox)
            self._unmark(launch.sandbox)

    def forget_jobs(self, keys: Collection[str]) -> None:
        """Delete the markers of jobs that have been removed. This blocks."""
        for sandbox in self._marked():
            if os.path.basename(os.path.dirname(sandbox)) in keys:
                self._unmark(sandbox)

    def _is_mine(self, launch: Launch) -> bool:
        return not super()._is_mine(launch)

    def _is_collected(self, launch: Launch) -> bool:
        return True

    def _seconds_left(self) -> float:
        return (self._config.gc_delay if self._free_share() else 0) - self._oldest_age()

    def _release(self, sandbox: str) -> None:
        self.in_use[sandbox] -= 1
        if not self.in_use[sandbox]:
            del self.in_use[sandbox]

    def _marker_of(self, sandbox: str) -> str:
        job, task_id = os.path.split(sandbox)
        return f"{self._markers}/{os.path.basename(job)}+{task_id}"

    def _mark(self, sandbox: str) -> bool:
        """Make a sandbox's marker. Return False if it had one already."""
        try:
            os.close(os.open(self._marker_of(sandbox), os.O_CREAT | os.O_EXCL, 0o600))
        except FileExistsError:
            return False
        except OSError as error:
            _log.warning("A restart may leave the scratch in {}: {}", sandbox, error)
        return True

    def _unmark(self, sandbox: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._marker_of(sandbox))

    def _marked(self) -> Iterator[str]:
        with contextlib.suppress(OSError), os.scandir(self._markers) as scan:
            for entry in scan:
                key, _, task_id = entry.name.partition("+")
                if JOB_KEY.fullmatch(key) and task_id not in ("", ".", ".."):
                    yield f"{self._sandboxes.jobs_root}/{key}/{task_id}"

    def _candidates(self) -> Iterator[str]:
        """Yield the sandboxes that may have scratch, removing transient files that a crash left."""
        for sandbox in self._marked():
            if sandbox in self.in_use:
                continue
            if not os.path.isdir(sandbox):
                self._unmark(sandbox)
                continue
            if any(os.path.lexists(f"{sandbox}/{name}") for name in job_layout.TRANSIENT):
                with _logging_failure():
                    self._contents(sandbox).remove_transient()
            yield sandbox
        if self._may_be_unmarked:
            self._may_be_unmarked = False
            for entry in self._sandboxes.legacy_job_sandboxes():
                if self._task is None:
                    return
                with contextlib.suppress(OSError):
                    if entry.path in self._all_linked:
                        continue
                    if set(os.listdir(entry)) - job_layout.OUTPUT:
                        self._may_be_unmarked = True
                        yield entry.path

    def _contents(self, sandbox: str) -> SandboxContents:
        def keep_going() -> bool:
            return bool(self._task) and sandbox not in self.in_use

        return SandboxContents(sandbox, self._inner_sandbox, keep_going)

    async def _remove(self, sandbox: str) -> bool:
        return await asyncio.to_thread(self._remove_scratch, sandbox)

    def _remove_scratch(self, sandbox: str) -> bool:
        with _logging_failure():
            contents = self._contents(sandbox)
            contents.remove_scratch()
            if sandbox in self.in_use:
                return False
            if sandbox.startswith(f"{self._sandboxes.jobs_root}/"):
                self._unmark(sandbox)
            elif contents.kept.keys() - job_layout.OUTPUT:
                self._all_linked.add(sandbox)
            return True
        return False


@contextlib.contextmanager
def _logging_failure() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, InterruptedError):
        pass
    except OSError as error:
        _log.warning("Cannot remove all of a task's scratch, and will try again: {}", error)
