"""One real agent running real processes: launch latency, throughput and memory per task."""

import asyncio
import random

from benchmarks.cluster import Cluster, RunFailed
from benchmarks.framework import Framework
from benchmarks.ledger import NOTHING, Job, Offer, Size, Task
from benchmarks.measure import MEBIBYTE, percentiles_ms
from benchmarks.processes import Process, pss_bytes
from benchmarks.wire import Json

SIZE = Size(100, 64)
TRUE = Job("true", SIZE, finishes=True)
SLEEP = Job.lasting(SIZE)
AT_A_TIME = 16
LONGEST_PAUSE_S = 0.05
SETTLE_S = 2.0


class Runner:
    """Keeps a number of tasks in flight.

    It revives whenever it lacks an offer, so that the agent is measured and not the
    master's allocation interval.
    """

    def __init__(self, cluster: Cluster, framework: Framework) -> None:
        self._cluster = cluster
        self._framework = framework
        self._offers: list[Offer] = []
        self._tasks: list[Task] = []
        self._job, self._count, self._limit = TRUE, 0, 0
        framework.on_update = self._top_up
        framework.handle_offers(self._on_offers)

    async def run(self, job: Job, count: int, at_a_time: int) -> list[Task]:
        tasks: list[Task] = []
        self._tasks = tasks
        self._job, self._count, self._limit = job, count, at_a_time
        self._top_up()
        await self._cluster.until(
            lambda: sum(bool(task.reached_at) for task in tasks) == count,
            f"{count} `{job.command}` tasks",
        )
        return tasks

    def _on_offers(self, offers: list[Offer]) -> None:
        self._offers += offers
        self._top_up()

    def _top_up(self) -> None:
        in_flight = sum(not task.reached_at for task in self._tasks)
        wanted = min(self._count - len(self._tasks), self._limit - in_flight)
        if wanted <= 0:
            return
        offered = NOTHING
        for offer in self._offers:
            offered = offered.plus(offer.size)
        if count := min(wanted, offered.room_for(self._job.size)):
            self._tasks += self._framework.launch(self._offers, self._job, count)
            self._offers = []
        if count < wanted:
            self._framework.revive()


def agent_processes(cluster: Cluster) -> list[Process]:
    return [process for process in cluster.supervisor.trees()["agent"] if process.alive]


async def agent_pss_mib(cluster: Cluster, sleeping: int) -> float:
    """The memory of the agent and all it has started, except the tasks' own `sleep`."""
    await asyncio.sleep(SETTLE_S)
    processes = agent_processes(cluster)
    overhead = [process for process in processes if process.name != "sleep"]
    if (found := len(processes) - len(overhead)) != sleeping:
        raise RunFailed(f"{found} sleep processes are running, not {sleeping}")
    return sum(pss_bytes(process.pid) for process in overhead) / MEBIBYTE


async def run(cluster: Cluster, checkpoint: bool = False) -> Json:
    def prepare(framework: Framework) -> None:
        framework.checkpoint = checkpoint

    singles, burst = cluster.scaled(100), cluster.scaled(300)
    sleepers = min(cluster.scaled(50), 300)
    (framework,) = await cluster.subscribe("spawn", 1, prepare=prepare)
    cluster.start_agent()
    runner = Runner(cluster, framework)
    await runner.run(TRUE, 1, 1)  # Warms the caches.

    pauses = random.Random(0)
    latencies = []
    window = cluster.window()
    for _ in range(singles):
        await asyncio.sleep(pauses.uniform(0, LONGEST_PAUSE_S))
        (task,) = await runner.run(TRUE, 1, 1)
        latencies.append(task.reached_at - task.launched_at)
    one_by_one = window.close()
    await asyncio.sleep(SETTLE_S)

    window = cluster.window()
    await runner.run(TRUE, burst, AT_A_TIME)
    spent = window.close()

    await asyncio.sleep(SETTLE_S)
    idle_mib = await agent_pss_mib(cluster, 0)
    tasks = await runner.run(SLEEP, sleepers, sleepers)
    busy_mib = await agent_pss_mib(cluster, sleepers)
    for task in tasks:
        framework.kill(task)

    return {
        "sizes": {"singles": singles, "burst": burst, "at_a_time": AT_A_TIME, "sleepers": sleepers},
        "metrics": {
            **percentiles_ms("accept_to_finished", latencies),
            "tasks_per_s": burst / spent["wall_s"],
            "agent_cpu_ms_per_task": 1000 * spent["agent_cpu_s"] / burst,
            "agent_idle_pss_mib": idle_mib,
            "agent_pss_mib_per_task": (busy_mib - idle_mib) / sleepers,
        },
        "windows": {"singles": one_by_one, "burst": spent},
    }
