"""Reading output that is on a user's own file system.

The user chooses the path, so a process of that user reads it. Such a file system may also hang,
and a process, unlike a thread, can then be given up. Each is kept a while for the next read.
"""

import asyncio
import contextlib
import json
import os
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncGenerator

from runrig._internal.agent.api.user_files_worker import HEAD
from runrig._internal.agent.host import programs
from runrig._internal.jobs.output.frames import SLICE_BYTES
from runrig._internal.jobs.output.sources import ExternalOutput

READ_TIMEOUT = 15.0  # Less than a client waits for the next slice.
_IDLE_TIMEOUT = 10.0
_MAX_WORKERS_PER_USER = 32
_INTERPRETER_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")


class UserFilesError(Exception):
    """The files could not be read. The text is for the user."""


class UserFiles:
    """A pool of worker processes, each of which reads as one user."""

    def __init__(self) -> None:
        self._workers: dict[Process, int] = {}  # With their users' ids. A hung one may not die.
        self._idle: dict[Process, asyncio.TimerHandle] = {}

    def close(self) -> None:
        for worker in self._workers:
            self._kill(worker)

    async def read(self, uid: int, place: ExternalOutput) -> AsyncGenerator[bytes, None]:
        """Yield slices of whole frames, up to the part's END. Raises UserFilesError."""
        worker, is_last = self._take_idle(uid) or await self._start(uid), False
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(json.dumps(place).encode() + b"\n")
            while not is_last:
                async with asyncio.timeout(READ_TIMEOUT):
                    size, is_last = HEAD.unpack(await worker.stdout.readexactly(HEAD.size))
                    data = await worker.stdout.readexactly(min(size, 2 * SLICE_BYTES))
                yield data
        except BaseException as error:
            self._kill(worker)
            if isinstance(error, TimeoutError):
                raise UserFilesError(f"the file system of {place.path} does not answer") from None
            if isinstance(error, asyncio.IncompleteReadError):
                raise UserFilesError(
                    f"the reader of {place.path} ended early; the agent's log may say why"
                ) from None
            raise
        self._idle[worker] = asyncio.get_running_loop().call_later(
            _IDLE_TIMEOUT, self._kill, worker
        )

    def _take_idle(self, uid: int) -> Process | None:
        for worker in self._idle:
            if worker.returncode is None and self._workers[worker] == uid:
                self._idle.pop(worker).cancel()
                return worker
        return None

    async def _start(self, uid: int) -> Process:
        self._workers = {w: user for w, user in self._workers.items() if w.returncode is None}
        if list(self._workers.values()).count(uid) >= _MAX_WORKERS_PER_USER:
            raise UserFilesError(
                f"{_MAX_WORKERS_PER_USER} reads of this user's files are already under way"
            )
        try:
            worker = await programs.start_worker(
                f"{__name__}_worker",
                str(uid),
                stdin=PIPE,
                stdout=PIPE,
                env={name: os.environ[name] for name in os.environ.keys() & _INTERPRETER_VARIABLES},
                limit=SLICE_BYTES,
            )
        except OSError as error:
            raise UserFilesError(f"the agent cannot start a reader ({error.strerror})") from None
        self._workers[worker] = uid
        return worker

    def _kill(self, worker: Process) -> None:
        if timer := self._idle.pop(worker, None):
            timer.cancel()
        with contextlib.suppress(ProcessLookupError):
            # `Process.kill` would leave a pipe open for good if nobody reads it to its end.
            worker._transport.close()  # type: ignore[attr-defined]
