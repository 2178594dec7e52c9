"""Run the six workloads, and print Runrig's lead over Mesos's better recorded figure."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

BASELINE = json.loads(Path(__file__).with_name("mesos-baseline.json").read_text())
LATECOMERS_WANTED_S = 2.0


class Figure(NamedTuple):
    workload: str
    label: str
    metric: str
    wanted: float
    kind: str = "time"  # Times and rates are scaled by the machine's speed; sizes are not.


FIGURES = (
    Figure("churn", "tasks/s", "tasks_per_s", 2, "rate"),
    Figure("churn", "master CPU per task, ms", "master_cpu_ms_per_task", 3),
    Figure("wake", "REVIVE to offer p50, ms", "revive_to_offer_p50_ms", 50),
    Figure("wake", "REVIVE to offer p99, ms", "revive_to_offer_p99_ms", 30),
    Figure("wake", "idle master, cores", "idle_master_cpu_per_s", 8),
    Figure("wake", "master's peak memory, MiB", "master_peak_rss_mib", 3, "size"),
    Figure("crowd", "master's peak memory, MiB", "master_peak_rss_mib", 3, "size"),
    Figure("crowd", "latecomers served, s", "latecomers_served_s", LATECOMERS_WANTED_S, "bound"),
    Figure("state", "`/state`, ms", "state_ms", 2),
    Figure("state", "GET_STATE, ms", "get_state_ms", 2),
    Figure("state", "worst RECONCILE in `/state`, ms", "state_worst_reconcile_ms", 8),
    Figure("state", "worst RECONCILE in GET_STATE, ms", "get_state_worst_reconcile_ms", 30),
    Figure("state", "master's peak memory, MiB", "master_peak_rss_mib", 2, "size"),
    Figure("register", "10,000 agents offered, s", "all_offered_s", 1),
    Figure("spawn", "ACCEPT to FINISHED p50, ms", "accept_to_finished_p50_ms", 8),
    Figure("spawn", "tasks/s", "tasks_per_s", 12, "rate"),
    Figure("spawn", "memory per running task, MiB", "agent_pss_mib_per_task", 7, "size"),
)


def measure(workload: str) -> dict:
    done = subprocess.run([sys.executable, "-m", "benchmarks", workload], stdout=subprocess.PIPE)
    result = json.loads(done.stdout)
    if not result["ok"]:
        sys.exit(f"{workload} failed: {result['faults']}")
    print(f"{workload}: calibration {result['calibration_cpu_s']:.2f} s", file=sys.stderr)
    return result


def scaled(figure: Figure, result: dict) -> float:
    slowness = result["calibration_cpu_s"] / BASELINE["calibration_cpu_s"]
    factor = {"time": 1 / slowness, "rate": slowness}.get(figure.kind, 1)
    return result["metrics"][figure.metric] * factor


def row(figure: Figure, results: list[dict]) -> list[str]:
    values = [result["metrics"][figure.metric] for result in results]
    if None in values:
        return [figure.workload, figure.label, "starved", "", "", "", "", "**missed**"]
    measured = statistics.median(values)
    if figure.kind == "bound":
        rest, is_met = ["", "starved", "", f"{figure.wanted:g} s"], measured <= figure.wanted
    else:
        ours = statistics.median(scaled(figure, result) for result in results)
        columns = [each[figure.workload][figure.metric] for each in BASELINE["medians"].values()]
        theirs = max(columns) if figure.kind == "rate" else min(columns)
        lead = ours / theirs if figure.kind == "rate" else theirs / max(ours, 1e-9)
        rest = [shown(ours), shown(theirs), f"{shown(lead)}x", f"{figure.wanted:g}x"]
        is_met = lead >= figure.wanted
    return [
        figure.workload,
        figure.label,
        shown(measured),
        *rest,
        "met" if is_met else "**missed**",
    ]


def shown(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def main() -> None:
    workloads = list(dict.fromkeys(figure.workload for figure in FIGURES))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.leads", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--runs", type=int, default=3, help="of each; the median counts")
    args = parser.parse_args()
    results = {name: [measure(name) for _ in range(args.runs)] for name in args.workloads}
    print("| Workload | Figure | Measured | Scaled | Mesos | Lead | Wanted | |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    for figure in FIGURES:
        if figure.workload in results:
            print("|", " | ".join(row(figure, results[figure.workload])), "|")


if __name__ == "__main__":
    main()
