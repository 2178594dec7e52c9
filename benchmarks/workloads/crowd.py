"""Starvation: frameworks that want resources compete with a crowd that only declines."""

import asyncio

from benchmarks.cluster import Cluster
from benchmarks.framework import Backlog, Framework
from benchmarks.ledger import Job, Size
from benchmarks.measure import now
from benchmarks.wire import Json

JOB = Job.lasting(Size(1000, 128))
LATECOMERS = 10
TASKS_HELD = 10
TASKS_WANTED = 100
CATCH_UP_S = 20.0
WARM_UP_S = 5.0  # Until the first default filters expire.
STEADY_S = 5.0
CAP_S = 60.0


def decline_everything(framework: Framework) -> None:
    framework.handle_offers(framework.decline)


async def run(cluster: Cluster) -> Json:
    ledger = cluster.ledger
    agents, decliners = cluster.scaled(1000, at_least=50), cluster.scaled(1000)
    latecomers = await cluster.subscribe("latecomer", LATECOMERS)
    await cluster.add_agents(agents)
    await cluster.run_tasks(latecomers, JOB, LATECOMERS * TASKS_HELD, TASKS_HELD)
    await cluster.subscribe("decliner", decliners, prepare=decline_everything)
    # A master may still be digesting subscriptions it has confirmed.
    caught_up = ledger.offers_seen + 2 * agents
    await cluster.until(lambda: ledger.offers_seen >= caught_up, "two rounds of offers", CATCH_UP_S)
    await asyncio.sleep(WARM_UP_S)

    window, offers_before = cluster.window(), ledger.offers_seen
    await asyncio.sleep(STEADY_S)
    held, wanted = ledger.reached, LATECOMERS * TASKS_WANTED
    start = now()
    for framework in latecomers:
        Backlog(framework, JOB, TASKS_WANTED, per_offer=TASKS_WANTED)
        framework.revive()
    served = await cluster.until(lambda: ledger.reached == held + wanted, "the latecomers", CAP_S)
    waited_s = now() - start
    spent, offers = window.close(), ledger.offers_seen - offers_before
    for framework in latecomers:
        decline_everything(framework)

    return {
        "sizes": {"agents": agents, "decliners": decliners, "tasks_wanted": wanted},
        "metrics": {
            "starved": not served,
            "latecomers_served_s": waited_s if served else None,
            "latecomer_tasks_running": ledger.reached - held,
            "master_cpu_per_s": spent["master_cpu_s"] / spent["wall_s"],
            "offers_per_s": offers / spent["wall_s"],
            "offers_per_master_cpu_s": offers / max(spent["master_cpu_s"], 0.01),
        },
        "windows": {"crowd": spent},
    }
