"""python -m benchmarks.soak --minutes 20"""

import argparse
import contextlib
import json
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.soak.injector import FaultInjector
from benchmarks.soak.jobs import Submitter
from benchmarks.soak.processes import Memory, strays
from benchmarks.soak.tasks import Launcher
from tests.support.zookeeper import Ensemble, ZooKeeper

RESOURCES = "cpus:4;mem:2048;disk:1024"
SESSION = "3secs"
SETTLING_SECONDS = 120


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    root = Path(tempfile.mkdtemp(prefix="runrig-soak-"))
    print(f"Seed {options.seed}. The logs are in {root}, and stay after a fault.", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        zookeeper = stack.enter_context(contextlib.closing(ZooKeeper(root))).start()
        cluster = stack.enter_context(contextlib.closing(Ensemble(root, zookeeper.new_url())))
        cluster.start_masters(3, zk_session_timeout=SESSION, allocation_interval="1secs")
        for masters in (cluster.url, cluster.url, cluster.addresses):
            cluster.start_agent(RESOURCES, master=masters)
        report = _soak(cluster, zookeeper, options.minutes * 60, options.seed)
    print(json.dumps({"minutes": options.minutes, "seed": options.seed, **report}, indent=2))
    if not report["faults"]:
        shutil.rmtree(root)
    return 1 if report["faults"] else 0


def _soak(cluster: Ensemble, zookeeper: ZooKeeper, seconds: float, seed: int) -> dict:
    injector = FaultInjector(cluster, zookeeper, random.Random(seed))
    memory = Memory(injector.spared())
    with (
        contextlib.closing(Launcher(cluster, random.Random(seed))) as launcher,
        contextlib.closing(Submitter(cluster, random.Random(seed))) as submitter,
    ):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            injector.strike()
            memory.sample()
        deadline = time.monotonic() + SETTLING_SECONDS
        faults = launcher.settle(deadline) + submitter.settle(deadline)
        faults += launcher.audit(injector.supervisor_kills) + injector.audit()
        faults += strays(cluster, deadline) + memory.audit()
    return {
        "strikes": dict(injector.counts),
        "framework_tasks": launcher.counts(),
        "queue_tasks": dict(submitter.counts),
        "memory_mib": memory.summary(),
        "faults": faults,
    }


if __name__ == "__main__":
    sys.exit(main())
