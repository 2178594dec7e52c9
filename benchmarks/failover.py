"""How soon offers resume after the leader's end, and how soon agents return to a restarted master.

python -m benchmarks.failover [--agents 1000] [--session 10] [--runs 3]
"""

import argparse
import contextlib
import getpass
import json
import queue
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from runrig.client import Scheduler
from runrig.wire import mesos
from tests.support.cluster import Cluster
from tests.support.server import RUNRIG
from tests.support.transport import HOST
from tests.support.waiting import FOREVER, eventually
from tests.support.zookeeper import Ensemble, ZooKeeper

TIMEOUT_SECONDS = 120


class Offers:
    """A framework that holds whatever it is offered, and notes who offered it and when."""

    def __init__(self, masters: str) -> None:
        info = mesos.FrameworkInfo(getpass.getuser(), "failover", failover_timeout=FOREVER)
        self._scheduler = Scheduler(info, masters)
        self._arrivals: queue.Queue[tuple[float, str, int]] = queue.Queue()
        self._offered_by: set[str] = set()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def from_a_new_master(self, agents: int) -> tuple[float, float]:
        """When the first offer came, and when one had come for each agent."""
        times, count = [], 0
        while count < agents:
            at, master, offers = self._arrivals.get(timeout=TIMEOUT_SECONDS)
            if master not in self._offered_by:
                times.append(at)
                count += offers
        self._offered_by.add(master)
        return times[0], times[-1]

    def close(self) -> None:
        self._scheduler.close()
        self._thread.join()

    def _run(self) -> None:
        for event in self._scheduler.events():
            if event.subscribed:
                master = event.subscribed.master_info.id
            elif event.offers:
                self._arrivals.put((time.monotonic(), master, len(event.offers.offers)))


@contextlib.contextmanager
def emulated(masters: str, count: int) -> Iterator[None]:
    command = [*RUNRIG, "emulate", f"--master={masters}", f"--count={count}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def failover(cluster: Ensemble, masters: str, how: str, agents: int, runs: int) -> dict:
    """Seconds from the signal."""
    first, last = [], []
    with emulated(masters, agents), contextlib.closing(Offers(masters)) as offers:
        offers.from_a_new_master(agents)
        for _ in range(runs):
            leader, signalled_at = cluster.await_leader(), time.monotonic()
            leader.kill() if how == "killed" else leader.pause()
            first_at, last_at = offers.from_a_new_master(agents)
            first.append(round(first_at - signalled_at, 2))
            last.append(round(last_at - signalled_at, 2))
            leader.kill()
            leader.spawn()
    return {"first_offer_s": first, "every_agent_offered_s": last}


def restart(cluster: Cluster, agents: int, runs: int, down_seconds: float) -> list[float]:
    """Seconds from starting the process again."""
    master, figures = cluster.start_master(allocation_interval="1secs"), []

    def all_are_back() -> bool:
        with contextlib.suppress(OSError, AssertionError):
            return master.get("/metrics/snapshot")["master/slaves_active"] == agents
        return False

    with emulated(f"{HOST}:{master.port}", agents):
        eventually(all_are_back, TIMEOUT_SECONDS)
        for _ in range(runs):
            master.kill()
            time.sleep(down_seconds)
            started_at = time.monotonic()
            master.spawn()
            eventually(all_are_back, TIMEOUT_SECONDS)
            figures.append(round(time.monotonic() - started_at, 2))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.failover", description=__doc__)
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--session", type=float, default=10, help="ZooKeeper's, in seconds")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report = vars(options).copy()
    with contextlib.ExitStack() as stack:

        def directory() -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="runrig-failover-")))

        with contextlib.closing(Cluster(directory())) as cluster:
            # Long enough for the agents to have slowed to their longest pause between attempts.
            report["agents_back_s"] = restart(cluster, options.agents, options.runs, 5)
        zookeeper = stack.enter_context(contextlib.closing(ZooKeeper(directory()))).start()
        flags = {"zk_session_timeout": f"{options.session}secs", "allocation_interval": "1secs"}
        for how, given in (("killed", "zk://"), ("paused", "zk://"), ("paused", "a list")):
            with contextlib.closing(Ensemble(directory(), zookeeper.new_url())) as ensemble:
                ensemble.start_masters(3, **flags)
                masters = ensemble.url if given == "zk://" else ensemble.addresses
                figures = failover(ensemble, masters, how, options.agents, options.runs)
                report[f"leader {how}, found by {given}"] = figures
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
