"""The client's end of `runrig forward`: a loopback port whose connections go to a task's port."""

import contextlib
import errno
import itertools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Self

import msgspec
from msgspec.json import Decoder

from runrig._internal.auth import local_users
from runrig._internal.base.tcp_sockets import family_of
from runrig._internal.jobs import forwarding
from runrig._internal.jobs.client import tunnel
from runrig._internal.jobs.client.queue import QueueClient
from runrig._internal.jobs.environment import port_variable
from runrig._internal.jobs.forwarding import Abort, Closed, Open, Survey, Target, TaskEnded
from runrig._internal.net.duplex.blocking import Duplex
from runrig._internal.net.errors import Refused, Unreachable

ADDRESS = "127.0.0.1"

_LAST_PORT = 2**16 - 1
_TRIES_FOR_ANY_PORT = 20
_CLOSE_SECONDS = 1.0
_PAUSE_SECONDS = 0.1  # After a failure to accept, as when we are out of descriptors.
_FIRST_MESSAGE: Decoder[Survey | TaskEnded] = Decoder(Survey | TaskEnded)
_LATER_MESSAGE: Decoder[Closed | TaskEnded] = Decoder(Closed | TaskEnded)


class Forward:
    """An open local port that leads to a task's. `Job.forward` gives one, for a `with` block.

    It listens on loopback, as `local_port`, and admits only this process's user. It closes by
    itself when the task's attempt ends or the connection to the cluster is lost.
    """

    def __init__(
        self, queue: QueueClient, job: str, port: int | str, local_port: int | None
    ) -> None:
        if sys.platform != "linux":
            raise Refused("forwarding needs Linux, to tell who connects to the local port")
        if local_port is not None and not 0 <= local_port <= _LAST_PORT:
            raise ValueError(f"the local port must be from 0 to {_LAST_PORT}, not {local_port}")
        self._task = task = tunnel.running_task(queue, job)
        self.job_id: str = task.job["id"]
        self.index: int = task.number
        self.host: str = task.attempt["host"]
        self.port: int = _number_of(port, task)
        self._warn, self._last_warning = queue.warn, ""
        self._connections: dict[int, _Connection] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()  # For those two and the next.
        self._is_accepting = True
        self._closed = threading.Event()
        self._loss: str | None = None
        self._duplex = tunnel.connect(
            queue.transport, task, forwarding.PATH, forwarding.PROTOCOL, forwarding.MOST_CONNECTIONS
        )
        try:
            self._listeners = self._listen(self._survey(), local_port)
        except BaseException:
            self._duplex.close()
            raise
        self.local_port: int = self._listeners[0].getsockname()[1]
        self._acceptors = [_start(self._accept, each) for each in self._listeners]
        _start(self._follow_agent)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self) -> None:
        """Wait until it has closed. Raises Unreachable if that is because of a lost connection."""
        self._closed.wait()
        if self._loss:
            raise self._lost(self._loss)

    def close(self) -> None:
        """Close the local port, and reset the connections that are still open."""
        self._stop_accepting()
        self._duplex.close()
        self._closed.wait()

    def _survey(self) -> Survey:
        """Ask the agent about the task's port, and refuse one that is somebody else's."""
        name = self._task.name
        try:
            _send(self._duplex, Target(self.port))
            survey = _FIRST_MESSAGE.decode(self._duplex.receive_message())
        except ConnectionError as error:
            raise self._lost(str(error)) from None
        if isinstance(survey, TaskEnded):
            raise Refused(f"{name} has ended")
        if self.port not in survey.task_ports:
            problem = f"{name} does not listen on port {self.port}"
            ports = ", ".join(map(str, survey.task_ports[:10]))
            instead = f"; it listens on {ports}" if ports else ""
            if survey.is_foreign:
                raise Refused(f"{problem}, which another process has{instead}", status=403)
            self._warn(f"{problem} yet{instead}")
        return survey

    def _listen(self, survey: Survey, wanted: int | None) -> list[socket.socket]:
        """Open the local port. By default it has the task's number, unless the task needs that."""
        choices = [wanted] if wanted else [0] * _TRIES_FOR_ANY_PORT
        if wanted is None and survey.machine != forwarding.this_machine():
            choices.insert(0, self.port)
        for port in choices:
            try:
                return _listen_on_loopback(port)
            except OSError as error:
                cause = os.strerror(error.errno or errno.EINVAL)
        raise Refused(f"cannot listen on local port {port}: {cause}; 0 takes any that is free")

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while self._is_accepting:
                try:
                    accepted, _ = listener.accept()
                except OSError as error:
                    if self._is_accepting:
                        self._note_refusal(str(error.strerror))
                        time.sleep(_PAUSE_SECONDS)
                    continue
                if refusal := self._admit(accepted):
                    self._note_refusal(refusal)
                    forwarding.reset_on_close(accepted)
                    accepted.close()

    def _admit(self, accepted: socket.socket) -> str | None:
        """Begin to carry a connection, or return why not."""
        if (uid := local_users.uid_at_other_end(accepted)) is None:
            return "its user cannot be told"
        if uid != os.geteuid():
            return f"it is from user {local_users.name_of(uid)!r}"
        with self._lock:
            if not self._is_accepting:
                return "the port is closing"
            if len(self._connections) >= forwarding.MOST_CONNECTIONS:
                return f"there are {forwarding.MOST_CONNECTIONS} already"
            number = next(self._numbers)
            self._connections[number] = _Connection(self._duplex, number, accepted, self._forget)
        return None

    def _forget(self, number: int) -> None:
        with self._lock:
            del self._connections[number]

    def _note_refusal(self, cause: str) -> None:
        if cause != self._last_warning:  # A browser tries again and again.
            self._last_warning = cause
            self._warn(f"a connection was refused: {cause}")

    def _follow_agent(self) -> None:
        """Act on the agent's messages until the duplex connection is over, and then close."""
        try:
            while True:
                message = _LATER_MESSAGE.decode(self._duplex.receive_message())
                if isinstance(message, TaskEnded):
                    self._stop_accepting()
                    _start(self._drain)
                    continue
                if message.refusal:
                    self._note_refusal(message.refusal)
                with self._lock:
                    self._connections[message.number].closed_there.set()
        except (ConnectionError, msgspec.DecodeError) as error:
            self._loss = str(error) if self._is_accepting else None
        finally:
            self._stop_accepting()
            self._duplex.close()
            for connection in self._open_connections():
                connection.closed_there.set()
            self._wait_for_connections(_CLOSE_SECONDS)
            for connection in self._open_connections():
                connection.interrupt()
            self._wait_for_connections(_CLOSE_SECONDS)
            for acceptor in self._acceptors:
                acceptor.join()
            self._closed.set()

    def _drain(self) -> None:
        self._wait_for_connections(forwarding.DRAIN_SECONDS)
        self._duplex.close()

    def _stop_accepting(self) -> None:
        with self._lock:
            self._is_accepting = False
        for listener in self._listeners:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # This wakes its thread, which closes it.

    def _open_connections(self) -> list["_Connection"]:
        with self._lock:
            return list(self._connections.values())

    def _wait_for_connections(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for connection in self._open_connections():
            connection.thread.join(max(deadline - time.monotonic(), 0))

    def _lost(self, cause: str) -> Unreachable:
        message = f"lost the connection to {self._task.name} on {self.host}: {cause}"
        return Unreachable(message, outcome_unknown=True)


class _Connection:
    """One accepted connection, with a thread for each direction.

    `on_end` is called once the agent has closed it too, so that both count the same connections.
    """

    def __init__(
        self, duplex: Duplex, number: int, local: socket.socket, on_end: Callable[[int], None]
    ) -> None:
        self._duplex, self._number, self._local, self._on_end = duplex, number, local, on_end
        self._has_failed = False
        self.closed_there = threading.Event()
        self.thread = _start(self._carry)

    def interrupt(self) -> None:
        """Wake the threads that wait on a local program which neither reads nor closes."""
        with contextlib.suppress(OSError):
            self._local.shutdown(socket.SHUT_RDWR)

    def _carry(self) -> None:
        with self._local as local:
            _send(self._duplex, Open(self._number))
            sending = _start(self._to_task)
            try:
                local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while data := self._duplex.read(self._number):
                    local.sendall(data)
                local.shutdown(socket.SHUT_WR)
            except OSError:
                self._abort()
                forwarding.reset_on_close(local)
                with contextlib.suppress(OSError):
                    local.shutdown(socket.SHUT_RD)  # It wakes the other thread, and sends no FIN.
            sending.join()
        self._duplex.close_stream(self._number)
        self.closed_there.wait()
        self._on_end(self._number)

    def _to_task(self) -> None:
        try:
            while data := self._local.recv(forwarding.SLICE_BYTES):
                self._duplex.write(self._number, data)
        except OSError:
            self._abort()
        if not self._has_failed:
            self._duplex.write_eof(self._number)

    def _abort(self) -> None:
        self._has_failed = True
        _send(self._duplex, Abort(self._number))


def _number_of(port: int | str, task: tunnel.RunningTask) -> int:
    """Return the number of a port that is given by that, or by its name among the job's."""
    if isinstance(port, int) or port.isdecimal():
        if len(str(port)) > len(str(_LAST_PORT)) or not 1 <= int(port) <= _LAST_PORT:
            raise ValueError(f"a port must be from 1 to {_LAST_PORT}, not {str(port)[:20]}")
        return int(port)
    named: dict[str, int] = task.attempt["ports"]
    for name, number in named.items():
        if port_variable(name) == port_variable(port):
            return number
    known = f"it has {', '.join(named)}" if named else "it was given no --port, so give a number"
    raise Refused(f"{task.name} has no port named {port[:64]!r}; {known}")


def _listen_on_loopback(port: int) -> list[socket.socket]:
    """Listen on both addresses of `localhost`, or another user could take the one tried first."""

    def listen(address: str, port: int) -> socket.socket:
        return socket.create_server(
            (address, port), family=family_of(address), backlog=forwarding.MOST_CONNECTIONS
        )

    first = listen(ADDRESS, port)
    try:
        return [first, listen("::1", first.getsockname()[1])]
    except OSError as error:
        if error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):  # There is no IPv6.
            return [first]
        first.close()
        raise


def _send(duplex: Duplex, message: Target | Open | Abort) -> None:
    duplex.send_message(msgspec.json.encode(message))


def _start(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
