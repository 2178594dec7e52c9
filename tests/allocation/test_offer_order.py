"""Who is offered what, and when: eager and idle frameworks, hoarders, and weighted shares."""

import random

import pytest

from runrig._internal.scheduling.model import NOTHING_DECLINED
from tests.master.world import World
from tests.support.builders import ident


def offers_to(framework):
    return sum(len(event.offers.offers) for event in framework.events if event.offers)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("idlers_refuse", [0, 5])
def test_weights_hold_on_a_full_cluster_with_remnants_and_thirty_idle_decliners(
    seed, idlers_refuse
):
    chance = random.Random(seed)
    world = World(weights={"heavy": 3})
    workers = [world.framework(role) for role in ("heavy", "light")]
    idlers = [world.framework(f"idle{number}") for number in range(30)]
    for _ in range(8):
        world.agent("cpus:10.5;mem:4096")
    task_seconds = dict.fromkeys((worker.id for worker in workers), 0)
    for tick in range(600):
        for framework in chance.sample(workers + idlers, 32):
            for offer in framework.held():
                room = sum(r.scalar.value for r in offer.resources if r.name == "cpus")
                if framework in workers and room >= 1:
                    task = framework.task(
                        offer, [{"name": "cpus", "type": "SCALAR", "scalar": {"value": 1}}]
                    )
                    framework.answer([offer], {"type": "LAUNCH", "launch": {"task_infos": [task]}})
                else:
                    framework.answer([offer], refuse=idlers_refuse if framework in idlers else 1)
        running = [(agent, key) for agent in world.agents for key in agent.running()]
        for _, (framework_id, _) in running if tick >= 200 else ():
            task_seconds[framework_id] += 1
        for agent, key in running:
            if chance.random() < 0.01:
                agent.finish(key)
        world.advance(0.1)
    heavy, light = task_seconds.values()
    assert heavy / light == pytest.approx(3, rel=0.05)
    assert heavy + light > 0.95 * 80 * 400, "the cluster was not full"


def test_an_idle_framework_hears_once_an_interval_and_the_longest_waiting_goes_first():
    world = World()
    idlers = [world.framework(role) for role in "abc"]
    world.agent()
    order = []
    for _ in range(9):
        while holder := next((idler for idler in idlers if idler.offers), None):
            order.append((idlers.index(holder), world.cluster.now))
            holder.answer(holder.held())
        world.advance(1)
    start = order[0][1]
    assert [(who, when - start) for who, when in order[3:9]] == [(n % 3, n) for n in range(6)]


def test_an_idle_framework_delays_an_eager_one_by_one_answer_and_never_twice_running():
    world = World()
    world.agent()
    worker = world.framework("worker")
    worker.launch()
    worker.send("SUPPRESS")
    idlers = [world.framework(role) for role in "ab"]
    worker.answer(worker.held())
    for idler in idlers:
        idler.answer(idler.held())
    worker.call("REVIVE")
    (holder,) = [idler for idler in idlers if idler.offers]
    world.advance(5)
    holder.answer(holder.held())
    assert worker.amount("cpus") == 3


def test_one_that_declines_a_remnant_stays_eager_for_a_real_slot():
    world = World(allocation_interval=3600.0)
    agent = world.agent("cpus:1.5;mem:1024")
    worker = world.framework("a")
    (task,) = worker.launch()
    for _ in range(2):
        worker.answer(worker.held())
    assert worker.offers == {}
    agent.finish((worker.id, task))
    world.settle()
    assert worker.amount("cpus") == 1.5


def test_declining_only_what_one_may_use_makes_one_idle_although_more_is_free():
    world = World()
    world.agent("cpus:1;cpus(other):7;mem:1024")
    framework = world.framework("a")
    for _ in range(5):
        framework.answer(framework.held()) if framework.offers else None
    assert offers_to(framework) == 2


@pytest.mark.parametrize("flags", [{}, {"offer_timeout": 10.0}], ids=["hold", "timeout"])
def test_a_hoarder_does_not_get_back_what_a_working_framework_waits_for(flags):
    world = World(**flags)
    world.agent()
    hoarder, worker = world.framework("a"), world.framework("b")
    world.advance(flags.get("offer_timeout", 30))
    for _ in range(3):
        worker.launch()
        world.advance(2)
    assert offers_to(hoarder) == 1


def test_a_hoarded_offer_moves_within_a_role_that_it_holds_at_its_limit():
    world = World()
    world.agent()
    world.quota("a", limits={"cpus": 1, "mem": 64})
    hoarder, worker = world.framework("a"), world.framework("a")
    world.advance(30)
    assert (hoarder.amount("cpus"), worker.amount("cpus")) == (0, 1)


def test_room_under_a_limit_that_is_freed_on_one_agent_is_offered_on_another():
    world = World()
    first, second = world.agent(), world.agent()
    world.quota("a", limits={"cpus": 1, "mem": 64})
    framework = world.framework("a")
    (task,) = framework.launch(agent=first)
    world.operate("DEACTIVATE_AGENT", agent_id=ident(first.id))
    first.finish((framework.id, task))
    world.settle()
    assert framework.amount("cpus", second) == 1


def test_many_unlike_amounts_cannot_keep_a_decliner_eager_for_ever():
    amounts = [{"cpus": cpus, "mem": 101 - cpus} for cpus in range(1, 101)]
    memory = NOTHING_DECLINED
    for amount in amounts:
        memory = memory.plus(amount)
    assert all(map(memory.includes, amounts))
    assert len(memory.key) <= 8
    assert not memory.includes({"cpus": 100, "mem": 100})
