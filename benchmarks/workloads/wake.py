"""Latency: suppressed frameworks on a nearly full cluster revive one at a time."""

import asyncio
import random

from benchmarks.cluster import Cluster
from benchmarks.framework import Framework
from benchmarks.ledger import AGENT_SIZE, Job, Offer, Size, Task
from benchmarks.measure import now, percentiles_ms
from benchmarks.wire import Json

FILLER = Job.lasting(AGENT_SIZE)
JOB = Job.lasting(Size(1000, 128))
FILLER_FRAMEWORKS = 10
IDLE_S = 15.0  # One whole period of Mesos's agent pings.
LONGEST_PAUSE_S = 0.02


async def wake(cluster: Cluster, framework: Framework) -> tuple[float, float]:
    """The seconds from REVIVE to the first usable offer, and to the task running."""
    launched: list[Task] = []

    def on_offers(offers: list[Offer]) -> None:
        usable = next((offer for offer in offers if offer.size.room_for(JOB.size)), None)
        if usable and not launched:
            launched.extend(framework.launch([usable], JOB, 1))
            framework.suppress()
            offers.remove(usable)
        framework.decline(offers)

    framework.handle_offers(on_offers)
    start = now()
    framework.revive()
    await cluster.until(
        lambda: launched and launched[0].reached_at and framework.idle, "a revived framework's task"
    )
    return launched[0].launched_at - start, launched[0].reached_at - start


async def run(cluster: Cluster) -> Json:
    free = cluster.scaled(50, at_least=2)
    filled = cluster.scaled(4950, at_least=FILLER_FRAMEWORKS)
    fillers = await cluster.subscribe("filler", FILLER_FRAMEWORKS)
    await cluster.add_agents(filled + free)
    await cluster.run_tasks(fillers, FILLER, filled, per_offer=1)
    sleepers = await cluster.subscribe("sleeper", cluster.scaled(200), suppressed=True)
    # A master may still be digesting subscriptions it has confirmed. An offer to one that
    # came after them all shows that it has caught up.
    (last,) = await cluster.subscribe("last", 1, suppressed=True)
    await wake(cluster, last)
    await asyncio.sleep(1)

    window = cluster.window()
    await asyncio.sleep(IDLE_S)
    idle = window.close()

    # Uneven pauses keep the calls from falling into step with a periodic allocator.
    pauses = random.Random(0)
    samples = []
    window = cluster.window()
    for framework in sleepers:
        await asyncio.sleep(pauses.uniform(0, LONGEST_PAUSE_S))
        samples.append(await wake(cluster, framework))
    waking = window.close()

    return {
        "sizes": {"agents": filled + free, "free_agents": free, "frameworks": len(sleepers)},
        "metrics": {
            **percentiles_ms("revive_to_offer", [sample[0] for sample in samples]),
            **percentiles_ms("revive_to_running", [sample[1] for sample in samples]),
            "idle_master_cpu_per_s": idle["master_cpu_s"] / idle["wall_s"],
        },
        "windows": {"idle": idle, "waking": waking},
    }
