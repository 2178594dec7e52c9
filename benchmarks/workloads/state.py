"""Reading the whole state of a large cluster, and what that does to everyone else."""

import asyncio
import statistics
from collections.abc import Awaitable, Callable

from benchmarks.cluster import Cluster, RunFailed, operator_call
from benchmarks.ledger import Job, Size
from benchmarks.measure import MEBIBYTE, now
from benchmarks.wire import Json, Response, get

JOB = Job.lasting(Size(1000, 128))
FRAMEWORKS = 20
TASKS_PER_AGENT = 25
READS = 3
PROBE_PAUSE_S = 0.01

Probe = Callable[[], Awaitable[object]]


def tasks_in_v0(state: Json) -> list[Json]:
    return [task for framework in state["frameworks"] for task in framework["tasks"]]


def tasks_in_v1(answer: Json) -> list[Json]:
    return list(answer["get_state"]["get_tasks"]["tasks"])


async def worst_latency(probe: Probe, during: asyncio.Future[tuple[Response, float]]) -> float:
    worst = 0.0
    while not during.done():
        start = now()
        await probe()
        worst = max(worst, now() - start)
        await asyncio.sleep(PROBE_PAUSE_S)
    return worst


async def measure_reads(
    cluster: Cluster,
    request: bytes,
    tasks_in: Callable[[Json], list[Json]],
    probes: dict[str, Probe],
) -> tuple[Json, Json]:
    """The figures for one way of reading the state, and the CPU spent meanwhile."""
    cluster.doing = "reading the state"
    reader = await cluster.caller()

    async def read() -> tuple[Response, float]:
        start = now()
        return await cluster.fetch(reader, request), now() - start

    latencies, stalls = [], []
    window = cluster.window()
    for _ in range(READS):
        reading = asyncio.create_task(read())
        stalls.append(await asyncio.gather(*(worst_latency(p, reading) for p in probes.values())))
        response, seconds = await reading
        latencies.append(seconds)
    spent = window.close()

    states = [task["state"] for task in tasks_in(response.json())]
    if states != ["TASK_RUNNING"] * len(cluster.ledger.tasks):
        raise RunFailed(f"the state lists {len(states)} tasks, in the states {set(states)}")
    worst = (max(column) for column in zip(*stalls, strict=True))
    figures = {
        "ms": 1000 * statistics.median(latencies),
        "mib": response.size / MEBIBYTE,
        **{f"worst_{name}_ms": 1000 * s for name, s in zip(probes, worst, strict=True)},
    }
    return figures, spent


async def run(cluster: Cluster) -> Json:
    agents = cluster.scaled(2000)
    tasks = agents * TASKS_PER_AGENT
    frameworks = await cluster.subscribe("holder", FRAMEWORKS)
    await cluster.add_agents(agents)
    window = cluster.window()
    await cluster.run_tasks(frameworks, JOB, tasks, TASKS_PER_AGENT)
    windows = {"fill": window.close()}
    await asyncio.sleep(1)
    metrics = {"master_rss_mib": cluster.master_memory.sample_mib()}

    operator = await cluster.caller()
    task = next(iter(cluster.ledger.tasks.values()))
    owner = next(framework for framework in frameworks if framework.role == task.role)
    answered = asyncio.Event()
    owner.on_update = answered.set

    async def reconcile() -> None:
        answered.clear()
        owner.reconcile(task)
        await answered.wait()

    probes: dict[str, Probe] = {
        "reconcile": reconcile,
        "get_health": lambda: cluster.fetch(operator, operator_call("GET_HEALTH")),
    }
    for name, request, tasks_in in (
        ("state", get("/state"), tasks_in_v0),
        ("get_state", operator_call("GET_STATE"), tasks_in_v1),
    ):
        figures, windows[name] = await measure_reads(cluster, request, tasks_in, probes)
        metrics |= {f"{name}_{key}": value for key, value in figures.items()}

    return {
        "sizes": {"agents": agents, "frameworks": FRAMEWORKS, "tasks": tasks},
        "metrics": metrics,
        "windows": windows,
    }
