"""What isolation adds to a task's start: `python -m benchmarks.containers`, as root.

Each figure is the time from ACCEPT to a status at the scheduler, for `true`, one task at a time.
The cases take turns, so that all meet the same load.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from tests.containers.registry import Registry, busybox
from tests.containers.rig import in_docker, in_image
from tests.support.cluster import Cluster
from tests.support.framework import Framework

STATES = ("TASK_RUNNING", "TASK_FINISHED")


def milliseconds_of_one_task(framework: Framework, container: dict | None) -> list[float]:
    offer = framework.offer(cpus=1, mem=64)
    fields = {"container": container} if container else {}
    began, times = time.perf_counter(), []
    task = framework.launch("true", offer=offer, **fields)
    for state in STATES:
        framework.status(task, state)
        times.append(1000 * (time.perf_counter() - began))
    return times


def started(stack: contextlib.ExitStack, **agent_flags: str) -> Framework:
    directory = stack.enter_context(tempfile.TemporaryDirectory())
    cluster = stack.enter_context(contextlib.closing(Cluster(directory)))
    cluster.start_master()
    cluster.start_agent(**agent_flags)
    return cluster.framework()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100, help="how many of each case")
    count = parser.parse_args().tasks
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        image = stack.enter_context(contextlib.closing(Registry(directory))).push("base", busybox())
        bare, limited = started(stack, launcher="posix"), started(stack)
        cases = {
            "plain, no cgroups": (bare, None),
            "plain, cgroups": (limited, None),
            "cached image": (limited, in_image(image)),
            "cached image, DOCKER": (limited, in_docker(image)),
        }
        rounds = [
            [milliseconds_of_one_task(*case) for case in cases.values()] for _ in range(count + 1)
        ]
    print(f"{'median, ms':24}{'running':>10}{'finished':>10}")
    for name, times in zip(cases, zip(*rounds[1:], strict=True), strict=True):
        medians = map(statistics.median, zip(*times, strict=True))
        print(f"{name:24}" + "".join(f"{median:10.1f}" for median in medians))


if __name__ == "__main__":
    main()
