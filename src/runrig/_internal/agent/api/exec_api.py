"""`GET /exec`: running a command inside a job's task, on a duplex connection.

The agent holds one end of the command's pipes, or of its terminal, and reads them only as fast as
the client does. So nothing goes to the disk, and the command is killed when the connection ends.
"""

import asyncio
import functools
import os
import signal
import termios
from collections.abc import Callable
from typing import Annotated, TypeVar

import msgspec

from runrig._internal.agent.api import attach
from runrig._internal.agent.api.task_access import running_task
from runrig._internal.agent.core import events
from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.core.container import Container, describe_exit
from runrig._internal.base.errors import Refusal
from runrig._internal.jobs import exec_protocol
from runrig._internal.jobs.exec_protocol import STDERR, STDIN, STDOUT
from runrig._internal.net.duplex.asynchronous import Duplex
from runrig._internal.net.http_server.guard import Access
from runrig._internal.net.http_server.messages import HttpRequest, Upgrade
from runrig._internal.net.http_server.routes import Router
from runrig._internal.supervisor.linux.processes import is_alive

MAX_SESSIONS = 128  # In one task.

_SLICE_BYTES = 2**16
_SIGNALLED = 128
_Text = Annotated[str, msgspec.Meta(pattern=r"\A[^\0]*\Z")]
_Name = Annotated[str, msgspec.Meta(pattern=r"\A[^\0=]+\Z")]
_Cells = Annotated[int, msgspec.Meta(ge=0, lt=2**16)]
_Window = tuple[_Cells, _Cells]  # Rows and columns.

T = TypeVar("T")


class Start(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The client's first message. With a `window`, the command has a terminal."""

    arguments: Annotated[tuple[_Text, ...], msgspec.Meta(min_length=1)]
    environment: dict[_Name, _Text] = {}  # Beside the task's own.
    window: _Window | None = None


class Control(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Any later message: a signal for the command's process group, or its terminal's new size."""

    signal: str | None = None
    window: _Window | None = None


class End(msgspec.Struct, frozen=True):
    """The agent's one message. Without an `exit_code`, the failure is not the command's."""

    exit_code: int | None  # As a shell's.
    cause: str | None = None  # Unless the command ran, and ended by itself.


class ExecApi:
    """Serves `runrig exec`."""

    def __init__(self, core: Agent, feed: Callable[[events.Event], None]) -> None:
        self._core, self._feed = core, feed

    def add_routes(self, router: Router) -> None:
        router.add(exec_protocol.PATH, self._upgrade, ("GET",), access=Access.WRITE)

    def _upgrade(self, request: HttpRequest) -> Upgrade:
        task = running_task(self._core, request, exec_protocol.PROTOCOL)
        serve = functools.partial(self._serve, task)
        return Upgrade(exec_protocol.PROTOCOL, Duplex(serve, len(exec_protocol.STREAMS)))

    async def _serve(self, task: Container, client: Duplex) -> None:
        try:
            start = await _receive(client, Start)
            end = await self._run(task, start, client)
        except Refusal as refusal:
            end = End(None, str(refusal))
        client.send_message(msgspec.json.encode(end))

    async def _run(self, task: Container, start: Start, client: Duplex) -> End:
        """Run the command to its end, or kill it. Raises `Refusal`."""
        if task.exited or not self._core.takes_containers:
            raise Refusal("The task has ended, or its agent is stopping")
        if len(task.children) >= MAX_SESSIONS:
            raise Refusal(f"The task already has {MAX_SESSIONS} commands running in it")
        name = f"{task.id}.exec-{os.urandom(8).hex()}"
        streams = _Streams(start.window)
        self._feed(
            events.ExecRequested(
                name, start.arguments, start.environment, start.window, streams.for_command
            )
        )
        if (session := self._core.containers.get(name)) is None:
            streams.close()
            raise Refusal("The command could not be started; the agent's log has the cause")
        try:
            await self._attend(session, streams, client)
        finally:
            self._feed(events.ContainerSignalled(name, signal.SIGKILL))
            # Any sooner, and the command might take a part of its input for the whole.
            streams.close_after(session)
        return self._end_of(session, task)

    async def _attend(self, session: Container, streams: "_Streams", client: Duplex) -> None:
        """Carry input, output and controls, until the command has ended and all is sent."""
        await attach.until(session, lambda: session.started_at is not None or session.exited)
        session.watchers.append(streams.wake)
        streams.close_theirs()
        try:
            async with asyncio.TaskGroup() as group:
                inputs = [
                    group.create_task(streams.pass_input(client)),
                    group.create_task(self._obey(session, streams, client)),
                ]
                outputs = [
                    group.create_task(streams.pass_output(number, client, session))
                    for number in (STDOUT, STDERR)
                ]
                await asyncio.wait(outputs)
                await attach.until(session, lambda: session.exited)
                for each in inputs:
                    each.cancel()
        except* (Refusal, ConnectionError) as errors:
            raise errors.exceptions[0] from None

    async def _obey(self, session: Container, streams: "_Streams", client: Duplex) -> None:
        while True:
            control = await _receive(client, Control)
            if control.window:
                streams.resize(control.window)
            if control.signal:
                if (number := exec_protocol.SIGNALS.get(control.signal)) is None:
                    raise Refusal(f"The signal {control.signal[:20]!r} cannot be sent")
                self._feed(events.ContainerSignalled(session.id, number))

    def _end_of(self, session: Container, task: Container) -> End:
        termination = session.termination
        assert termination
        if termination.reason:
            failure = termination.job_end.start_failure if termination.job_end else None
            return End(failure, termination.cause)
        if termination.wait_status is None:
            return End(None, f"The command {describe_exit(None)}")
        code = os.waitstatus_to_exitcode(termination.wait_status)
        code = code if code >= 0 else _SIGNALLED - code
        if code != _SIGNALLED + signal.SIGKILL:
            return End(code)
        if limitation := session.limitation or task.limitation:
            return End(code, f"The command was killed with its task: {limitation.message}")
        if not self._core.takes_containers:
            return End(code, "The command was killed, as its agent is stopping")
        has_ended = task.exited or task.terminating or not (task.pid and is_alive(task.pid))
        return End(code, "The command was killed, as its task has ended" if has_ended else None)


async def _receive(client: Duplex, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await client.receive_message(), type=kind)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The request is not valid: {error}") from None


class _Streams:
    """A command's three pipes, or its terminal. Raises `Refusal` if there is no room for them.

    The supervisor opens the command's ends through /proc, so they stay open until it has started.
    """

    def __init__(self, window: _Window | None) -> None:
        self._is_terminal = window is not None
        self._ours: dict[int, int] = {}
        self._theirs: dict[int, int] = {}
        self._waiters: dict[int, asyncio.Event] = {}
        try:
            self._open(window)
        except OSError as error:
            self.close()
            raise Refusal(f"The agent cannot open the command's streams: {error}") from None
        self.for_command = tuple(
            (f"/proc/{os.getpid()}/fd/{end}", os.fstat(end).st_ino) for end in self._theirs.values()
        )

    def _open(self, window: _Window | None) -> None:
        if window:
            self._ours[STDOUT], terminal = os.openpty()
            self._theirs = dict.fromkeys(exec_protocol.STREAMS, terminal)
            self._ours[STDIN] = os.dup(self._ours[STDOUT])
            self.resize(window)
        else:
            self._theirs[STDIN], self._ours[STDIN] = os.pipe()
            for number in (STDOUT, STDERR):
                self._ours[number], self._theirs[number] = os.pipe()
        for end in self._ours.values():
            os.set_blocking(end, False)

    def resize(self, window: _Window) -> None:
        if self._is_terminal:
            termios.tcsetwinsize(self._ours[STDOUT], window)

    async def pass_input(self, client: Duplex) -> None:
        """Write the client's input to the command, until it ends or the command closes its end."""
        is_within_line = False
        while data := await client.read(STDIN):
            if not await self._write(data):
                client.close_stream(STDIN)
                return
            is_within_line = not data.endswith((b"\n", b"\r"))
        if self._is_terminal:  # Within a line, the first Ctrl-D only hands that over.
            end = termios.tcgetattr(self._ours[STDIN])[6][termios.VEOF]
            await self._write(end * (1 + is_within_line))
        os.close(self._ours.pop(STDIN))

    async def pass_output(self, number: int, client: Duplex, session: Container) -> None:
        """Send one stream, until it ends, or is empty and the command has ended.

        If the client closes it first, so do we, and the command meets a broken pipe.
        """
        if number in self._ours:
            try:
                while data := await self._read(number, session):
                    await client.write(number, data)
            except BrokenPipeError:
                if self._is_terminal:
                    raise Refusal("The terminal has been closed") from None
                os.close(self._ours.pop(number))
        client.write_eof(number)

    def wake(self) -> None:
        """Have those who wait for a descriptor look again."""
        for waiter in self._waiters.values():
            waiter.set()

    def close_theirs(self) -> None:
        """Close the command's ends of the pipes. A terminal is kept, lest it hang up meanwhile."""
        while self._theirs and not self._is_terminal:
            os.close(self._theirs.popitem()[1])

    def close_after(self, session: Container) -> None:
        """Close all, once the command has ended."""
        if session.exited:
            self.close()
        else:
            session.watchers.append(lambda: self.close() if session.exited else None)

    def close(self) -> None:
        for end in {*self._ours.values(), *self._theirs.values()}:
            os.close(end)

    async def _write(self, data: bytes) -> bool:
        """Write all of the data, or return False if the command has closed its end."""
        loop = asyncio.get_running_loop()
        while data:
            try:
                data = data[os.write(self._ours[STDIN], data) :]
            except BlockingIOError:
                await self._ready(STDIN, loop.add_writer, loop.remove_writer)
            except OSError:
                return False
        return True

    async def _read(self, number: int, session: Container) -> bytes:
        loop = asyncio.get_running_loop()
        while True:
            try:
                return os.read(self._ours[number], _SLICE_BYTES)
            except BlockingIOError:
                if session.exited:
                    return b""
                await self._ready(number, loop.add_reader, loop.remove_reader)
            except OSError:  # The terminal was hung up.
                return b""

    async def _ready(
        self, number: int, watch: Callable[..., object], unwatch: Callable[[int], object]
    ) -> None:
        waiter = self._waiters[number] = asyncio.Event()
        watch(self._ours[number], waiter.set)
        try:
            await waiter.wait()
        finally:
            unwatch(self._ours[number])
