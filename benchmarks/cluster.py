"""The servers under test, and the steps that all workloads share."""

from __future__ import annotations

import asyncio
import math
import shlex
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.framework import Backlog, Framework
from benchmarks.ledger import AGENT_RESOURCES, Job, Ledger
from benchmarks.measure import MasterMemory, Window, now
from benchmarks.processes import Supervisor
from benchmarks.wire import LOOPBACK, Caller, Response, connect, post, post_head

POLL_S = 0.01
SUBSCRIBE_BATCH = 100
AUDIT_TIMEOUT_S = 5.0


class RunFailed(Exception):
    pass


@dataclass(frozen=True)
class Setup:
    master_cmd: str
    emulator_cmd: str
    agent_cmd: str
    allocation_interval: str | None
    scale: float


def operator_call(kind: str) -> bytes:
    return post(post_head("/api/v1"), {"type": kind})


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


class Cluster:
    def __init__(self, setup: Setup, directory: Path) -> None:
        self.ledger = Ledger()
        self.supervisor = Supervisor(directory)
        self.master_memory = MasterMemory(self.supervisor)
        self.doing = "starting"
        self._setup = setup
        self._directory = directory
        self.port = _free_port()

    def scaled(self, count: int, at_least: int = 1) -> int:
        return max(at_least, round(count * self._setup.scale))

    def window(self) -> Window:
        return Window(self.supervisor)

    async def start_master(self) -> None:
        flags = self._server_flags("master", self.port)
        if self._setup.allocation_interval:
            flags.append(f"--allocation_interval={self._setup.allocation_interval}")
        self._start("master", self._setup.master_cmd, flags)
        self.doing = "waiting for the master to answer"
        while not await self._master_is_ready():
            await asyncio.sleep(0.05)

    async def restart_master(self, frameworks: Sequence[Framework]) -> None:
        """Kill it. Those frameworks stay away, which their tasks outlast for ten minutes."""
        self.supervisor.kill("master")
        for framework in frameworks:
            framework.abandon()
        await self.start_master()

    def start_emulator(self, count: int) -> None:
        self._start("emulator", self._setup.emulator_cmd, [f"--count={count}", *self._join_flags()])

    def start_agent(self) -> None:
        flags = self._server_flags("agent", _free_port()) + self._join_flags()
        self._start("agent", self._setup.agent_cmd, flags)

    async def caller(self) -> Caller:
        return await connect(self.port, Caller(self.ledger.fault))

    async def fetch(self, caller: Caller, request: bytes) -> Response:
        response = await caller.fetch(request)
        if response.status != 200:
            raise RunFailed(f"while {self.doing}, the master answered {response}")
        return response

    async def subscribe(
        self,
        name: str,
        count: int,
        *,
        suppressed: bool = False,
        prepare: Callable[[Framework], None] = lambda _: None,
    ) -> list[Framework]:
        """Subscribe frameworks, each in a role of its own."""
        self.doing = f"subscribing {count} {name} frameworks"
        frameworks = [Framework(f"{name}-{number}", self.ledger) for number in range(count)]
        for framework in frameworks:
            prepare(framework)
        for start in range(0, count, SUBSCRIBE_BATCH):
            batch = frameworks[start : start + SUBSCRIBE_BATCH]
            await asyncio.gather(*(f.subscribe(self.port, suppressed=suppressed) for f in batch))
        return frameworks

    async def add_agents(self, count: int) -> None:
        """Start emulated agents and wait until each has been offered to some framework."""
        self.start_emulator(count)
        await self.until(lambda: self.ledger.agents_seen >= count, "every agent to be offered")

    async def run_tasks(
        self, frameworks: Sequence[Framework], job: Job, count: int, per_offer: int
    ) -> None:
        """Split tasks evenly and wait until all are in the expected state and acknowledged."""
        goal = len(self.ledger.tasks) + count
        for number, framework in enumerate(frameworks):
            Backlog(framework, job, len(range(number, count, len(frameworks))), per_offer)
        await self.until(
            lambda: self.ledger.reached >= goal and all(f.idle for f in frameworks),
            f"{count} tasks",
        )

    async def until(
        self, condition: Callable[[], object], what: str, limit_s: float = math.inf
    ) -> bool:
        """Wait for a condition; say whether it came true within the limit."""
        self.doing = f"waiting for {what}"
        deadline = now() + limit_s
        while not condition():
            if now() >= deadline:
                return False
            await asyncio.sleep(POLL_S)
        return True

    async def watch(self) -> None:
        """Sample memory until something goes wrong, and then raise it."""
        while True:
            if report := self.supervisor.exit_report():
                raise RunFailed(report)
            if self.ledger.faults:
                raise RunFailed(f"stopped while {self.doing}")
            self.master_memory.sample_mib()
            await asyncio.sleep(0.5)

    async def audit(self) -> None:
        """Check that every task is where it should be and that the master's books agree."""
        ledger = self.ledger
        await self.until(lambda: ledger.reached == len(ledger.tasks), "the last updates")
        self.doing = "auditing"
        caller = await self.caller()
        deadline = now() + AUDIT_TIMEOUT_S
        while True:
            answer = (await self.fetch(caller, operator_call("GET_AGENTS"))).json()
            if not (problem := ledger.disagreement(answer["get_agents"].get("agents", []))):
                return
            if now() >= deadline:
                raise RunFailed(f"audit: {problem}")
            await asyncio.sleep(0.5)

    async def _master_is_ready(self) -> bool:
        try:
            caller = await connect(self.port, Caller(lambda _: None))
        except OSError:
            return False
        try:
            return (
                await asyncio.wait_for(caller.fetch(operator_call("GET_AGENTS")), 1)
            ).status == 200
        except TimeoutError:
            return False
        finally:
            caller.close()

    def _server_flags(self, name: str, port: int) -> list[str]:
        work_dir = self._directory / name
        return [
            f"--ip={LOOPBACK}",
            f"--hostname={LOOPBACK}",
            f"--port={port}",
            f"--work_dir={work_dir}",
        ]

    def _join_flags(self) -> list[str]:
        return [f"--master={LOOPBACK}:{self.port}", f"--resources={AGENT_RESOURCES}"]

    def _start(self, name: str, prefix: str, flags: list[str]) -> None:
        work_dir = self._directory / name
        work_dir.mkdir(exist_ok=True)
        words = [word.replace("{work_dir}", str(work_dir)) for word in shlex.split(prefix)]
        self.supervisor.start(name, words + flags)
