"""The supervisor's end of the relays, which copy the output of jobs' tasks to files.

One relay serves all logs that are in sandboxes. A task with files on its user's own file system,
which may hang, has a relay to itself. The supervisor keeps each pipe open too, so that it can
replace a relay without the task noticing.
"""

from __future__ import annotations

import os
import select
import socket
import time
from collections import deque
from contextlib import suppress

from runrig._internal.supervisor.linux.processes import is_alive, send_signal, start_time_of
from runrig._internal.supervisor.messages import (
    CopyLogs,
    FinishLogs,
    JobTaskSettings,
    LogsClosed,
    RelayOrder,
)
from runrig._internal.supervisor.output import relay
from runrig._internal.supervisor.protocol import decode, encode, send_with_descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from runrig._internal.supervisor.helpers import Helpers
    from runrig._internal.supervisor.journal import Journal
    from runrig._internal.supervisor.poller import Poller

IDLE_SECONDS = 1.0
_LOST = "Part of its log may be lost, as both the agent's supervisor and its log relay were killed"


class Logs:
    """The output pipes of one task, by the name of the stream, and the relay that reads them."""

    def __init__(
        self, container_id: str, settings: JobTaskSettings, on_failure: Callable[[str], None]
    ) -> None:
        self.id, self.settings, self.on_failure = container_id, settings, on_failure
        self.pipes: dict[str, int] = {}
        self.inodes: dict[str, int] = {}
        self.relay: _RelayProcess | None = None
        self.former_relay: tuple[int, int | None] | None = None  # Its pid and start time.
        self.has_ended = self.is_closed = False

    @property
    def record(self) -> dict[str, Any]:
        """What the journal holds, so that the next supervisor can find the pipes."""
        assert self.relay
        return {"pipes": self.inodes, "relay": self.relay.identity}


class _RelayProcess:
    """A running relay, the socket to it, and the logs that it serves."""

    def __init__(self, helpers: Helpers) -> None:
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.pid = helpers.start(relay.TITLE, relay.relay, theirs.fileno())
        self.identity = self.pid, start_time_of(self.pid)
        self.socket.setblocking(False)
        self.served: dict[str, Logs] = {}
        self.unsent: deque[tuple[Logs, RelayOrder]] = deque()


class Relays:
    """Starts, replaces and dismisses relays, and assigns each task's logs to one."""

    def __init__(self, helpers: Helpers, poller: Poller, journal: Journal) -> None:
        self._helpers, self._poller, self._journal = helpers, poller, journal
        self._shared: _RelayProcess | None = None
        self._used_at = 0.0
        self._unserved: list[Logs] = []
        self._held: dict[int, dict[int, str]] = {}  # By the pid of a former relay.

    @property
    def longest_wait(self) -> float | None:
        if self._unserved:
            return 0.05
        return IDLE_SECONDS if self._shared and not self._shared.served else None

    def open(self, logs: Logs) -> list[int]:
        """Make a task's pipes, and return the ends to write to, which the caller is to close.

        Raises OSError.
        """
        write_ends = []
        try:
            for stream in logs.settings.logs:
                logs.pipes[stream], write_end = os.pipe()
                write_ends.append(write_end)
                logs.inodes[stream] = os.fstat(write_end).st_ino
                if account := logs.settings.account:  # Or the user could not open /dev/stdout.
                    os.fchown(write_end, account[0], account[1])
            self._assign(logs, is_taken_over=False)
        except OSError:
            for write_end in write_ends:
                os.close(write_end)
            self.close(logs)
            raise
        return write_ends

    def take_over(self, logs: Logs, former: list[int], processes: Iterable[int]) -> None:
        """Reopen an adopted task's pipes, from its `former` relay or else from its `processes`.

        That relay is given by its pid and start time.
        """
        pid, start_time = logs.former_relay = former[0], former[1]
        has_relay = is_alive(pid, start_time)
        try:
            if has_relay and pid not in self._held:
                self._held[pid] = _pipes_of(pid)
            _reopen(logs, self._held[pid] if has_relay else {})
        except PermissionError:  # As for root without CAP_SYS_PTRACE. That relay will have to do.
            self.close(logs)
            return
        for holder in processes:
            if len(logs.pipes) < len(logs.inodes):
                with suppress(PermissionError):
                    _reopen(logs, _pipes_of(holder))
        if logs.pipes and not has_relay:
            logs.on_failure(_LOST)
        for stream in logs.inodes.keys() - logs.pipes.keys():  # It was closed, and is copied.
            logs.pipes[stream], write_end = os.pipe()
            os.close(write_end)
        self._unserved.append(logs)

    def finish(self, logs: Logs) -> bool:
        """Ask for the logs to be closed. Return whether all is written, or never will be."""
        if logs.is_closed or logs.has_ended:
            return logs.is_closed
        logs.has_ended = True
        if logs.relay:  # Even with empty pipes: it may yet find that the task has cut its log.
            self._send(logs.relay, logs, FinishLogs(logs.id))
        return False

    def close(self, logs: Logs) -> None:
        """Close our ends of a task's pipes, and dismiss its relay unless that is shared."""
        logs.is_closed, self._used_at = True, time.monotonic()
        while logs.pipes:
            os.close(logs.pipes.popitem()[1])
        if process := logs.relay:
            logs.relay = None
            del process.served[logs.id]
            if process is not self._shared:
                self._dismiss(process)

    def tick(self) -> None:
        """Find relays for the logs that have none, and dismiss the shared one if it is idle."""
        if self._unserved:
            self._held.clear()
            self._unserved = [logs for logs in self._unserved if not self._find_relay(logs)]
        is_due = time.monotonic() > self._used_at + IDLE_SECONDS
        if self._shared and not self._shared.served and is_due:
            self._dismiss(self._shared)

    def dismiss(self) -> None:
        if shared := self._shared:
            self._dismiss(shared)
            with suppress(ChildProcessError):
                os.waitpid(shared.pid, 0)

    def _find_relay(self, logs: Logs) -> bool:
        """Try to assign a new relay, and return whether that is settled.

        Two relays on one pipe would mix its bytes, so the former one must have gone.
        """
        if logs.former_relay and is_alive(*logs.former_relay):
            send_signal(logs.former_relay[0], relay.RETIRE)
            return False
        if not logs.is_closed:
            try:
                self._assign(logs, is_taken_over=True)
            except OSError:
                return False
            self._journal.note(logs.id, {"logs": logs.record})
        return True

    def _assign(self, logs: Logs, is_taken_over: bool) -> None:
        process = None if logs.settings.has_user_files else self._shared
        if process is None:
            process = _RelayProcess(self._helpers)
            self._watch(process, select.POLLIN)
        if not logs.settings.has_user_files:
            self._shared = process
        logs.relay, process.served[logs.id] = process, logs
        self._send(process, logs, CopyLogs(logs.id, logs.settings, is_taken_over))
        if logs.has_ended:
            self._send(process, logs, FinishLogs(logs.id))

    def _send(self, process: _RelayProcess, logs: Logs, order: RelayOrder) -> None:
        process.unsent.append((logs, order))
        if len(process.unsent) == 1 and not self._flush(process):
            self._watch(process, select.POLLIN | select.POLLOUT)

    def _flush(self, process: _RelayProcess) -> bool:
        """Send the orders that wait, as far as the socket takes them. Return whether all went."""
        with suppress(OSError):
            while process.unsent:
                logs, order = process.unsent[0]
                if not logs.is_closed:
                    streams = logs.settings.logs if isinstance(order, CopyLogs) else ()
                    pipes = [logs.pipes[stream] for stream in streams]
                    send_with_descriptors(process.socket, encode(order), pipes)
                process.unsent.popleft()
        return not process.unsent

    def _watch(self, process: _RelayProcess, events: int) -> None:
        self._poller.watch(process.socket.fileno(), lambda: self._listen(process), events)

    def _listen(self, process: _RelayProcess) -> None:
        """Send a relay what waits, and take its answer. If it has died, its logs need another."""
        if process.unsent and self._flush(process):
            self._watch(process, select.POLLIN)
        try:
            data = process.socket.recv(2**16)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self._dismiss(process)
            for orphan in process.served.values():
                orphan.relay = None
                self._unserved.append(orphan)
            return
        closed: LogsClosed = decode(data)
        if logs := process.served.get(closed.id):
            if closed.failure:
                logs.on_failure(closed.failure)
            self.close(logs)

    def _dismiss(self, process: _RelayProcess) -> None:
        self._poller.unwatch(process.socket.fileno())
        process.socket.close()
        self._helpers.kill(process.pid)
        if process is self._shared:
            self._shared = None


def _pipes_of(pid: int) -> dict[int, str]:
    """Return a path for each pipe that a process has open, by inode. Raises PermissionError."""
    pipes = {}
    with suppress(FileNotFoundError, ProcessLookupError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                if (target := os.readlink(path := f"/proc/{pid}/fd/{number}")).startswith("pipe:["):
                    pipes[int(target[6:-1])] = path
    return pipes


def _reopen(logs: Logs, held: dict[int, str]) -> None:
    for stream, inode in logs.inodes.items():
        if stream in logs.pipes or inode not in held:
            continue
        with suppress(FileNotFoundError, ProcessLookupError):
            found = os.open(held[inode], os.O_PATH)
            try:
                if os.readlink(pinned := f"/proc/self/fd/{found}") == f"pipe:[{inode}]":
                    logs.pipes[stream] = os.open(pinned, os.O_RDONLY | os.O_NONBLOCK)
            finally:
                os.close(found)
