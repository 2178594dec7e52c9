"""Starts a cluster on this machine, on which two frameworks share one agent by weight."""

import contextlib
import getpass
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from runrig.client import Operator, Scheduler, command_task, scalars, totals
from runrig.wire.mesos import FrameworkInfo, Offer, TaskStatus
from runrig.wire.states import TERMINAL_TASK_STATES

CPUS = 4
WEIGHTS = {"vision": 3, "speech": 1}
TASKS_EACH = 6
COMMAND = "sleep 1"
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
    """The master's address, which `runrig local` prints once its agent has joined."""
    with tempfile.TemporaryDirectory(prefix="runrig-demo-") as folder:
        flags = ["--port=0", f"--work_dir={folder}", f"--resources=cpus:{CPUS};mem:1024"]
        command = [sys.executable, "-m", "runrig", "local", *flags]
        log = Path(folder, "log")
        with (
            log.open("w") as errors,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
        ):
            try:
                if not (address := process.stdout and process.stdout.readline().strip()):
                    sys.exit(f"The cluster did not start:\n{log.read_text()}")
                yield address
            finally:
                process.terminate()


def report_shares(operator: Operator, teams: list[Team], runs: list[Future[None]]) -> None:
    """Print who holds the CPUs whenever the agent is full in a new way."""
    started = time.monotonic()
    shown = [0] * len(teams)
    while not all(run.done() for run in runs):
        if (elapsed := time.monotonic() - started) > PATIENCE_SECONDS:
            sys.exit("The tasks did not end in time.")
        held = {
            name: round(role.allocated["cpus"].value)
            for name, role in operator.accounts().items()
            if role.allocated
        }
        cpus = [held.get(team.role, 0) for team in teams]
        if sum(cpus) == CPUS and cpus != shown:
            bars = (f"{t.role} {'#' * n:.<{CPUS}} {n}" for t, n in zip(teams, cpus, strict=True))
            print(f"  {elapsed:4.1f} s   CPUs allocated:   {'   '.join(bars)}", flush=True)
            shown = cpus
        time.sleep(0.1)


def share(operator: Operator, master: str) -> list[Team]:
    operator.update_weights(WEIGHTS)
    agent_id = operator.agents().agents[0].agent_info.id
    assert agent_id
    operator.deactivate_agent(agent_id)  # So that neither has a head start.
    teams = [Team(role, master) for role in WEIGHTS]
    runs = []
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as schedulers:
        for team in teams:
            schedulers.enter_context(team.scheduler)
            runs.append(threads.submit(team.run))
            team.subscribed.wait(PATIENCE_SECONDS)
            weight = WEIGHTS[team.role]
            print(f"Framework {team.role}, weight {weight}: {TASKS_EACH} tasks of `{COMMAND}`.")
        operator.reactivate_agent(agent_id)
        report_shares(operator, teams, runs)
    for run in runs:
        run.result()  # Raises what the thread raised.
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
