"""Running the site's own test of the machine, `--health_check_command`."""

import asyncio
import contextlib
import signal
from collections.abc import Callable
from typing import NoReturn

from runrig._internal.base.logs import Logger
from runrig._internal.base.units import duration_text
from runrig._internal.supervisor.linux.processes import send_signal

_KEPT_BYTES = 4096
_log = Logger(__name__)


class HealthCheck:
    """Runs the command again and again, and keeps in `failure` why it last failed.

    The machine counts as unhealthy until the command has passed once.
    """

    def __init__(self, command: str, interval: float, timeout: float) -> None:
        self._command, self._interval, self._timeout = command, interval, timeout
        self.failure: str | None = "its health check has not finished yet"
        self.on_change: Callable[[], None] = lambda: None

    async def run(self) -> NoReturn:
        while True:
            if (failure := await self._check()) != self.failure:
                if failure:
                    _log.warning("This agent takes no new task: {!r}", failure)
                else:
                    _log.info("The health check passes")
                self.failure = failure
                self.on_change()
            await asyncio.sleep(self._interval)

    async def _check(self) -> str | None:
        """Run the command once. Return why it failed, or None if it passed."""
        loop = asyncio.get_running_loop()
        try:
            transport, output = await loop.subprocess_shell(
                _OutputTail,
                self._command,
                stdin=asyncio.subprocess.DEVNULL,
                stderr=asyncio.subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return f"its health check cannot start: {error.strerror}"
        try:
            async with asyncio.timeout(self._timeout):
                await output.exited.wait()
        except TimeoutError:
            return f"its health check did not end within {duration_text(self._timeout)}"
        finally:
            send_signal(-transport.get_pid(), signal.SIGKILL)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(output.ended.wait(), 1)
            with contextlib.suppress(OSError):  # As when it runs under sudo.
                transport.close()
        if not (code := transport.get_returncode()):
            return None
        last_line = output.tail.decode(errors="replace").strip().rpartition("\n")[2]
        return f"its health check failed: {last_line or f'it exited with {code}'}"


class _OutputTail(asyncio.SubprocessProtocol):
    """Keeps the end of a command's output. `ended` is set when its pipe has closed."""

    def __init__(self) -> None:
        self.tail = b""
        self.exited, self.ended = asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.tail = (self.tail + data)[-_KEPT_BYTES:]

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self.ended.set()

    def process_exited(self) -> None:
        self.exited.set()
