"""Finding the agent's supervisor, or starting one."""

import asyncio
import contextlib
import marshal
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import runrig
from runrig._internal.base.errors import StartupError
from runrig._internal.supervisor.linux.markers import VARIABLE
from runrig._internal.supervisor.protocol import MODULE, OLDEST_VERSION, SOCKET, VERSION, frame

Message = dict[str, Any]

_PROGRAM = f"import sys; sys.path.append(sys.argv[1]); import {MODULE} as m; m.main()"
_PATIENCE_SECONDS = 30.0


def check_platform() -> None:
    if not Path(f"/proc/self/task/{os.getpid()}/children").exists():
        raise StartupError("the agent needs Linux, with /proc and CONFIG_PROC_CHILDREN")


class SupervisorLink:
    """`reports` has the latest on each container, as of the greeting."""

    reports: list[Message]
    version: int

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._child: subprocess.Popen[bytes] | None = None

    async def open(self, strict: bool) -> None:
        """Raises StartupError."""
        try:
            self._make_directory()
            async with asyncio.timeout(_PATIENCE_SECONDS):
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
        if not OLDEST_VERSION <= greeting["version"] <= VERSION:
            greeting["refusal"] = (
                f"the supervisor in {self._directory} speaks version {greeting['version']} and "
                f"this release {VERSION}; start the release that started it"
            )
        if "refusal" in greeting:
            self._writer.close()
            raise StartupError(greeting["refusal"])
        self.reports, self.version = greeting["containers"], greeting["version"]

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> Message:
        """Raises EOFError or OSError once the supervisor has gone."""
        length = int.from_bytes(await self._reader.readexactly(4))
        message: Message = marshal.loads(await self._reader.readexactly(length))
        return message

    def hang_up(self) -> None:
        """The supervisor obeys all that was sent, and then closes its end."""
        with contextlib.suppress(OSError, RuntimeError):
            self._writer.write_eof()

    async def close(self, expect_exit: bool) -> None:
        if expect_exit:  # Its end of the socket closes as it lets go of us, and then it exits.
            self.hang_up()
            with contextlib.suppress(OSError, RuntimeError, TimeoutError):
                # Not `wait_for`, which can lose a cancellation.
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self._reader.read()
        self._writer.close()
        if self._child and expect_exit:
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._child.wait, _PATIENCE_SECONDS)

    def _make_directory(self) -> None:
        """Whoever reaches the socket can run anything as the agent's user."""
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        if self._directory.lstat().st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
        self._directory.chmod(0o700)

    async def _greeting(self, strict: bool) -> Message:
        with contextlib.suppress(EOFError, ConnectionError, FileNotFoundError):
            return await self._greeting_on(self._dial())
        return await self._greeting_on(self._spawn(strict))

    async def _greeting_on(self, connection: socket.socket) -> Message:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=connection)
        try:
            return await self.receive()
        except BaseException:
            self._writer.close()
            raise

    def _dial(self) -> socket.socket:
        with contextlib.ExitStack() as stack:
            directory = os.open(self._directory, os.O_PATH)
            stack.callback(os.close, directory)
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(f"/proc/self/fd/{directory}/{SOCKET}")  # A socket's path is short.
            return connection.dup()

    def _spawn(self, strict: bool) -> socket.socket:
        python = [sys.executable, "-I", "-S", "-X", "utf8", "-c", _PROGRAM]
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
