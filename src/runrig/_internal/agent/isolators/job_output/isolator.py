"""When a job's task ends: counting its output, and removing what has no reason to stay.

Most tasks leave little, so the work is first tried on the event loop, within a bounded number of
steps, and with renames in place of deletions. What that cannot finish is done again in a thread. A
sandbox in which the task wrote nothing is removed whole.
"""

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

_MAX_STEPS_ON_LOOP = 100  # A sandbox that takes more to walk is left to a thread.
_MADE_FOR_THE_TASK = {*job_layout.OUTPUT, *job_layout.TRANSIENT, job_layout.METADATA}

_log = Logger(__name__)


class UnpackTimes(Isolator):
    """Notes when each upload was unpacked. What changes in it later is the task's own work.

    It comes right after the fetcher.
    """

    def __init__(self) -> None:
        self.times: dict[str, int] = {}  # In nanoseconds, by container.

    def prepare(self, launch: Launch) -> None:
        if launch.job and launch.job.upload and not launch.parent:
            self.times[launch.id] = time.time_ns()


class JobOutputIsolator(Isolator):
    """Sets `launch.output` when a job's task is destroyed, once its results are durable."""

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
                step_limit = trees.StepLimit(_MAX_STEPS_ON_LOOP)
                contents, has_written = self._inspect(launch, unpacked_at, step_limit)
                is_simple = contents.result_files == 0  # Results must be synced.
                if is_simple and self._clean_up_at_once(launch, contents, has_written):
                    return None
        return self._clean_up(launch, unpacked_at)

    def _inspect(
        self, launch: Launch, unpacked_at: int | None, keep_going: Callable[[], bool]
    ) -> tuple[SandboxContents, bool]:
        """Return a sandbox's contents, and whether the task wrote anything that is to stay."""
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

    def _clean_up_at_once(
        self, launch: Launch, contents: SandboxContents, has_written: bool
    ) -> bool:
        """Clean up without blocking. Return False if that needs deleting in place."""
        sandbox = launch.sandbox
        if not contents.kept.keys().isdisjoint(job_layout.TRANSIENT):
            return False
        inputs = job_layout.INPUTS
        if inputs in contents.names and not self._discard(f"{sandbox}/{inputs}"):
            return False
        has_no_tmpdir = _remove_if_empty(f"{sandbox}/{job_layout.TEMPORARY}")
        if job_layout.METADATA in contents.names and job_layout.METADATA not in contents.kept:
            _remove_if_empty(f"{sandbox}/{job_layout.METADATA}")
        if has_written:
            if not (has_no_tmpdir or self._discard(f"{sandbox}/{job_layout.TEMPORARY}")):
                return False
        elif has_no_tmpdir and not contents.has_scratch:
            _remove_if_empty(f"{sandbox}/{job_layout.RESULTS}")
            for name in job_layout.LOGS:
                os.unlink(f"{sandbox}/{name}")
            if not (_remove_if_empty(sandbox) or self._discard(sandbox)):
                return False
        elif not self._discard(sandbox):
            return False
        self._record_output(launch, contents if has_written else None, contents.has_scratch)
        return True

    async def _clean_up(self, launch: Launch, unpacked_at: int | None) -> None:
        """Sync the results and clean up, in threads.

        A task that filled the disk loses its scratch.
        """
        is_urgent = self._has_filled_the_disk(launch)
        try:
            contents, has_written = await asyncio.to_thread(
                self._inspect, launch, unpacked_at, lambda: True
            )
        except FileNotFoundError:  # It wrote nothing, and the last agent died before it said so.
            self._record_output(launch, None, False)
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
        if not is_urgent and self._clean_up_at_once(launch, contents, has_written):
            return
        try:
            if not has_written:
                await asyncio.to_thread(trees.remove, Path(launch.sandbox))
            else:
                removal = contents.remove_scratch if is_urgent else contents.remove_transient
                await asyncio.to_thread(removal)
        except OSError as error:
            _log.warning(
                "Cannot clear up after container {container_id}: {}", error, container_id=launch.id
            )
            self._record_output(launch, contents, True)
        else:
            has_scratch = contents.has_scratch and not is_urgent
            self._record_output(launch, contents if has_written else None, has_scratch)

    def _discard(self, path: str) -> bool:
        if is_gone := self._trash.take(path):
            self._trash.empty_soon()
        return is_gone

    def _record_output(
        self, launch: Launch, kept: SandboxContents | None, has_scratch: bool
    ) -> None:
        """Set the launch's `output`. `kept` is None if its sandbox is gone."""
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
    """Remove a directory if it is empty, and return whether it is gone."""
    try:
        os.rmdir(directory)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True
