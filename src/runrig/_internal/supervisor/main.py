"""The supervisor's life. It serves one agent at a time, and exits once it has no agent or work.

It runs in its own directory. Its standard input is a socket to the agent that started it.
"""

from __future__ import annotations

import fcntl
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress

from runrig._internal.supervisor import shutdown
from runrig._internal.supervisor.containers import Containers
from runrig._internal.supervisor.journal import FILE, Journal, JournalError
from runrig._internal.supervisor.linux.processes import become_subreaper
from runrig._internal.supervisor.poller import Poller
from runrig._internal.supervisor.protocol import SOCKET, VERSION, frame, take_messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Supervisor:
    def __init__(self, journal: Journal, listener: socket.socket) -> None:
        self._journal, self._listener = journal, listener
        self._poller = Poller()
        self._output: list[dict[str, Any]] = []
        self._input, self._unsent = bytearray(), bytearray()
        self._containers = Containers(journal, self._poller, self._output.append)
        self._agent: socket.socket | None = None
        self._alone_since = self._journal_tried_at = 0.0
        self._patience, self._grace = 900.0, 5.0

    def run(self, agent: socket.socket) -> None:
        wakeups, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        # Tasks would inherit a signal that is ignored, as Python has the last two, but no handler.
        for number in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, lambda *_: None)
        self._poller.watch(wakeups, lambda: os.read(wakeups, 256))
        self._containers.attend()
        self._greet(agent)
        while self._agent or self._containers.by_name or self._holds_the_only_record():
            self._flush()
            wait = self._containers.longest_wait
            is_idle = self._agent and not self._journal.is_behind
            self._poller.run_once(wait if is_idle else min(0.5 if wait is None else wait, 0.5))
            if not self._agent:
                shutdown.watch(self._containers.by_name.values())
                self._lose_patience()
            self._containers.attend()
            self._mend_journal()
        self._containers.close()
        self._journal.sync()

    def _greet(self, agent: socket.socket) -> None:
        """The next agent waits until all that this one sent has been obeyed."""
        self._poller.unwatch(self._listener.fileno())
        self._agent = agent
        self._input.clear()
        self._unsent.clear()
        agent.setblocking(False)  # An agent that is stopped must not keep its tasks from a pause.
        shutdown.stop_watching(self._containers.by_name.values())
        self._output[:] = [{"version": VERSION, "containers": self._containers.reports()}]

    def _read_orders(self, agent: socket.socket) -> None:
        try:
            data = agent.recv(2**16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._part_from(agent)
        self._input += data
        for order in take_messages(self._input):
            if "id" in order:
                self._containers.obey(order)
            elif "lease" in order:
                self._containers.renew_lease(order["lease"])
            else:
                self._patience, self._grace = order["patience"], order["grace"]

    def _part_from(self, agent: socket.socket) -> None:
        self._poller.unwatch(agent.fileno())
        agent.close()
        self._agent, self._alone_since = None, time.monotonic()
        self._poller.watch(self._listener.fileno(), lambda: self._greet(self._listener.accept()[0]))
        self._containers.lose_agent()

    def _lose_patience(self) -> None:
        if _is_out_of_reach():
            self._alone_since = min(self._alone_since, time.monotonic() - self._patience)
        overdue = time.monotonic() - self._alone_since - self._patience
        if overdue < 0:
            return
        for container in self._containers.by_name.values():
            if container.is_running:
                container.outcome["expired"] = True
            if overdue < self._grace and self._patience:
                container.terminate()
            else:
                container.kill()

    def _holds_the_only_record(self) -> bool:
        is_awaited = time.monotonic() < self._alone_since + self._patience
        has_news = any(entry.get("durable") for entry in self._journal.entries.values())
        return self._journal.is_behind and has_news and is_awaited

    def _mend_journal(self) -> None:
        if self._journal.is_behind and time.monotonic() > self._journal_tried_at + 0.5:
            self._journal_tried_at = time.monotonic()
            self._journal.catch_up()

    def _flush(self) -> None:
        if not (self._output or self._unsent):
            return
        if agent := self._agent:
            self._unsent += b"".join(map(frame, self._output))
            with suppress(OSError):
                del self._unsent[: agent.send(self._unsent)]
            events = select.POLLIN | (select.POLLOUT if self._unsent else 0)
            self._poller.watch(agent.fileno(), lambda: self._read_orders(agent), events)
        else:
            self._unsent.clear()
            self._journal.sync()  # No agent will make these ends durable.
        self._output.clear()


def _is_out_of_reach() -> bool:
    """Once its directory has been removed, no agent can come back, or know the tasks as its own."""
    with suppress(OSError):
        return os.stat(".").st_nlink == 0
    return False


def _listen() -> socket.socket:
    with suppress(FileNotFoundError):
        os.unlink(SOCKET)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(SOCKET)
    listener.listen()
    return listener


def main() -> None:
    # Tasks would inherit what the agent's parent ignored or blocked, as under nohup.
    fixed = {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}
    for number in signal.valid_signals() - fixed:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    agent = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)  # /dev/null. So that no other descriptor is ever 0.
    become_subreaper()
    try:
        fcntl.lockf(os.open("lock", os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX)
        supervisor = _Supervisor(Journal(strict="strict" in sys.argv[2:]), _listen())
    except JournalError as error:
        agent.sendall(frame({"version": VERSION, "refusal": f"{os.path.abspath(FILE)} {error}"}))
    except OSError as error:
        agent.sendall(frame({"version": VERSION, "refusal": f"cannot use {os.getcwd()}: {error}"}))
    else:
        supervisor.run(agent)
