"""The agent's end of its supervisor, which is replaced if it is killed."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from runrig._agent.config import AgentConfig
from runrig._agent.leftovers import end_leftovers, sandbox_roots
from runrig._agent.supervisor_link import Message, SupervisorLink
from runrig._errors import StartupError

_RESTART_SECONDS = 0.5
_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Process:
    kill: Message | None = None  # The last such order, for the next supervisor.
    input_written: list[asyncio.Future[None]] = field(default_factory=list)


class Processes:
    """Every start is answered in the end by a report that has a `wait_status`."""

    def __init__(
        self, config: AgentConfig, work_dir: Path, on_report: Callable[[Message], None]
    ) -> None:
        self._config, self._work_dir, self._on_report = config, work_dir, on_report
        self._link: SupervisorLink | None = None
        self._unsent: list[Message] = []
        self._live: dict[str, _Process] = {}

    async def open(self, is_wanted: Callable[[str], bool]) -> list[Message]:
        """The latest report on each container. Any process of no wanted container is ended."""
        link = await self._connect(self._config.strict, is_wanted)
        self._live = {item["id"]: _Process() for item in link.reports if "wait_status" not in item}
        self._link = link
        return link.reports

    async def run(self) -> None:
        while True:
            with contextlib.suppress(EOFError, OSError):
                while self._link:
                    self._report(await self._link.receive())
            _log.error("The supervisor has ended; starting another, which takes over its tasks")
            await self.close()
            await self._replace_supervisor()

    async def close(self, leave_running: bool = False) -> None:
        if link := self._link:
            self._link = None
            await link.close(expect_exit=not leave_running)

    def start(self, order: Message) -> None:
        self._live[order["id"]] = _Process()
        self.send(order)

    def kill(self, container_id: str, force: bool) -> None:
        if process := self._live.get(container_id):
            process.kill = {"id": container_id, "force": force}
            self.send(process.kill)

    async def write(self, container_id: str, data: bytes) -> None:
        """To its standard input. No data ends that."""
        if process := self._live.get(container_id):
            process.input_written.append(written := asyncio.get_running_loop().create_future())
            self.send({"id": container_id, "input": data})
            await written

    def send(self, order: Message) -> None:
        if self._link:
            self._link.send(order)
        else:
            self._unsent.append(order)

    async def _connect(self, strict: bool, is_wanted: Callable[[str], bool]) -> SupervisorLink:
        config = self._config
        link = SupervisorLink(config.supervisor_directory(self._work_dir))
        await link.open(strict)
        grace = config.executor_shutdown_grace_period
        link.send({"patience": config.recovery_timeout, "grace": grace})
        running = [report for report in link.reports if "wait_status" not in report]
        spared = {report["pid"] for report in running if is_wanted(report["id"])}
        if roots := sandbox_roots(self._work_dir):
            await asyncio.to_thread(end_leftovers, roots, spared)
        return link

    async def _replace_supervisor(self) -> None:
        while not self._link:
            try:
                self._link = await self._connect(False, self._live.__contains__)
            except StartupError as error:
                _log.error("%s", error)
                await asyncio.sleep(_RESTART_SECONDS)
        unsent, self._unsent = self._unsent, []
        waiting = {order["id"] for order in unsent if "program" in order}
        for order in unsent:
            self.send(order)
        reports = {report["id"]: report for report in self._link.reports}
        for name in sorted(reports.keys() - self._live.keys()):
            self.send({"id": name, "forget": True})
        for name in sorted(self._live.keys() - waiting):
            self._report({"id": name, "consumed": True})
            self._report(reports.get(name, {"id": name, "wait_status": None}))
            if (process := self._live.get(name)) and process.kill:
                self.send(process.kill)

    def _report(self, report: Message) -> None:
        if (process := self._live.get(report["id"])) is None:
            return
        if "consumed" in report or "wait_status" in report:
            while process.input_written:
                if not (written := process.input_written.pop()).done():
                    written.set_result(None)
        if "wait_status" in report:
            del self._live[report["id"]]
        if "consumed" not in report:
            self._on_report(report)
