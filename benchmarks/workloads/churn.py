"""Throughput: many instant tasks, a few per offer, every update acknowledged."""

from benchmarks.cluster import Cluster
from benchmarks.ledger import Job, Size
from benchmarks.wire import Json

JOB = Job("sleep 0", Size(1000, 128), finishes=True)
FRAMEWORKS = 20
TASKS_PER_OFFER = 4


async def run(cluster: Cluster) -> Json:
    agents, tasks = cluster.scaled(1000), cluster.scaled(20_000, at_least=FRAMEWORKS)
    frameworks = await cluster.subscribe("churn", FRAMEWORKS)
    await cluster.add_agents(agents)

    window = cluster.window()
    await cluster.run_tasks(frameworks, JOB, tasks, TASKS_PER_OFFER)
    spent = window.close()

    return {
        "sizes": {"agents": agents, "frameworks": FRAMEWORKS, "tasks": tasks},
        "metrics": {
            "tasks_per_s": tasks / spent["wall_s"],
            "master_cpu_ms_per_task": 1000 * spent["master_cpu_s"] / tasks,
        },
        "windows": {"churn": spent},
    }
