"""The agent's end of its supervisor, which is replaced if it is killed.

After an upgrade, a supervisor that speaks an older version keeps the containers that it has. Its
directory is renamed, which it does not notice, and a new one takes its place for all others.
"""

import asyncio
import contextlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from runrig._internal.agent.config import AgentConfig
from runrig._internal.agent.containerizer import leftovers
from runrig._internal.agent.containerizer.supervisor_link import Message, SupervisorLink
from runrig._internal.agent.identity import supervisor_directory
from runrig._internal.base.errors import StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.supervisor.protocol import VERSION

_RESTART_SECONDS = 0.5
_log = Logger(__name__)


@dataclass(slots=True)
class _Process:
    kill: Message | None = None  # The last such order, for the next supervisor.
    input_written: list[asyncio.Future[None]] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class _Supervisor:
    directory: Path
    link: SupervisorLink | None = None
    unsent: list[Message] = field(default_factory=list)

    def send(self, order: Message) -> None:
        if self.link:
            self.link.send(order)
        else:
            self.unsent.append(order)


class Processes:
    """Every start is answered in the end by a report that has a `wait_status`."""

    def __init__(
        self, config: AgentConfig, work_dir: Path, on_report: Callable[[Message], None]
    ) -> None:
        self._config, self._work_dir, self._on_report = config, work_dir, on_report
        self._current = _Supervisor(supervisor_directory(config, work_dir))
        self._former: list[_Supervisor] = []
        self._inherited: dict[str, _Supervisor] = {}  # The former ones' containers, unforgotten.
        self._live: dict[str, _Process] = {}
        self._lease: Message | None = None

    async def open(self, is_wanted: Callable[[str], bool]) -> list[Message]:
        """The latest report on each container. Any process of no wanted container is ended."""
        strict, directory = self._config.strict, self._current.directory
        link = await self._connect(directory, strict)
        if link.version < VERSION:
            self._former.append(_Supervisor(_set_aside(directory), link))
            link = await self._connect(directory, strict)
        self._current.link = link
        known = {former.directory for former in self._former}
        for other in set(directory.parent.glob(f"{directory.name}.former-*")) - known:
            self._former.append(_Supervisor(other, await self._connect(other, strict)))
        for former in self._former:
            assert former.link
            self._inherited |= {report["id"]: former for report in former.link.reports}
            self._dismiss_if_done(former)
        reports = self._greetings(link)
        await self._end_leftovers(reports, is_wanted)
        self._live = {item["id"]: _Process() for item in reports if "wait_status" not in item}
        return reports

    async def run(self) -> None:
        await asyncio.gather(*map(self._follow, (self._current, *self._former)))

    async def close(self, leave_running: bool = False) -> None:
        for supervisor in (self._current, *self._former):
            await _close(supervisor, expect_exit=not leave_running)

    def renew_lease(self, until: float) -> None:
        self._lease = {"lease": until}
        if self._current.link:
            self._current.send(self._lease)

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

    async def sweep(self, container_id: str, sandbox: str) -> None:
        """End what is left of a container whose processes do not fall to the supervisor."""
        await asyncio.to_thread(leftovers.end_those_of, self._work_dir, container_id, sandbox)

    def send(self, order: Message) -> None:
        self._holder_of(order["id"]).send(order)
        if "forget" in order and (former := self._inherited.pop(order["id"], None)):
            self._dismiss_if_done(former)

    def _holder_of(self, container_id: str) -> _Supervisor:
        return self._inherited.get(container_id, self._current)

    def _is_needed(self, supervisor: _Supervisor) -> bool:
        return supervisor is self._current or supervisor in self._inherited.values()

    def _dismiss_if_done(self, former: _Supervisor) -> None:
        if former.link and not self._is_needed(former):
            former.link.hang_up()

    async def _follow(self, supervisor: _Supervisor) -> None:
        while True:
            with contextlib.suppress(EOFError, OSError):
                while supervisor.link:
                    self._report(await supervisor.link.receive())
            await _close(supervisor, expect_exit=True)
            if not self._is_needed(supervisor):
                shutil.rmtree(supervisor.directory, ignore_errors=True)
                return
            _log.error("The supervisor has ended; starting another, which takes over its tasks")
            await self._replace(supervisor)

    async def _connect(self, directory: Path, strict: bool) -> SupervisorLink:
        link, config = SupervisorLink(directory), self._config
        await link.open(strict)
        grace = config.executor_shutdown_grace_period
        link.send({"patience": config.recovery_timeout, "grace": grace})
        return link

    def _greetings(self, current: SupervisorLink) -> list[Message]:
        links = (current, *(former.link for former in self._former if former.link))
        return [report for link in links for report in link.reports]

    async def _end_leftovers(
        self, reports: list[Message], is_wanted: Callable[[str], bool]
    ) -> None:
        running = [item for item in reports if "wait_status" not in item and is_wanted(item["id"])]
        pids = {report["pid"] for report in running}
        sandboxes = [report["job"]["directory"] for report in running if "job" in report]
        names = {report["id"] for report in running}
        await asyncio.to_thread(leftovers.end_all_but, self._work_dir, names, pids, sandboxes)

    async def _replace(self, supervisor: _Supervisor) -> None:
        link = None
        while not link:
            try:
                link = await self._connect(supervisor.directory, strict=False)
            except StartupError as error:
                _log.error("{}", error)
                await asyncio.sleep(_RESTART_SECONDS)
        if supervisor is self._current:  # Otherwise new containers are starting meanwhile.
            if all(former.link or not self._is_needed(former) for former in self._former):
                await self._end_leftovers(self._greetings(link), self._live.__contains__)
            if self._lease:
                link.send(self._lease)
        unsent, supervisor.unsent, supervisor.link = supervisor.unsent, [], link
        waiting = {order["id"] for order in unsent if "program" in order}
        for order in unsent:
            link.send(order)
        reports = {report["id"]: report for report in link.reports}
        for name in sorted(reports.keys() - self._live.keys()):
            link.send({"id": name, "forget": True})
        self._dismiss_if_done(supervisor)
        for name in sorted(self._live.keys() - waiting):
            if self._holder_of(name) is supervisor:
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


async def _close(supervisor: _Supervisor, expect_exit: bool) -> None:
    if link := supervisor.link:
        supervisor.link = None
        await link.close(expect_exit)


def _set_aside(directory: Path) -> Path:
    try:
        return directory.rename(f"{directory}.former-{directory.stat().st_ino}")
    except OSError as error:
        raise StartupError(f"cannot make way for a new supervisor: {error}") from None
