"""The agent's end of its supervisor."""

import asyncio
import contextlib
import logging
import marshal
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runrig.agent import supervisor
from runrig.agent.core import events
from runrig.agent.core.effects import SignalGroup, SignalProcess, StartProcess
from runrig.agent.leftovers import end_leftovers
from runrig.agent.users import Account
from runrig.errors import StartupError

_RESTART_SECONDS = 0.5
_log = logging.getLogger(__name__)


def check_platform() -> None:
    if not Path(f"/proc/self/task/{os.getpid()}/children").exists():
        raise StartupError("the agent needs Linux, with /proc and CONFIG_PROC_CHILDREN")


class Processes:
    """Every start is answered with `ProcessNotStarted`, or in the end with `ProcessEnded`."""

    def __init__(self, sandboxes: Path, on_event: Callable[[events.Event], None]) -> None:
        self._sandboxes = sandboxes
        self._on_event = on_event
        self._pids: dict[str, int | None] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._unsent: list[bytes] = []

    def start(self, effect: StartProcess, account: Account | None) -> None:
        self._pids[effect.container_id] = None
        order = {
            "id": effect.container_id,
            "directory": effect.sandbox.directory,
            "account": tuple(account) if account else None,
            "program": effect.program,
            "arguments": effect.arguments,
            "environment": effect.environment,
        }
        self._send(order)

    def signal(self, effect: SignalProcess) -> None:
        self._send({"id": effect.container_id, "force": effect.force})

    def signal_group(self, effect: SignalGroup) -> None:
        self._send({"id": effect.container_id, "signal": effect.number})

    async def run(self) -> None:
        """Keep a supervisor running. Once this is cancelled, so is all that it started."""
        while True:
            try:
                await self._run_supervisor()
            except OSError as error:
                _log.error("Cannot use the supervisor: %s", error)
            _log.error("The supervisor has ended; ending its tasks and starting another")
            lost, self._pids, self._unsent = self._pids, {}, []
            await asyncio.to_thread(end_leftovers, self._sandboxes, filter(None, lost.values()))
            for container_id in lost:
                self._on_event(events.ProcessEnded(container_id, None))
            await asyncio.sleep(_RESTART_SECONDS)

    async def _run_supervisor(self) -> None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                argv = [sys.executable, "-I", "-S", "-X", "utf8", supervisor.__file__]
                process = subprocess.Popen(
                    argv,
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    cwd="/",
                    start_new_session=True,
                )
            try:
                await self._converse(ours.dup())
            finally:
                with contextlib.suppress(OSError):
                    ours.shutdown(socket.SHUT_RDWR)
                await asyncio.to_thread(process.wait)

    async def _converse(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        try:
            self._writer = writer
            writer.write(b"".join(self._unsent))
            self._unsent.clear()
            with contextlib.suppress(asyncio.IncompleteReadError):
                while True:
                    length = int.from_bytes(await reader.readexactly(4))
                    self._on_report(marshal.loads(await reader.readexactly(length)))
        finally:
            self._writer = None
            writer.close()

    def _send(self, order: dict[str, Any]) -> None:
        frame = supervisor.frame(order)
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame)
        else:
            self._unsent.append(frame)

    def _on_report(self, report: dict[str, Any]) -> None:
        container_id = report["id"]
        if "pid" in report:
            self._pids[container_id] = report["pid"]
            self._on_event(events.ProcessStarted(container_id, report["pid"]))
            return
        del self._pids[container_id]
        if report["failure"]:
            self._on_event(events.ProcessNotStarted(container_id, report["failure"]))
        else:
            self._on_event(events.ProcessEnded(container_id, report["wait_status"]))
