"""Size: a very large cluster is filled and held, and then its master is restarted."""

import asyncio

from benchmarks.cluster import Cluster, RunFailed
from benchmarks.ledger import Job, Size
from benchmarks.measure import now
from benchmarks.wire import Json, get

JOB = Job.lasting(Size(900, 128))
FRAMEWORKS = 20
TASKS_PER_OFFER = 34
HOLD_S = 32.0  # Two rounds of pings.


async def metrics(cluster: Cluster) -> Json:
    caller = await cluster.caller()
    try:
        return (await cluster.fetch(caller, get("/metrics/snapshot"))).json()
    finally:
        caller.close()


async def hold(cluster: Cluster, agents: int, tasks: int) -> Json:
    window = cluster.window()
    await asyncio.sleep(HOLD_S)
    spent, counts = window.close(), await metrics(cluster)
    held = (counts["master/slaves_connected"], counts["master/tasks_running"])
    if held != (agents, tasks) or counts["master/slave_removals"]:
        raise RunFailed(f"the master holds {held} agents and tasks, not {(agents, tasks)}")
    return {
        "rss_mib": cluster.master_memory.sample_mib(),
        "idle_cpu_per_s": spent["master_cpu_s"] / spent["wall_s"],
        "worst_pause_ms": 1000 * counts["event_loop/worst_pause_secs"],
    }


async def run(cluster: Cluster) -> Json:
    agents, tasks = cluster.scaled(15_000), cluster.scaled(500_000)
    frameworks = await cluster.subscribe("holder", FRAMEWORKS)
    await cluster.add_agents(agents)
    window = cluster.window()
    await cluster.run_tasks(frameworks, JOB, tasks, TASKS_PER_OFFER)
    windows = {"fill": window.close()}
    filled = await hold(cluster, agents, tasks)

    start = now()
    await cluster.restart_master(frameworks)
    cluster.doing = "waiting for the agents to return"
    while (await metrics(cluster))["master/slaves_connected"] < agents:
        await asyncio.sleep(0.5)
    back_s = now() - start
    restarted = await hold(cluster, agents, tasks)

    return {
        "sizes": {"agents": agents, "frameworks": FRAMEWORKS, "tasks": tasks},
        "metrics": {
            **filled,
            "agents_back_s": back_s,
            **{f"restarted_{name}": value for name, value in restarted.items()},
        },
        "windows": windows,
    }
