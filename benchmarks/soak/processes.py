"""Which of the cluster's processes exist, and how large they are."""

import contextlib
import statistics
import time
from collections.abc import Iterator

import psutil

from tests.support.cluster import MARKS, Cluster
from tests.support.server import Server

ALLOWED_GROWTH = 1.10
LEAST_SAMPLES = 40  # A shorter run is all warming up.


def is_queue(process: psutil.Process) -> bool:
    return "runrig._internal.queue" in process.cmdline()


def supervisor_of(agent: Server) -> psutil.Process | None:
    """The oldest, because what it forks looks the same for a moment."""
    found = []
    for process in _processes(agent.cluster):
        with contextlib.suppress(psutil.Error):
            if process.cwd() == str(agent.work_dir / "meta" / "supervisor"):
                found.append((process.create_time(), process.pid, process))
    return min(found)[2] if found else None


def strays(cluster: Cluster, deadline: float) -> list[str]:
    """With no task left, there are only the servers, their supervisors and the leader's queue."""
    while (found := _strays(cluster)) and time.monotonic() < deadline:
        time.sleep(1)
    return found


def _strays(cluster: Cluster) -> list[str]:
    expected = {server.process.pid for server in cluster.servers}
    expected |= {each.pid for each in map(supervisor_of, cluster.agents) if each}
    leader, found = cluster.await_leader().process.pid, []
    for process in _processes(cluster):
        with contextlib.suppress(psutil.Error):
            if process.pid not in expected and not (is_queue(process) and process.ppid() == leader):
                found.append(f"stray process {process.pid}: {' '.join(process.cmdline())}")
    return found


def _processes(cluster: Cluster) -> Iterator[psutil.Process]:
    """Servers and tasks have the cluster's directory in their environment, and pass it on."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            environment = process.environ()
            if any(environment.get(name, "").startswith(f"{cluster.root}/") for name in MARKS):
                yield process


class Memory:
    """Flat means that the last quarter's median is within a tenth of the second quarter's."""

    def __init__(self, processes: dict[str, psutil.Process]) -> None:
        self._processes = processes
        self._samples: dict[str, list[int]] = {name: [] for name in processes}

    def sample(self) -> None:
        for name, process in self._processes.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._samples[name].append(process.memory_info().rss)

    def summary(self) -> dict[str, list[float]]:
        """The median of each quarter of the run, in MiB."""
        return {name: _quarters(samples) for name, samples in self._samples.items()}

    def audit(self) -> list[str]:
        faults = [
            f"the spared {n} has gone" for n, p in self._processes.items() if not p.is_running()
        ]
        for name, (_, second, _, last) in self.summary().items():
            if len(self._samples[name]) >= LEAST_SAMPLES and last > second * ALLOWED_GROWTH:
                faults.append(f"the {name} grew from {second} to {last} MiB")
        return faults


def _quarters(samples: list[int]) -> list[float]:
    bounds = [len(samples) * quarter // 4 for quarter in range(5)]
    parts = (samples[bounds[n] : bounds[n + 1] + 1] or [0] for n in range(4))
    return [round(statistics.median(part) / 2**20, 1) for part in parts]
