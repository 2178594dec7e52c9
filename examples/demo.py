"""Starts a cluster on this machine, on which two frameworks share one agent by weight."""

import contextlib
import getpass
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runrig.client import Operator, Scheduler, Unreachable, command_task, scalars, totals
from runrig.wire.mesos import FrameworkInfo, Offer, TaskStatus
from runrig.wire.states import TERMINAL_TASK_STATES

CPUS = 4
WEIGHTS = {"vision": 3, "speech": 1}
TASKS_EACH = 9
COMMAND = "sleep 0.6"
PATIENCE_SECONDS = 60


class Team:
    """A framework that takes one CPU from each offer, until all its tasks are launched."""

    def __init__(self, role: str, master: str) -> None:
        self.role = role
        self.launched = 0
        self.ended: list[TaskStatus] = []
        self.subscribed = threading.Event()
        info = FrameworkInfo(getpass.getuser(), role, role=role)
        self.scheduler = Scheduler(info, master, reconnect_timeout=0)

    def run(self) -> None:
        for event in self.scheduler.events():
            self.subscribed.set()
            for offer in event.offers.offers if event.offers else ():
                self._answer(offer)
            if event.update and event.update.status.state in TERMINAL_TASK_STATES:
                self.ended.append(event.update.status)
                if len(self.ended) == TASKS_EACH:
                    self.scheduler.teardown()

    def _answer(self, offer: Offer) -> None:
        free = totals(offer.resources)
        if self.launched == TASKS_EACH or free["cpus"] < 1 or free["mem"] < 64:
            self.scheduler.decline(offer)
            return
        self.launched += 1
        if self.launched == TASKS_EACH:
            self.scheduler.suppress()
        name, size = f"{self.role}-{self.launched}", scalars(cpus=1, mem=64)
        task = command_task(offer, name, COMMAND, resources=size)
        self.scheduler.launch(offer, [task], refuse_seconds=0)


@contextlib.contextmanager
def local_cluster() -> Iterator[str]:
    """The master's address, once its agent has joined."""
    with tempfile.TemporaryDirectory(prefix="runrig-demo-") as folder, socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))  # Keeps a free port from everyone but the master.
        port = holder.getsockname()[1]
        flags = [f"--port={port}", f"--work_dir={folder}", f"--resources=cpus:{CPUS};mem:1024"]
        log = Path(folder, "log")
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "runrig", "local", *flags], stdout=output, stderr=output
            )
        try:
            if not wait_for_agent(f"127.0.0.1:{port}", process):
                sys.exit(f"The cluster did not start:\n{log.read_text()}")
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()
            process.wait()


def wait_for_agent(master: str, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    with Operator(master) as operator:
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(Unreachable):
                if operator.agents().agents:
                    return True
            time.sleep(0.05)
    return False


def report_shares(operator: Operator, teams: list[Team]) -> None:
    """Print who holds the CPUs whenever that has changed and held for a moment."""
    started = time.monotonic()
    previous = shown = [0] * len(teams)
    while any(len(team.ended) < TASKS_EACH for team in teams):
        if (elapsed := time.monotonic() - started) > PATIENCE_SECONDS:
            sys.exit("The tasks did not end in time.")
        accounts = operator.accounts()
        held = [accounts[team.role].allocated or {} for team in teams]
        cpus = [round(each["cpus"].value) if "cpus" in each else 0 for each in held]
        if cpus == previous != shown and any(cpus):
            bars = (f"{t.role} {'#' * n:.<{CPUS}} {n}" for t, n in zip(teams, cpus, strict=True))
            print(f"  {elapsed:4.1f} s   CPUs allocated:   {'   '.join(bars)}", flush=True)
            shown = cpus
        previous = cpus
        time.sleep(0.1)


def share(operator: Operator, master: str) -> list[Team]:
    operator.update_weights(WEIGHTS)
    agent_id = operator.agents().agents[0].agent_info.id
    assert agent_id
    operator.deactivate_agent(agent_id)  # So that neither has a head start.
    teams = [Team(role, master) for role in WEIGHTS]
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as schedulers:
        for team in teams:
            schedulers.enter_context(team.scheduler)
            threads.submit(team.run)
            team.subscribed.wait(PATIENCE_SECONDS)
            weight = WEIGHTS[team.role]
            print(f"Framework {team.role}, weight {weight}: {TASKS_EACH} tasks of `{COMMAND}`.")
        operator.reactivate_agent(agent_id)
        report_shares(operator, teams)
    return teams


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up then too.
    with local_cluster() as master, Operator(master) as operator:
        print(f"Started a master at {master}, and an agent with {CPUS} CPUs.")
        teams = share(operator, master)
    failed = [status for team in teams for status in team.ended if status.state != "TASK_FINISHED"]
    for status in failed:
        print(f"{status.task_id.value} ended as {status.state}: {status.message}")
    finished = sum(len(team.ended) for team in teams) - len(failed)
    print(f"{finished} of {len(teams) * TASKS_EACH} tasks finished. The cluster has been removed.")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
