"""Run one workload against a cluster on loopback and print the result."""

from __future__ import annotations

import argparse
import asyncio
import gc
import resource
import shlex
import signal
import sys
import tempfile
from pathlib import Path

import orjson
import uvloop

from benchmarks.cluster import Cluster, RunFailed, Setup
from benchmarks.measure import calibrate, describe_machine, now
from benchmarks.wire import Json
from benchmarks.workloads import WORKLOADS, Workload

RUNRIG = shlex.join([sys.executable, "-m", "runrig"])
MASTER = f"{RUNRIG} master --offer_hold=1hrs"  # Parked frameworks leave offers unanswered.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workload", choices=WORKLOADS)
    add("--master-cmd", default=MASTER, metavar="PREFIX", help="starts the master")
    add(
        "--emulator-cmd",
        default=f"{RUNRIG} emulate",
        metavar="PREFIX",
        help="starts emulated agents",
    )
    add("--agent-cmd", default=f"{RUNRIG} agent", metavar="PREFIX", help="starts a real agent")
    add("--allocation-interval", metavar="DURATION", help="passed to the master, such as 50ms")
    add("--scale", type=float, default=1.0, metavar="X", help="multiplies the workload's counts")
    add("--timeout", type=float, default=300.0, metavar="SECONDS", help="limits the whole run")
    add("--json", type=Path, metavar="FILE", help="also writes the result here")
    args = parser.parse_args()
    if not 0 < args.scale <= 100:
        parser.error("--scale must be above 0 and at most 100")
    return args


async def perform(cluster: Cluster, workload: Workload) -> Json:
    await cluster.start_master()
    outcome = await workload(cluster)
    # Read before the audit, whose own large answer would otherwise set the peak.
    cluster.master_memory.sample_mib()
    outcome["metrics"]["master_peak_rss_mib"] = cluster.master_memory.peak_mib
    await cluster.audit()
    return outcome


async def supervise(cluster: Cluster, workload: Workload, timeout_s: float) -> Json:
    """Perform the workload, giving up on a fault, a dead server, a signal or the timeout."""
    loop = asyncio.get_running_loop()
    fault = cluster.ledger.fault
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.add_signal_handler(number, fault, f"interrupted by {number.name}")
    loop.set_exception_handler(
        lambda _, info: fault(f"{info['message']}: {info.get('exception')!r}")
    )
    jobs = (loop.create_task(perform(cluster, workload)), loop.create_task(cluster.watch()))
    try:
        done, _ = await asyncio.wait(jobs, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        if not done:
            raise RunFailed(f"timed out after {timeout_s:g} s while {cluster.doing}")
        return done.pop().result() or {}
    except (RunFailed, OSError) as error:
        cluster.ledger.faults.append(str(error))
        return {}
    finally:
        for job in jobs:
            job.cancel()


def run(args: argparse.Namespace) -> Json:
    setup = Setup(
        args.master_cmd, args.emulator_cmd, args.agent_cmd, args.allocation_interval, args.scale
    )
    calibration_s = calibrate()
    start = now()
    with tempfile.TemporaryDirectory(
        prefix="runrig-bench-", ignore_cleanup_errors=True
    ) as directory:
        cluster = Cluster(setup, Path(directory))
        try:
            outcome = uvloop.run(supervise(cluster, WORKLOADS[args.workload], args.timeout))
        finally:
            cluster.supervisor.stop()
    ledger = cluster.ledger
    return {
        "workload": args.workload,
        "ok": not ledger.faults,
        "faults": ledger.faults,
        "scale": args.scale,
        "allocation_interval": args.allocation_interval,
        **outcome,
        "totals": {
            "offers": ledger.offers_seen,
            "tasks_launched": len(ledger.tasks),
            "tasks_as_expected": ledger.reached,
            "updates_redelivered": ledger.redelivered,
            "run_s": now() - start,
        },
        "calibration_cpu_s": calibration_s,
        "machine": describe_machine(),
    }


def rounded(value: object) -> object:
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    return round(value, 4) if isinstance(value, float) else value


def main() -> int:
    args = parse_arguments()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.disable()  # Collection pauses would be measured as the master's latency.
    result = run(args)
    text = orjson.dumps(rounded(result), option=orjson.OPT_INDENT_2).decode()
    print(text)
    if args.json:
        args.json.write_text(text + "\n")
    return 0 if result["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
