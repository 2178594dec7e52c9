"""The supervisor's end of the relays, which copy the output of jobs' tasks to files.

One relay serves all logs that are in sandboxes. A task with files on its user's own file system,
which may hang, has a relay to itself. The supervisor keeps each pipe open too, so that it can
replace a relay without the task noticing.
"""

from __future__ import annotations

import marshal
import os
import select
import socket
import time
from collections import deque
from contextlib import suppress

from runrig._internal.supervisor.linux.processes import is_alive, send_signal, start_time_of
from runrig._internal.supervisor.output import relay, user_files
from runrig._internal.supervisor.protocol import send_with_descriptors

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
    """The pipes of one task, by the name of the stream."""

    def __init__(self, name: str, plan: dict[str, Any], on_failure: Callable[[str], None]) -> None:
        self.name, self.plan, self.on_failure = name, plan, on_failure
        self.pipes: dict[str, int] = {}
        self.inodes: dict[str, int] = {}
        self.relay: _Relay | None = None
        self.former_relay: tuple[int, int | None] | None = None  # Its pid and birth.
        self.has_ended = self.is_closed = False

    @property
    def has_users_files(self) -> bool:
        return user_files.are_used(self.plan)

    @property
    def record(self) -> dict[str, Any]:
        """What the next supervisor needs to find the pipes."""
        assert self.relay
        return {"pipes": self.inodes, "relay": self.relay.identity}


class _Relay:
    def __init__(self, helpers: Helpers) -> None:
        self.line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.pid = helpers.start(relay.TITLE, relay.relay, theirs.fileno())
        self.identity = self.pid, start_time_of(self.pid)
        self.line.setblocking(False)
        self.served: dict[str, Logs] = {}
        self.unsent: deque[tuple[Logs, dict[str, Any]]] = deque()


class Relays:
    def __init__(self, helpers: Helpers, poller: Poller, journal: Journal) -> None:
        self._helpers, self._poller, self._journal = helpers, poller, journal
        self._shared: _Relay | None = None
        self._used_at = 0.0
        self._unserved: list[Logs] = []
        self._held: dict[int, dict[int, str]] = {}  # By the pid of a former relay.

    @property
    def longest_wait(self) -> float | None:
        if self._unserved:
            return 0.05
        return IDLE_SECONDS if self._shared and not self._shared.served else None

    def open(self, logs: Logs) -> list[int]:
        """The ends to write to, which the caller is to close. Raises OSError."""
        entrances = []
        try:
            for stream in logs.plan["logs"]:
                logs.pipes[stream], entrance = os.pipe()
                entrances.append(entrance)
                logs.inodes[stream] = os.fstat(entrance).st_ino
                if account := logs.plan["account"]:  # Or the user could not open /dev/stdout.
                    os.fchown(entrance, account[0], account[1])
            self._assign(logs, is_taken_over=False)
        except OSError:
            for entrance in entrances:
                os.close(entrance)
            self.close(logs)
            raise
        return entrances

    def take_over(self, logs: Logs, former: list[int], processes: Iterable[int]) -> None:
        """Find the pipes in the `former` relay, given by pid and birth, or else in `processes`."""
        pid, birth = logs.former_relay = former[0], former[1]
        has_relay = is_alive(pid, birth)
        try:
            if has_relay and pid not in self._held:
                self._held[pid] = _pipes_of(pid)
            _reopen(logs, self._held[pid] if has_relay else {})
        except PermissionError:  # As for root without CAP_SYS_PTRACE. That relay will have to do.
            self.close(logs)
            return
        for process in processes:
            if len(logs.pipes) < len(logs.inodes):
                with suppress(PermissionError):
                    _reopen(logs, _pipes_of(process))
        if logs.pipes and not has_relay:
            logs.on_failure(_LOST)
        for stream in logs.inodes.keys() - logs.pipes.keys():  # It was closed, and is copied.
            logs.pipes[stream], entrance = os.pipe()
            os.close(entrance)
        self._unserved.append(logs)

    def finish(self, logs: Logs) -> bool:
        """Whether all that the task wrote is in its files, or never will be."""
        if logs.is_closed or logs.has_ended:
            return logs.is_closed
        logs.has_ended = True
        if logs.relay:  # Even with empty pipes: it may yet find that the task has cut its log.
            self._send(logs.relay, logs, {"id": logs.name})
        return False

    def close(self, logs: Logs) -> None:
        logs.is_closed, self._used_at = True, time.monotonic()
        while logs.pipes:
            os.close(logs.pipes.popitem()[1])
        if its := logs.relay:
            logs.relay = None
            del its.served[logs.name]
            if its is not self._shared:
                self._dismiss(its)

    def attend(self) -> None:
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
        """Two relays on one pipe would mix its bytes, so the former one must have gone."""
        if logs.former_relay and is_alive(*logs.former_relay):
            send_signal(logs.former_relay[0], relay.RETIRE)
            return False
        if not logs.is_closed:
            try:
                self._assign(logs, is_taken_over=True)
            except OSError:
                return False
            self._journal.note(logs.name, {"logs": logs.record})
        return True

    def _assign(self, logs: Logs, is_taken_over: bool) -> None:
        if (its := None if logs.has_users_files else self._shared) is None:
            its = _Relay(self._helpers)
            self._watch(its, select.POLLIN)
        if not logs.has_users_files:
            self._shared = its
        logs.relay, its.served[logs.name] = its, logs
        plan = {**logs.plan, "is_taken_over": is_taken_over}
        self._send(its, logs, {"id": logs.name, "plan": plan})
        if logs.has_ended:
            self._send(its, logs, {"id": logs.name})

    def _send(self, its: _Relay, logs: Logs, order: dict[str, Any]) -> None:
        its.unsent.append((logs, order))
        if len(its.unsent) == 1 and not self._flush(its):
            self._watch(its, select.POLLIN | select.POLLOUT)

    def _flush(self, its: _Relay) -> bool:
        with suppress(OSError):
            while its.unsent:
                logs, order = its.unsent[0]
                if not logs.is_closed:
                    streams = logs.plan["logs"] if "plan" in order else ()
                    pipes = [logs.pipes[stream] for stream in streams]
                    send_with_descriptors(its.line, marshal.dumps(order), pipes)
                its.unsent.popleft()
        return not its.unsent

    def _watch(self, its: _Relay, events: int) -> None:
        self._poller.watch(its.line.fileno(), lambda: self._listen(its), events)

    def _listen(self, its: _Relay) -> None:
        if its.unsent and self._flush(its):
            self._watch(its, select.POLLIN)
        try:
            data = its.line.recv(2**16)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self._dismiss(its)
            for orphan in its.served.values():
                orphan.relay = None
                self._unserved.append(orphan)
        elif logs := its.served.get((answer := marshal.loads(data))["id"]):
            if answer["failure"]:
                logs.on_failure(answer["failure"])
            self.close(logs)

    def _dismiss(self, its: _Relay) -> None:
        self._poller.unwatch(its.line.fileno())
        its.line.close()
        self._helpers.kill(its.pid)
        if its is self._shared:
            self._shared = None


def _pipes_of(pid: int) -> dict[int, str]:
    """By inode, a path that opens each. Raises PermissionError."""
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
