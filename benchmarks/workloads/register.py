"""Cold start: from launching the emulator until one framework holds an offer of every agent."""

from benchmarks.cluster import Cluster
from benchmarks.wire import Json


async def run(cluster: Cluster) -> Json:
    agents = cluster.scaled(10_000)
    await cluster.subscribe("watcher", 1)

    window = cluster.window()
    await cluster.add_agents(agents)
    spent = window.close()

    return {
        "sizes": {"agents": agents},
        "metrics": {
            "all_offered_s": spent["wall_s"],
            "master_cpu_ms_per_agent": 1000 * spent["master_cpu_s"] / agents,
        },
        "windows": {"register": spent},
    }
