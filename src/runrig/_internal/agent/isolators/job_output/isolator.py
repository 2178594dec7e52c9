"""When a job's task ends: counting its output, and removing what has no reason to stay."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from runrig._internal.agent.isolators.disk.trash import Trash
from runrig._internal.agent.isolators.interface import Isolator, Launch, Waiting
from runrig._internal.agent.isolators.job_output.contents import SandboxContents
from runrig._internal.agent.isolators.job_output.scratch import ScratchCollector
from runrig._internal.agent.storage import trees
from runrig._internal.agent.storage.sandboxes import make_private
from runrig._internal.base.logs import Logger
from runrig._internal.jobs import job_layout
from runrig._internal.jobs.constants import UPLOAD_ROOT
from runrig.wire import mesos

_STEPS_ON_THE_LOOP = 100  # A sandbox that takes more to walk is left to a thread.
_MADE_FOR_THE_TASK = {*job_layout.OUTPUT, job_layout.TEMPORARY, job_layout.OURS}

_log = Logger(__name__)


class UnpackTimes(Isolator):
    """Comes right after the fetcher. What changes later in an upload's copy is the task's work."""

    def __init__(self) -> None:
        self.times: dict[str, int] = {}  # In nanoseconds, by container.

    def prepare(self, launch: Launch) -> None:
        if launch.job and launch.job.upload and not launch.parent:
            self.times[launch.id] = time.time_ns()


class JobOutputIsolator(Isolator):
    def __init__(
        self,
        scratch: ScratchCollector,
        trash: Trash,
        inner_sandbox: str,
        has_filled_disk: Callable[[Launch], bool],
    ) -> None:
        self.unpacked = UnpackTimes()
        self._scratch, self._trash = scratch, trash
        self._inner_sandbox = inner_sandbox
        self._has_filled_the_disk = has_filled_disk

    def destroy(self, launch: Launch) -> Waiting:
        unpacked_at = self.unpacked.times.pop(launch.id, None)
        if not launch.job or launch.parent or self._scratch.in_use[launch.sandbox] > 1:
            return None
        with contextlib.suppress(OSError):  # `cp -a` or `tar` may have given it another's mode.
            make_private(launch.sandbox)
        if not self._has_filled_the_disk(launch):
            with contextlib.suppress(OSError):
                budget = trees.StepLimit(_STEPS_ON_THE_LOOP)
                contents, has_written = self._inspect(launch, unpacked_at, budget)
                is_simple = contents.result_files == 0  # Results must be synced.
                if is_simple and self._settle_at_once(launch, contents, has_written):
                    return None
        return self._settle(launch, unpacked_at)

    def _inspect(
        self, launch: Launch, unpacked_at: int | None, keep_going: Callable[[], bool]
    ) -> tuple[SandboxContents, bool]:
        """With whether the task has written anything that is to stay."""
        contents = SandboxContents(launch.sandbox, self._inner_sandbox, keep_going)
        if contents.has_output:
            return contents, True
        others = contents.names - _MADE_FOR_THE_TASK - {each.target for each in launch.volumes}
        if others == {UPLOAD_ROOT} and unpacked_at is not None:
            copy = Path(launch.sandbox, UPLOAD_ROOT)
            is_changed = trees.has_changed(copy, unpacked_at, keep_going)
            if not keep_going():
                raise InterruptedError
            return contents, is_changed
        return contents, bool(others)

    def _settle_at_once(self, launch: Launch, contents: SandboxContents, has_written: bool) -> bool:
        """False if that needs deleting in place, which can take long."""
        sandbox = launch.sandbox
        if job_layout.TEMPORARY in contents.kept:
            return False
        is_bare = _remove_if_empty(f"{sandbox}/{job_layout.TEMPORARY}")
        if job_layout.OURS in contents.names and job_layout.OURS not in contents.kept:
            _remove_if_empty(f"{sandbox}/{job_layout.OURS}")
        if has_written:
            if not (is_bare or self._discard(f"{sandbox}/{job_layout.TEMPORARY}")):
                return False
        elif is_bare and not contents.has_scratch:
            _remove_if_empty(f"{sandbox}/{job_layout.RESULTS}")
            for name in job_layout.LOGS:
                os.unlink(f"{sandbox}/{name}")
            if not (_remove_if_empty(sandbox) or self._discard(sandbox)):
                return False
        elif not self._discard(sandbox):
            return False
        self._conclude(launch, contents if has_written else None, contents.has_scratch)
        return True

    async def _settle(self, launch: Launch, unpacked_at: int | None) -> None:
        is_urgent = self._has_filled_the_disk(launch)
        try:
            contents, has_written = await asyncio.to_thread(
                self._inspect, launch, unpacked_at, lambda: True
            )
        except FileNotFoundError:  # It wrote nothing, and the last agent died before it said so.
            self._conclude(launch, None, False)
            return
        except OSError as error:
            _log.warning(
                "Cannot count the output of container {container_id}: {}",
                error,
                container_id=launch.id,
            )
            launch.output = mesos.JobOutput(has_sandbox=True)
            return
        if contents.result_files != 0 and not is_urgent:
            # Before its end is reported, or a loss of power could leave a success with no results.
            try:
                await asyncio.to_thread(contents.sync_results)
            except OSError as error:
                _log.warning(
                    "Cannot sync the results of container {container_id}: {}",
                    error,
                    container_id=launch.id,
                )
        has_written = contents.has_output if is_urgent else has_written
        if not is_urgent and self._settle_at_once(launch, contents, has_written):
            return
        try:
            if not has_written:
                await asyncio.to_thread(trees.remove, Path(launch.sandbox))
            else:
                removal = contents.remove_scratch if is_urgent else contents.remove_temporary
                await asyncio.to_thread(removal)
        except OSError as error:
            _log.warning(
                "Cannot clear up after container {container_id}: {}", error, container_id=launch.id
            )
            self._conclude(launch, contents, True)
        else:
            has_scratch = contents.has_scratch and not is_urgent
            self._conclude(launch, contents if has_written else None, has_scratch)

    def _discard(self, path: str) -> bool:
        if is_gone := self._trash.take(path):
            self._trash.empty_soon()
        return is_gone

    def _conclude(self, launch: Launch, kept: SandboxContents | None, has_scratch: bool) -> None:
        job = launch.job
        assert job
        if kept is None:
            _remove_if_empty(os.path.dirname(launch.sandbox))
        if kept is None or not has_scratch:
            self._scratch.forget(launch)
        log_bytes, result_files = (kept.log_bytes, kept.result_files) if kept else (0, 0)
        launch.output = mesos.JobOutput(
            has_sandbox=kept is not None,
            kept_bytes=kept.kept_bytes if kept else 0,
            log_bytes=None if kept and (job.stdout_path or job.stderr_path) else log_bytes,
            result_files=None if kept and job.results_path else result_files,
        )


def _remove_if_empty(directory: str) -> bool:
    """Whether it is gone."""
    try:
        os.rmdir(directory)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True
