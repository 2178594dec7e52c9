"""The agent's one client of its supervisor: finding or starting it, and replacing it.

Usually there is one supervisor. If it is killed, the client starts another in the same directory,
which adopts the containers from the journal. Orders wait meanwhile, and then each container's state
is reported afresh, so the containerizer sees no gap.

After an upgrade, a supervisor that speaks an older version keeps the containers that it has. Its
directory is renamed, which it does not notice, and a new one takes its place for all others. The
former one is dismissed when its last container has been forgotten.
"""

import asyncio
import contextlib
import marshal
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

import runrig
from runrig._internal.agent.config import AgentConfig
from runrig._internal.agent.containerizer import leftovers, protocol_v1
from runrig._internal.agent.identity import supervisor_directory
from runrig._internal.base.errors import StartupError
from runrig._internal.base.framing import frame, read_frame
from runrig._internal.base.logs import Logger
from runrig._internal.supervisor import messages, protocol
from runrig._internal.supervisor.linux.markers import VARIABLE

PROGRAM = f"import sys; sys.path.append(sys.argv[1]); import {protocol.MODULE} as m; m.main()"
_TIMEOUT_SECONDS = 30.0
_RESTART_SECONDS = 0.5
_log = Logger(__name__)


def check_platform() -> None:
    """Raise StartupError unless a supervisor could find the children of a process here."""
    if not Path(f"/proc/self/task/{os.getpid()}/children").exists():
        raise StartupError("the agent needs Linux, with /proc and CONFIG_PROC_CHILDREN")


@dataclass(slots=True, eq=False)
class _Supervisor:
    """A supervisor's directory, whichever process runs there. While none does, orders wait."""

    directory: Path
    connection: "_Connection | None" = None
    unsent: list[messages.Order] = field(default_factory=list)

    def send(self, order: messages.Order) -> None:
        if self.connection:
            self.connection.send(order)
        else:
            self.unsent.append(order)

    async def disconnect(self, expect_exit: bool) -> None:
        if connection := self.connection:
            self.connection = None
            await connection.close(expect_exit)


class SupervisorClient:
    """Sends each order to the supervisor that has its container, and passes on all reports.

    It keeps no record of containers. `supervised` returns the ids of those whose end is awaited,
    and `on_adopted` is told of each such that a new supervisor has taken over.
    """

    def __init__(
        self,
        config: AgentConfig,
        work_dir: Path,
        supervised: Callable[[], set[str]],
        on_report: Callable[[messages.Report], None],
        on_adopted: Callable[[str], None],
    ) -> None:
        self._config, self._work_dir = config, work_dir
        self._supervised, self._on_report, self._on_adopted = supervised, on_report, on_adopted
        self._current = _Supervisor(supervisor_directory(config, work_dir))
        self._former: list[_Supervisor] = []
        self._inherited: dict[str, _Supervisor] = {}  # The former ones' containers, unforgotten.
        self._lease: messages.RenewLease | None = None

    async def open(self, wanted: Collection[str]) -> list[messages.Hello]:
        """Connect to every supervisor, and return what each has. Raises StartupError.

        Any process that belongs to no `wanted` container is killed.
        """
        strict, directory = self._config.strict, self._current.directory
        connection = await self._connect(directory, strict)
        if connection.hello.version < protocol.VERSION:
            self._former.append(_Supervisor(_set_aside(directory), connection))
            connection = await self._connect(directory, strict)
        self._current.connection = connection
        known = {former.directory for former in self._former}
        for other in set(directory.parent.glob(f"{directory.name}.former-*")) - known:
            self._former.append(_Supervisor(other, await self._connect(other, strict)))
        for former in self._former:
            assert former.connection
            self._inherited |= dict.fromkeys(container_ids(former.connection.hello), former)
            self._dismiss_if_done(former)
        hellos = self._hellos(connection)
        await self._end_leftovers(hellos, wanted)
        return hellos

    async def run(self) -> None:
        """Pass on reports, and replace a supervisor that ends, until cancelled."""
        await asyncio.gather(*map(self._follow, (self._current, *self._former)))

    async def close(self, leave_running: bool) -> None:
        """Disconnect. Unless containers are left running, wait for the supervisors to exit."""
        for supervisor in (self._current, *self._former):
            await supervisor.disconnect(expect_exit=not leave_running)

    def start(self, order: messages.StartContainer) -> None:
        if order.id in self._inherited:  # An operator has used an ended container's id again.
            self.forget(order.id)
        self._current.send(order)

    def send(self, order: messages.ContainerOrder) -> None:
        self._holder_of(order.id).send(order)

    def forget(self, container_id: str) -> None:
        self._holder_of(container_id).send(messages.ForgetContainer(container_id))
        if former := self._inherited.pop(container_id, None):
            self._dismiss_if_done(former)

    def renew_lease(self, until: float) -> None:
        self._lease = messages.RenewLease(until)
        if self._current.connection:  # Otherwise `_replace` sends the latest.
            self._current.send(self._lease)

    def _holder_of(self, container_id: str) -> _Supervisor:
        return self._inherited.get(container_id, self._current)

    def _is_needed(self, supervisor: _Supervisor) -> bool:
        return supervisor is self._current or supervisor in self._inherited.values()

    def _dismiss_if_done(self, former: _Supervisor) -> None:
        if former.connection and not self._is_needed(former):
            former.connection.hang_up()

    async def _follow(self, supervisor: _Supervisor) -> None:
        while True:
            with contextlib.suppress(EOFError, OSError):
                while supervisor.connection:
                    self._on_report(await supervisor.connection.receive())
            await supervisor.disconnect(expect_exit=True)
            if not self._is_needed(supervisor):
                shutil.rmtree(supervisor.directory, ignore_errors=True)
                return
            _log.error("The supervisor has ended; starting another, which takes over its tasks")
            await self._replace(supervisor)

    async def _connect(self, directory: Path, strict: bool) -> "_Connection":
        connection, config = _Connection(directory), self._config
        await connection.open(strict)
        grace = config.executor_shutdown_grace_period
        connection.send(messages.Configure(config.recovery_timeout, grace))
        return connection

    def _hellos(self, current: "_Connection") -> list[messages.Hello]:
        others = (former.connection.hello for former in self._former if former.connection)
        return [current.hello, *others]

    async def _end_leftovers(self, hellos: list[messages.Hello], wanted: Collection[str]) -> None:
        kept = [item for hello in hellos for item in hello.running if item.id in wanted]
        ids, pids = {item.id for item in kept}, {item.pid for item in kept}
        sandboxes = [item.job_sandbox for item in kept if item.job_sandbox]
        await asyncio.to_thread(leftovers.end_all_but, self._work_dir, ids, pids, sandboxes)

    async def _replace(self, supervisor: _Supervisor) -> None:
        """Start a new supervisor in a dead one's directory, and catch up with it."""
        connection = None
        while not connection:
            try:
                connection = await self._connect(supervisor.directory, strict=False)
            except StartupError as error:
                _log.error("{}", error)
                await asyncio.sleep(_RESTART_SECONDS)
        if supervisor is self._current:  # Otherwise new containers are starting meanwhile.
            if all(former.connection or not self._is_needed(former) for former in self._former):
                await self._end_leftovers(self._hellos(connection), self._supervised())
            if self._lease:
                connection.send(self._lease)
        unsent, supervisor.unsent, supervisor.connection = supervisor.unsent, [], connection
        for order in unsent:
            connection.send(order)
        supervised = self._supervised()
        for container_id in sorted(container_ids(connection.hello) - supervised):
            connection.send(messages.ForgetContainer(container_id))
        self._dismiss_if_done(supervisor)
        just_sent = {order.id for order in unsent if isinstance(order, messages.StartContainer)}
        held = [each for each in supervised - just_sent if self._holder_of(each) is supervisor]
        self._report_afresh(connection.hello, sorted(held))

    def _report_afresh(self, hello: messages.Hello, ids: list[str]) -> None:
        """Report these containers as a new supervisor has them. One that it lacks has ended."""
        running = {item.id: item for item in hello.running}
        ended = {item.id: item for item in hello.ended}
        for container_id in ids:
            if item := running.get(container_id):
                for report in reports_on(item):
                    self._on_report(report)
                self._on_adopted(container_id)
            else:
                lost = messages.ContainerEnded(container_id, wait_status=None)
                self._on_report(ended.get(container_id, lost))


def container_ids(hello: messages.Hello) -> set[str]:
    """Return the ids of all containers that a supervisor has, running or ended."""
    return {item.id for item in hello.running} | {item.id for item in hello.ended}


def reports_on(container: messages.RunningContainer) -> list[messages.Report]:
    """Return the reports that would have told of a running container's present state."""
    reports: list[messages.Report] = []
    if not container.is_starting:
        reports.append(messages.ContainerStarted(container.id, container.pid))
    if container.paused_at:
        reports.append(messages.ContainerPaused(container.id, container.paused_at))
    return reports


def _set_aside(directory: Path) -> Path:
    try:
        return directory.rename(f"{directory}.former-{directory.stat().st_ino}")
    except OSError as error:
        raise StartupError(f"cannot make way for a new supervisor: {error}") from None


class _Connection:
    """The socket to one supervisor process, in whichever version that speaks."""

    hello: messages.Hello

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._child: subprocess.Popen[bytes] | None = None

    async def open(self, strict: bool) -> None:
        """Connect to the directory's supervisor, or start one. Raises StartupError."""
        try:
            self._make_directory()
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                greeting = await self._greeting(strict)
        except TimeoutError:
            raise StartupError(
                f"the supervisor that holds {self._directory}/lock does not answer; "
                "resume it, or kill it: its tasks run on"
            ) from None
        except EOFError:
            raise StartupError(
                f"the supervisor ended as it started; {self._directory}/log may say why"
            ) from None
        except OSError as error:
            raise StartupError(
                f"cannot run a supervisor in {self._directory}: {error}; check --runtime_dir"
            ) from None
        first = self._decode_greeting(greeting)
        if isinstance(first, messages.StartupRefused):
            self._writer.close()
            raise StartupError(first.reason)
        self.hello = first

    def send(self, order: messages.Order) -> None:
        is_v1 = self.hello.version == protocol_v1.VERSION
        payload = protocol_v1.encode(order) if is_v1 else protocol.encode(order)
        if payload and not self._writer.is_closing():
            self._writer.write(frame(payload))

    async def receive(self) -> messages.Report:
        """Return the next report. Raises EOFError or OSError once the supervisor has gone."""
        payload = await read_frame(self._reader)
        if self.hello.version == protocol_v1.VERSION:
            return protocol_v1.decode_report(payload)
        report: messages.Report = protocol.decode(payload)
        return report

    def hang_up(self) -> None:
        """Send no more. The supervisor handles what was sent, and then closes its end."""
        with contextlib.suppress(OSError, RuntimeError):
            self._writer.write_eof()

    async def close(self, expect_exit: bool) -> None:
        if expect_exit:  # Its end of the socket closes as it lets go of us, and then it exits.
            self.hang_up()
            with contextlib.suppress(OSError, RuntimeError, TimeoutError):
                # Not `wait_for`, which can lose a cancellation.
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    await self._reader.read()
        self._writer.close()
        if self._child and expect_exit:
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._child.wait, _TIMEOUT_SECONDS)

    def _decode_greeting(self, payload: bytes) -> messages.Hello | messages.StartupRefused:
        version = marshal.loads(payload)["version"]
        if version == protocol_v1.VERSION:
            return protocol_v1.decode_hello(payload)
        if version != protocol.VERSION:
            return messages.StartupRefused(
                version,
                f"the supervisor in {self._directory} speaks version {version} and "
                f"this release {protocol.VERSION}; start the release that started it",
            )
        first: messages.Hello | messages.StartupRefused = protocol.decode(payload)
        return first

    def _make_directory(self) -> None:
        """Make the directory private: whoever reaches the socket can run anything as our user."""
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        if self._directory.lstat().st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
        self._directory.chmod(0o700)

    async def _greeting(self, strict: bool) -> bytes:
        """Return the first payload of the supervisor that runs there, or else of a new one."""
        with contextlib.suppress(EOFError, ConnectionError, FileNotFoundError):
            return await self._greeting_on(self._dial())
        return await self._greeting_on(self._spawn(strict))

    async def _greeting_on(self, connection: socket.socket) -> bytes:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=connection)
        try:
            return await read_frame(self._reader)
        except BaseException:
            self._writer.close()
            raise

    def _dial(self) -> socket.socket:
        with contextlib.ExitStack() as stack:
            directory = os.open(self._directory, os.O_PATH)
            stack.callback(os.close, directory)
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            # By way of a descriptor, since a socket's path must be short.
            connection.connect(f"/proc/self/fd/{directory}/{protocol.SOCKET}")
            return connection.dup()

    def _spawn(self, strict: bool) -> socket.socket:
        """Start a supervisor, and return the socket to it."""
        python = [sys.executable, "-I", "-S", "-X", "utf8", "-c", PROGRAM]
        environment = {**os.environ, "LD_BIND_NOW": "1"}  # Or each child looks up the same symbols.
        # If a task started this agent, the supervisor would pass for that task's orphan.
        environment.pop(VARIABLE, None)
        ours, theirs = socket.socketpair()
        with ours, theirs, open(self._directory / "log", "ab") as log:
            self._child = subprocess.Popen(
                [*python, str(Path(runrig.__file__).parents[1]), "strict" if strict else "lenient"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=log,
                cwd=self._directory,
                env=environment,
                start_new_session=True,
            )
            return ours.dup()
