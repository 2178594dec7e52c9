"""The process that copies the output of jobs' tasks from their pipes to their log files.

A task that held the file itself would empty it by opening /dev/stdout again. A byte leaves its
pipe only once it is in the file, so a full disk holds the task back, and a relay that is killed
loses nothing. It outlives the supervisor, and exits once it has neither that nor a pipe.
"""

from __future__ import annotations

import errno
import os
import resource
import select
import signal
import socket
import stat
import time
import zlib
from contextlib import suppress

from runrig._internal.jobs import job_layout
from runrig._internal.supervisor.helpers import SOCKET_DESCRIPTOR
from runrig._internal.supervisor.linux import kernel
from runrig._internal.supervisor.linux.privileges import acting_as
from runrig._internal.supervisor.messages import (
    CopyLogs,
    FinishLogs,
    JobTaskSettings,
    LogsClosed,
    RelayOrder,
)
from runrig._internal.supervisor.output import user_files
from runrig._internal.supervisor.protocol import decode, encode, receive_with_descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

TITLE = "task-log-relay"
RETIRE = signal.SIGUSR1  # From a later supervisor, which has opened the pipes for itself.

_CHUNK_BYTES = 2**20
_MOST_CHUNKS_AT_THE_END = 32  # A process that has escaped may write for ever.
_RETRY_SECONDS = 0.2
# How long writes may fail: while the agent may yet make room or choose a task to end; where it
# will not; and while there is no supervisor to tell.
_TIMEOUT_SECONDS, _SHORT_TIMEOUT_SECONDS, _TIMEOUT_ALONE_SECONDS = 30.0, 2.0, 900.0
_GATHERING_SECONDS = 0.001
_LITTLE_BYTES = 2**13


class _SandboxLog:
    """A log in the sandbox.

    Its file is open only during a write, so that a task costs one descriptor for each pipe.
    """

    timeout = _TIMEOUT_SECONDS

    def __init__(self, pipe: int, path: str, settings: JobTaskSettings) -> None:
        self.pipe, self.path = pipe, path
        self._account = settings.account
        self._length = 0  # After the last write.

    def copy(self) -> int:
        """Move what the pipe has to the file, and return how many bytes that was."""
        file = self._open()
        try:
            self._note_length(os.lseek(file, 0, os.SEEK_END))
            if self._account:  # So that it keeps to the user's quota, and out of root's reserve.
                os.seteuid(self._account[0])
            self._length += (moved := _move(self.pipe, file))
            return moved
        finally:
            if self._account:
                os.seteuid(0)
            os.close(file)

    def close(self) -> dict[str, Any] | None:
        if self._length:
            with suppress(FileNotFoundError):
                self._note_length(os.lstat(self.path).st_size)
        return None

    def _note_length(self, length: int) -> None:
        """Record what the task has deleted, so that no reader takes the rest for the whole."""
        if length < self._length:
            sandbox, stream = os.path.split(self.path)
            with acting_as(self._account):
                os.makedirs(f"{sandbox}/{job_layout.METADATA}", exist_ok=True)
                flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
                mark = os.open(f"{sandbox}/{job_layout.LOST % stream}", flags, 0o644)
            with open(mark, "wb", 0) as file:
                file.truncate(os.fstat(mark).st_size + self._length - length)
        self._length = length

    def _open(self) -> int:
        """Open the file with care, since the task may have put anything in its place."""
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        try:
            file = os.open(self.path, flags)
        except FileNotFoundError:
            with acting_as(self._account):
                file = os.open(self.path, flags | os.O_CREAT, 0o644)
        status = os.fstat(file)
        if stat.S_ISREG(status.st_mode) and (
            not self._account or status.st_uid == self._account[0]
        ):
            return file
        os.close(file)
        raise OSError(errno.EPERM, "It is no longer a plain file of the task's user")


class _UsersLog:
    """A log on the user's own file system.

    It is opened at the first byte, by when the task's own process has made and checked it.
    """

    timeout = _SHORT_TIMEOUT_SECONDS

    def __init__(self, pipe: int, path: str, settings: JobTaskSettings) -> None:
        self.pipe, self.path = pipe, path
        self._account, self._umask = settings.account, settings.umask
        self._file: int | None = None
        self._is_regular = False
        self._start = self._end = self._crc = 0  # Of its last bytes with no other writer's between.

    def copy(self) -> int:
        with acting_as(self._account):
            if self._file is None:
                os.umask(self._umask)
                self._file = user_files.open_log(self.path)
                self._is_regular = stat.S_ISREG(os.fstat(self._file).st_mode)
            data = _append(self.pipe, self._file)
        if data and self._is_regular:
            end = os.lseek(self._file, 0, os.SEEK_CUR)
            if end - len(data) != self._end:
                self._start, self._crc = end - len(data), 0
            self._end, self._crc = end, zlib.crc32(data, self._crc)
        return len(data)

    def close(self) -> dict[str, Any] | None:
        """Close the file, and return where its last byte went, if it wrote any.

        NFS tells of a failed write only now.
        """
        if (file := self._file) is None:
            return None
        self._file = None
        os.close(file)
        return {"end": self._end, "check": (self._start, self._crc)} if self._end else None


def _move(pipe: int, file: int) -> int:
    """Move bytes from a pipe to a file, by `splice` where that works. Return how many."""
    try:
        return kernel.splice(pipe, file, _CHUNK_BYTES)
    except OSError as error:
        if error.errno != errno.EINVAL:  # That means a file which is open to append, or a device.
            raise
    return len(_append(pipe, file))


def _append(pipe: int, file: int) -> bytes:
    """Write a pipe's bytes to a file, and only then take them from the pipe. Return them."""
    copy, write_end = os.pipe()
    try:
        count = kernel.tee(pipe, write_end, _CHUNK_BYTES)
        written = os.write(file, os.read(copy, count)) if count else 0
        return os.read(pipe, written)
    finally:
        os.close(copy)
        os.close(write_end)


class _TaskLogs:
    """The logs of one task."""

    def __init__(self, order: CopyLogs, pipes: list[int]) -> None:
        settings = order.settings
        self.id, self.settings, self.is_taken_over = order.id, settings, order.is_taken_over
        self.logs = [
            _UsersLog(pipe, path, settings)
            if path
            else _SandboxLog(pipe, f"{settings.directory}/{stream}", settings)
            for pipe, (stream, path) in zip(pipes, settings.logs.items(), strict=True)
        ]
        self.open_pipes = set(pipes)
        self.has_ended = False


class _Relay:
    """The relay's event loop."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = socket.socket(fileno=SOCKET_DESCRIPTOR)
        self._poll = select.epoll()
        self._tasks: dict[str, _TaskLogs] = {}
        self._by_pipe: dict[int, tuple[_TaskLogs, _SandboxLog | _UsersLog]] = {}
        self._failing: dict[int, float] = {}  # The pipes that are not watched, and since when.
        self._retry_at = 0.0

    def run(self) -> None:
        """Copy until told to retire, or until there is neither a supervisor nor a task."""
        signals, write_end = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(write_end)
        signal.signal(RETIRE, lambda *_: None)
        for descriptor in (signals, SOCKET_DESCRIPTOR):
            self._poll.register(descriptor, select.EPOLLIN)
        while self._socket or self._tasks:
            began = time.monotonic()
            ready = dict(self._poll.poll(_RETRY_SECONDS if self._failing else None))
            was_busy = time.monotonic() < began + _GATHERING_SECONDS
            if signals in ready and RETIRE in os.read(signals, 256):
                return
            moved = sum(self._serve(pipe, events) for pipe, events in ready.items())
            if self._socket and SOCKET_DESCRIPTOR in ready:
                self._read_order(self._socket)
            elif was_busy and 0 < moved < _LITTLE_BYTES:  # A round for each print would be costly.
                time.sleep(_GATHERING_SECONDS)
            if self._failing and time.monotonic() > self._retry_at:
                self._retry()

    def _read_order(self, connection: socket.socket) -> None:
        """Handle the supervisor's next order, or its end."""
        try:
            data, pipes = receive_with_descriptors(connection)
        except ConnectionError:
            data, pipes = b"", []
        if not data:
            self._poll.unregister(SOCKET_DESCRIPTOR)
            self._socket = None
            for task in [task for task in self._tasks.values() if not task.open_pipes]:
                self._drop(task)
            return
        order: RelayOrder = decode(data)
        match order:
            case CopyLogs():
                task = self._tasks[order.id] = _TaskLogs(order, pipes)
                for log in task.logs:
                    self._by_pipe[log.pipe] = task, log
                    self._poll.register(log.pipe, select.EPOLLIN)
            case FinishLogs() if order.id in self._tasks:
                self._tasks[order.id].has_ended = True
                self._finish(self._tasks[order.id])
            case FinishLogs():  # Its pipes were closed, and it has been dropped already.
                self._answer(order.id, None)

    def _serve(self, pipe: int, events: int) -> int:
        if pipe not in self._by_pipe:
            return 0
        if events & select.EPOLLIN:
            return self._copy(pipe) or 0
        task = self._by_pipe[pipe][0]
        self._poll.unregister(pipe)
        task.open_pipes.remove(pipe)
        if not (task.open_pipes or (task.settings.has_user_files and self._socket)):
            self._drop(task)
        return 0

    def _copy(self, pipe: int) -> int | None:
        """Copy from a pipe, and return how many bytes moved, or None after a failure.

        A pipe whose file fails is retried, and after a timeout its task is given up.
        """
        task, log = self._by_pipe[pipe]
        try:
            moved = log.copy() if pipe not in self._failing or _has_data(pipe) else 0
        except OSError as error:
            if pipe not in self._failing:
                self._poll.unregister(pipe)
                self._failing[pipe] = time.monotonic()
            timeout = _SHORT_TIMEOUT_SECONDS if task.has_ended else log.timeout
            if time.monotonic() - self._failing[pipe] > (
                timeout if self._socket else _TIMEOUT_ALONE_SECONDS
            ):
                self._drop(task)
                self._answer(task.id, _cause(log.path, error))
            return None
        if self._failing.pop(pipe, None):
            self._poll.register(pipe, select.EPOLLIN)
        return moved

    def _retry(self) -> None:
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        for pipe in list(self._failing):
            if pipe in self._failing and self._copy(pipe) is not None:
                task = self._by_pipe[pipe][0]
                if task.has_ended:
                    self._finish(task)

    def _finish(self, task: _TaskLogs) -> None:
        """Copy the rest of an ended task's output and answer, unless a write must be retried."""
        for pipe in task.open_pipes:
            for _ in range(_MOST_CHUNKS_AT_THE_END):
                if not _has_data(pipe):
                    break
                if self._copy(pipe) is None:
                    return
        self._answer(task.id, self._drop(task))

    def _drop(self, task: _TaskLogs) -> str | None:
        """Close a task's pipes and files. Return the cause if a file could not be closed."""
        failure, ends = None, {}
        del self._tasks[task.id]
        for log in task.logs:
            if not self._failing.pop(log.pipe, None) and log.pipe in task.open_pipes:
                self._poll.unregister(log.pipe)
            del self._by_pipe[log.pipe]
            os.close(log.pipe)
            try:
                ends[log.path] = log.close()
            except OSError as error:
                failure = _cause(log.path, error)
        if task.settings.has_user_files:
            with acting_as(task.settings.account):
                user_files.record_ends(
                    task.settings.directory, ends, task.is_taken_over, task.has_ended
                )
        return failure

    def _answer(self, container_id: str, failure: str | None) -> None:
        if self._socket:
            with suppress(ConnectionError):
                self._socket.send(encode(LogsClosed(container_id, failure)))


def _has_data(pipe: int) -> bool:
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    return any(events & select.POLLIN for _, events in poll.poll(0))


def _cause(path: str, error: OSError) -> str:
    return f"Cannot write its log to {path[-300:]!r}: {error.strerror}"


def relay() -> None:
    """Run the relay, in a helper process."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    largest = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest, largest))
    _Relay().run()
