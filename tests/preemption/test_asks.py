"""The PREEMPTION event, deadlines and notices."""

import math

from runrig._internal.net.link import messages
from runrig._internal.resources import from_wire
from tests.master.world import want
from tests.preemption.scenes import GRACE, borrower, driven, lending, run
from tests.support.builders import duration, ident


def test_the_ask_names_its_victim_the_room_and_how_long_it_is_valid():
    world = lending()
    guest, tasks = borrower(world)
    driven(world, "owner", want())
    ask = guest.asks()[-1]
    (victim,), (needed,) = ask.negotiable, ask.needed
    assert (victim.task_id.value, victim.role, victim.seconds_left) == (tasks[-1], "guest", GRACE)
    assert "owner" in victim.reason and victim.framework_id is None
    assert (needed.agent_id.value, str(from_wire(needed.resources))) == (
        world.agents[0].id,
        "cpus:1",
    )
    assert (ask.strict, ask.valid_seconds) == ((), 3)


def test_it_comes_every_round_then_once_with_no_victims_and_after_every_subscription():
    world = lending()
    guest, _ = borrower(world)
    owner = driven(world, "owner", want())
    world.advance(3)
    owner.request()
    world.advance(100)
    guest.subscribe()
    world.settle()
    assert [len(ask.negotiable) for ask in guest.asks()] == [0, 1, 1, 1, 1, 0, 0]


def test_restating_the_demand_moves_no_deadline_and_the_deadline_runs_while_disconnected():
    world = lending()
    guest, tasks = borrower(world)
    owner = driven(world, "owner", want())
    asked_at = world.cluster.now
    guest.disconnect()
    for other in range(2, 20):
        world.advance(1)
        owner.request(want(), want(100, count=other))
    assert world.agents[0].preempted == [(tasks[-1], asked_at + GRACE)]


def test_an_ask_that_lapses_loses_its_timer():
    world = lending()
    guest, tasks = borrower(world)
    owner = driven(world, "owner", want())
    world.advance(10)
    owner.request()
    world.advance(1)
    owner.request(want())
    world.advance(1)
    assert guest.victims()[tasks[-1]].seconds_left == GRACE


def test_room_that_comes_free_on_another_agent_spares_the_victim():
    world = lending(2)
    guest, _ = borrower(world, 8)
    guest.request(want(count=9))
    owner = driven(world, "owner", want())
    world.advance(1)
    (victim,) = guest.victims().values()
    other = next(agent for agent in world.agents if agent.id != victim.agent_id.value)
    other.finish(other.running()[0])
    world.settle()
    owner.launch(agent=other)
    world.advance(60)
    assert (guest.victims(), world.preempted()) == ({}, [])


def test_a_single_role_framework_sees_no_allocation_info_in_an_ask():
    world = lending()
    guest, _ = borrower(world)
    guest.info |= {"roles": [], "role": "guest", "capabilities": [{"type": "PREEMPTION_AWARE"}]}
    guest.subscribe()
    driven(world, "owner", want())
    world.advance(1)
    assert guest.victims() and "allocation_info" not in repr(guest.asks()[-1])


def test_a_drain_with_a_deadline_is_a_strict_ask_in_every_round():
    world = lending(guarantees={}, preemption="off")
    guest, tasks = borrower(world, 2)
    (agent,) = world.agents
    world.operate("DRAIN_AGENT", agent_id=ident(agent.id), deadline=duration(5))
    guest.request(want())
    world.advance(4.5)
    assert [[v.seconds_left for v in ask.strict] for ask in guest.asks()[1:]] == [
        [n, n] for n in (5, 4, 3, 2, 1)
    ]
    assert [o.task_id for o in agent.obeyed if isinstance(o, messages.Notice)] == tasks
    assert (len(agent.running()), guest.offers) == (2, {})
    world.advance(0.5)
    assert {guest.statuses[task].reason for task in tasks} == {"REASON_AGENT_DRAINING"}
    assert guest.victims() == {}


def test_a_cluster_in_which_nothing_changes_runs_no_rounds():
    world = lending()
    guest, _ = borrower(world)
    guest.request(want(count=9))
    driven(world, "owner")
    world.advance(60)
    assert world.preemptor.next_deadline() == math.inf


def test_a_task_that_joins_a_gang_which_is_asked_for_gets_its_notice():
    world = lending(2)
    first, second = world.agents
    guest, _ = borrower(world, agent=first, gang_id="g")
    driven(world, "owner", want(agent_id=ident(first.id)))
    world.advance(2)
    (late,) = run(guest, agent=second, gang_id="g")
    assert [o.task_id for o in second.obeyed if isinstance(o, messages.Notice)] == [late]
