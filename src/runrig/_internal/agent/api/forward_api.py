"""The agent's end of `runrig forward`. `jobs/forwarding.py` has the messages."""

import asyncio
import contextlib
import functools
import socket
from collections import Counter

import msgspec

from runrig._internal.agent.api.attach import until
from runrig._internal.agent.api.task_access import running_task
from runrig._internal.agent.containerizer.containerizer import Containerizer
from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.core.exec_session import ExecSession
from runrig._internal.agent.core.executors.job import JobExecutor
from runrig._internal.agent.task_network import NotListening, TaskListeners
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs import forwarding
from runrig._internal.jobs.forwarding import Abort, Closed, Open, Survey, Target, TaskEnded
from runrig._internal.net.duplex.asynchronous import Duplex
from runrig._internal.net.http_server.guard import Access
from runrig._internal.net.http_server.messages import HttpRequest, Reply, Upgrade
from runrig._internal.net.http_server.routes import Router

_MOST_CONNECTIONS_OF_A_USER = 2 * forwarding.MOST_CONNECTIONS  # Each takes one of our descriptors.
_DIAL_SECONDS = 60.0  # A server whose backlog is full lets a caller wait.
_ORDER: msgspec.json.Decoder[Open | Abort] = msgspec.json.Decoder(Open | Abort)


class ForwardApi:
    """The route by which a task's owner, or an operator, reaches a port of that task."""

    def __init__(self, core: Agent, containerizer: Containerizer) -> None:
        self._core, self._containerizer = core, containerizer
        self._connections: Counter[str] = Counter()  # By the task's user.

    def add_routes(self, router: Router) -> None:
        router.add(forwarding.PATH, self._upgrade, ("GET",), access=Access.WRITE)

    def _upgrade(self, request: HttpRequest) -> Reply:
        task = running_task(self._core, request, forwarding.PROTOCOL)
        launch = self._containerizer.find(task.id)
        if launch is None or task.pid is None:
            raise Refusal("The task is not running", ErrorCode.CONFLICT)
        listeners = TaskListeners(launch, task.pid, functools.partial(_exec_pids, task))
        forward = _Forward(task, listeners, self._connections)
        return Upgrade(forwarding.PROTOCOL, Duplex(forward.serve, forwarding.MOST_CONNECTIONS))


class _Forward:
    """One client's connections to one port. All of them end with `serve`."""

    def __init__(self, task: JobExecutor, listeners: TaskListeners, counts: Counter[str]) -> None:
        self._task, self._listeners, self._counts = task, listeners, counts
        self._relays: dict[int, asyncio.Task[str | None]] = {}

    async def serve(self, duplex: Duplex) -> None:
        watching = asyncio.create_task(self._report_end(duplex))
        try:
            port = msgspec.json.decode(await duplex.receive_message(), type=Target).port
            own, foreign = await self._listeners.ports()
            _send(duplex, Survey(sorted(own), port in foreign, forwarding.this_machine()))
            while True:
                order = _ORDER.decode(await duplex.receive_message())
                if relay := self._relays.get(order.number):
                    relay.cancel()
                elif isinstance(order, Open):
                    self._open(duplex, order.number, port)
        except msgspec.DecodeError as error:
            raise ConnectionError(f"a message is not valid: {error}") from None
        finally:
            for each in (watching, *self._relays.values()):
                each.cancel()

    async def _report_end(self, duplex: Duplex) -> None:
        await until(self._task, lambda: self._task.exited)
        _send(duplex, TaskEnded())

    def _open(self, duplex: Duplex, number: int, port: int) -> None:
        if len(self._relays) >= forwarding.MOST_CONNECTIONS:
            raise ConnectionError("the client has opened too many connections")
        self._counts[self._task.sandbox.user] += 1
        relay = self._relays[number] = asyncio.create_task(self._relay(duplex, number, port))
        relay.add_done_callback(functools.partial(self._on_done, duplex, number))

    def _on_done(self, duplex: Duplex, number: int, relay: asyncio.Task[str | None]) -> None:
        del self._relays[number]
        self._counts[self._task.sandbox.user] -= 1
        duplex.close_stream(number)
        _send(duplex, Closed(number, None if relay.cancelled() else relay.result()))

    async def _relay(self, duplex: Duplex, number: int, port: int) -> str | None:
        """Carry one connection to its end, or return why it cannot be made."""
        if self._task.exited:
            return "the task has ended"
        if self._counts[self._task.sandbox.user] > _MOST_CONNECTIONS_OF_A_USER:
            return f"its user's tasks on this agent have {_MOST_CONNECTIONS_OF_A_USER} already"
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                connection = await self._listeners.dial(port)
        except NotListening as error:
            return str(error)
        except OSError as error:
            return f"cannot connect to port {port}: {error.strerror or 'it does not answer'}"
        with connection, contextlib.suppress(OSError):
            await _carry(duplex, number, connection)
        return None


def _exec_pids(task: JobExecutor) -> list[int]:
    children = list(task.children.values())  # In one step, since the loop's thread changes them.
    return [each.pid for each in children if isinstance(each, ExecSession) and each.pid]


async def _carry(duplex: Duplex, number: int, connection: socket.socket) -> None:
    """Copy both ways until both have ended. The task's connection is reset if this fails."""
    loop = asyncio.get_running_loop()

    async def to_task() -> None:
        with contextlib.suppress(OSError):  # It may have answered, and that is still to be read.
            while data := await duplex.read(number):
                await loop.sock_sendall(connection, data)
            connection.shutdown(socket.SHUT_WR)

    sending = asyncio.create_task(to_task())
    try:
        while data := await loop.sock_recv(connection, forwarding.SLICE_BYTES):
            await duplex.write(number, data)
        duplex.write_eof(number)
        await sending
    except BaseException:
        forwarding.reset_on_close(connection)
        sending.cancel()
        await asyncio.wait([sending])
        raise


def _send(duplex: Duplex, message: Survey | Closed | TaskEnded) -> None:
    duplex.send_message(msgspec.json.encode(message))
