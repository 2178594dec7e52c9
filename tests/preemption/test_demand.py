"""What REQUEST means, and how demand-driven frameworks are offered resources."""

import pytest

from runrig._internal.resources import from_wire
from tests.master.world import World, want
from tests.preemption.scenes import borrower, driven, lending, run
from tests.support.builders import ident, ports, scalars


@pytest.fixture
def world():
    world = World()
    world.agent(attributes="rack:a")
    world.agent(attributes="rack:b")
    return world


def stated(framework):
    (framework_role,) = framework.world.ledger.framework_roles[framework.id].values()
    return [request.count for request in framework_role.demand.requests]


def test_only_what_the_requests_need_is_offered(world):
    framework = driven(world, "a")
    assert framework.offers == {}
    framework.request(want(count=3))
    assert (framework.amount("cpus"), framework.amount("mem")) == (3, 192)


def test_a_request_replaces_the_last_and_an_empty_one_or_a_subscription_clears_it(world):
    framework = driven(world, "a", want(9), want(8, count=2))
    framework.request(want(7, count=3))
    assert stated(framework) == [3]
    framework.request()
    assert stated(framework) == []
    framework.request(want(7))
    framework.subscribe()
    world.settle()
    assert stated(framework) == []


def test_a_request_can_be_pinned_constrained_or_spread(world):
    second = world.agents[1]
    in_b = {"selector": {"attribute_name": "rack"}, "predicate": {"text_equals": {"value": "b"}}}
    for condition in ({"agent_id": ident(second.id)}, {"constraints": [in_b]}):
        framework = driven(world, "a", want(count=9, **condition))
        assert framework.amount("cpus") == framework.amount("cpus", second) == 4
        framework.disconnect()
    framework = driven(world, "a", want(count=3, distinct_agents=True))
    assert [framework.amount("cpus", agent) for agent in world.agents] == [1, 1]
    framework.launch()
    assert framework.amount("cpus") == 1


def test_a_gang_is_offered_whole_in_one_event_or_not_at_all(world):
    other = driven(world, "b")
    (task,) = run(other, cpus=3)
    framework = driven(world, "a", want(count=6, gang=True))
    assert framework.offers == {}
    other.call("KILL", task_id=ident(task))
    (event,) = [event for event in framework.events if event.offers]
    assert (len(event.offers.offers), framework.amount("cpus")) == (2, 6)


def test_plain_scalars_are_met_from_reservations_first_and_ports_exactly():
    world = World()
    world.agent("cpus:2;cpus(a):1;cpus(b):8;mem:1024;ports:[1-9]")
    framework = driven(world, "a", {"resources": [*scalars(cpus=2), ports(3, 4)], "count": 2})
    (offer,) = framework.held()
    assert str(from_wire(offer.resources)) == "cpus(a):1;cpus:1;ports:[3-4]"


def test_a_launch_lowers_the_first_request_that_contains_it_and_takes_its_priority(world):
    framework = world.framework("a")
    framework.request(want(0.5), want(2, count=2, priority=7), want(1, priority=3))
    (plain,) = framework.launch()
    (own,) = framework.launch(priority=-1)
    assert stated(framework) == [1, 1]
    tasks = world.cluster.frameworks[framework.id].tasks
    assert (tasks[plain].priority, tasks[own].priority) == (7, -1)


def test_a_launch_prefers_the_request_that_its_offer_was_made_for(world):
    framework = driven(world, "a", want(count=9, gang=True), want(count=2, gang=True))
    framework.launch(2)
    assert stated(framework) == [9]


def test_fair_order_is_asked_task_by_task():
    world = World(weights={"heavy": 3})
    frameworks = [driven(world, role, want(count=100)) for role in ("light", "heavy")]
    world.agent("cpus:8;mem:4096")
    assert [framework.amount("cpus") for framework in frameworks] == [2, 6]
    assert [len(framework.offers) for framework in frameworks] == [1, 1]


@pytest.mark.parametrize("gang", [False, True])
def test_another_frameworks_offer_gives_way_after_a_sixth_of_the_hold(world, gang):
    hoarder = world.framework("b")
    framework = driven(world, "a", want(count=6, gang=gang))
    world.advance(4.9)
    assert (hoarder.amount("cpus"), framework.amount("cpus")) == (8, 0)
    world.advance(0.2)
    assert framework.amount("cpus") == 6


@pytest.mark.parametrize("mode", ["off", "observe", "on"])
@pytest.mark.parametrize("large", [want(4), want(count=7, gang=True)], ids=["task", "gang"])
def test_a_large_request_is_not_overtaken_for_ever(mode, large):
    world = lending(2, guarantees={}, preemption=mode)
    small, _ = borrower(world, 8)
    small.request(want(count=1000))
    framework = driven(world, "big", large)
    for second in range(60):
        if framework.offers:
            break
        agent = world.agents[second % 2]
        if agent.running():
            agent.finish(agent.running()[0])
        world.advance(1)
        while small.offers:
            small.launch(
                int(
                    small.amount("cpus", world.agents[small.held()[0].agent_id.value.endswith("1")])
                )
            )
    assert 30 <= second < 45
    assert framework.amount("cpus") == large.get("count", 4)
    assert world.preempted() == []


def test_its_own_framework_may_backfill_the_room_that_gathers():
    world = lending(guarantees={}, preemption="off")
    other, tasks = borrower(world)
    other.request(want(count=9))
    framework = driven(world, "big", want(4))
    world.advance(31)
    other.call("KILL", task_id=ident(tasks[0]))
    assert (other.offers, framework.offers) == ({}, {})
    framework.request(want(4), want(1))
    assert framework.amount("cpus") == 1


def test_no_room_gathers_for_a_request_that_fair_order_would_not_serve():
    world = lending(resources="cpus:8;mem:1024", guarantees={}, preemption="off")
    rich, _ = borrower(world, 6, role="rich")
    poor, tasks = borrower(world, 2, role="poor")
    rich.request(want(2))
    world.advance(10)
    poor.request(want(count=5))
    world.advance(25)
    poor.call("KILL", task_id=ident(tasks[0]))
    assert poor.amount("cpus") == 1


@pytest.mark.parametrize("why", ["suppressed", "disconnected", "too big", "constrained", "limit"])
def test_these_are_no_demand(why):
    world = lending()
    guest, _ = borrower(world)
    world.quota("owner", {"cpus": 4}, {"mem": 32} if why == "limit" else None)
    nowhere = [{"selector": {"attribute_name": "gpu"}, "predicate": {"exists": {}}}]
    request = {"too big": want(mem=2048), "constrained": want(constraints=nowhere)}.get(why, want())
    owner = driven(world, "owner", request, suppressed=why == "suppressed")
    if why == "disconnected":
        owner.disconnect()
    world.advance(60)
    assert (guest.victims(), world.preempted()) == ({}, [])
    assert world.preemptor.view(world.cluster.now).role_shares["owner"].demand == {}
