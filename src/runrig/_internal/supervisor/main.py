"""The supervisor's event loop, and its connection to the agent.

It runs in its own directory, whose lock it holds. Its standard input is a socket to the agent that
started it, and later agents connect to `SOCKET` there, one at a time. Each iteration sends the
reports that are due, waits for an order, a SIGCHLD or a deadline, and then lets `Containers.tick`
reap.

When the agent goes, containers that are not durable are killed, and the others run on until the
recovery timeout. The supervisor exits once it has neither an agent nor a container.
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

from runrig._internal.base.framing import frame, take_frame
from runrig._internal.supervisor import messages
from runrig._internal.supervisor.containers import Containers
from runrig._internal.supervisor.journal import FILE, Journal, JournalError
from runrig._internal.supervisor.linux.processes import become_subreaper
from runrig._internal.supervisor.poller import Poller
from runrig._internal.supervisor.protocol import SOCKET, VERSION, decode, encode

_POLL_SECONDS = 0.5  # While there is no agent, or the journal cannot be written.


class _Supervisor:
    """The event loop and its state."""

    def __init__(self, journal: Journal, listener: socket.socket) -> None:
        self._journal, self._listener = journal, listener
        self._poller = Poller()
        self._output: list[messages.Hello | messages.Report] = []
        self._input, self._unsent = bytearray(), bytearray()
        self._containers = Containers(journal, self._poller, self._output.append)
        self._agent: socket.socket | None = None
        self._alone_since = self._journal_tried_at = 0.0
        self._config = messages.Configure(recovery_timeout=900.0, grace_seconds=5.0)

    def run(self, agent: socket.socket) -> None:
        """Serve this agent and those that follow it, until there is nothing left to do."""
        wakeups, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        # Tasks would inherit a signal that is ignored, as Python has the last two, but no handler.
        for number in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, lambda *_: None)
        self._poller.watch(wakeups, lambda: os.read(wakeups, 256))
        self._containers.tick()
        self._greet(agent)
        while self._agent or self._containers.by_id or self._holds_the_only_record():
            self._flush()
            wait = self._containers.longest_wait
            if not self._agent or self._journal.is_behind:
                wait = _POLL_SECONDS if wait is None else min(wait, _POLL_SECONDS)
            self._poller.run_once(wait)
            if not self._agent:
                for container in self._containers.by_id.values():
                    container.note_unattended()
                self._enforce_recovery_timeout()
            self._containers.tick()
            self._retry_journal()
        self._containers.close()
        self._journal.sync()

    def _greet(self, agent: socket.socket) -> None:
        """Take on an agent. The next one waits until all that this one sent has been handled."""
        self._poller.unwatch(self._listener.fileno())
        self._agent = agent
        self._input.clear()
        self._unsent.clear()
        agent.setblocking(False)  # An agent that is stopped must not keep its tasks from a pause.
        for container in self._containers.by_id.values():
            container.note_attended()
        self._output[:] = [
            messages.Hello(VERSION, self._containers.running(), self._journal.ended())
        ]

    def _read_orders(self, agent: socket.socket) -> None:
        try:
            data = agent.recv(2**16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._on_disconnect(agent)
        self._input += data
        while (payload := take_frame(self._input)) is not None:
            self._handle(decode(payload))

    def _handle(self, order: messages.Order) -> None:
        match order:
            case messages.StartContainer():
                self._containers.start(order)
            case messages.ForgetContainer():
                self._containers.forget(order.id)
            case messages.RenewLease():
                self._containers.renew_lease(order.until)
            case messages.Configure():
                self._config = order
            case _:
                self._containers.handle(order)

    def _on_disconnect(self, agent: socket.socket) -> None:
        self._poller.unwatch(agent.fileno())
        agent.close()
        self._agent, self._alone_since = None, time.monotonic()
        self._poller.watch(self._listener.fileno(), lambda: self._greet(self._listener.accept()[0]))
        self._containers.on_agent_lost()

    def _enforce_recovery_timeout(self) -> None:
        """End all containers if no agent has come in time: by SIGTERM, and later by SIGKILL."""
        timeout = self._config.recovery_timeout
        if _is_out_of_reach():
            self._alone_since = min(self._alone_since, time.monotonic() - timeout)
        overdue = time.monotonic() - self._alone_since - timeout
        if overdue < 0:
            return
        for container in self._containers.by_id.values():
            if container.is_running:
                container.end.expired = True
            if overdue < self._config.grace_seconds and timeout:
                container.terminate()
            else:
                container.kill()

    def _holds_the_only_record(self) -> bool:
        """Return whether exiting would lose an end that the journal's file does not have yet."""
        is_awaited = time.monotonic() < self._alone_since + self._config.recovery_timeout
        has_durable = any(entry.get("durable") for entry in self._journal.entries.values())
        return self._journal.is_behind and has_durable and is_awaited

    def _retry_journal(self) -> None:
        if self._journal.is_behind and time.monotonic() > self._journal_tried_at + _POLL_SECONDS:
            self._journal_tried_at = time.monotonic()
            self._journal.rewrite()

    def _flush(self) -> None:
        """Send the reports that have gathered, or with no agent sync the journal instead."""
        if not (self._output or self._unsent):
            return
        if agent := self._agent:
            self._unsent += b"".join(frame(encode(message)) for message in self._output)
            with suppress(OSError):
                del self._unsent[: agent.send(self._unsent)]
            events = select.POLLIN | (select.POLLOUT if self._unsent else 0)
            self._poller.watch(agent.fileno(), lambda: self._read_orders(agent), events)
        else:
            self._unsent.clear()
            self._journal.sync()  # No agent will make these ends durable.
        self._output.clear()


def _is_out_of_reach() -> bool:
    """Return whether the supervisor's directory has been removed.

    No agent can then come back, or know the tasks as its own.
    """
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


def _refuse(agent: socket.socket, reason: str) -> None:
    agent.sendall(frame(encode(messages.StartupRefused(VERSION, reason))))


def main() -> None:
    """Run the supervisor. With the argument `strict`, it refuses a damaged journal."""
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
        _refuse(agent, f"{os.path.abspath(FILE)} {error}")
    except OSError as error:
        _refuse(agent, f"cannot use {os.getcwd()}: {error}")
    else:
        supervisor.run(agent)
