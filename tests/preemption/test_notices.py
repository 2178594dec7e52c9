"""A notice stands at the agent for as long as its ask does."""

import pytest

from runrig._internal.net.link import messages
from tests.master.world import want
from tests.preemption.scenes import GRACE, borrower, driven, lending, run
from tests.support.builders import duration, ident

SLACK = 5


def notices(agent):
    return [(o.seconds, o.is_drain) for o in agent.obeyed if isinstance(o, messages.Notice)]


@pytest.mark.parametrize("grace", [0, GRACE])
def test_an_ask_sends_one_that_outlasts_its_deadline(grace):
    world = lending(preemption_grace=grace)
    borrower(world)
    driven(world, "owner", want())
    world.advance(grace + 1)
    assert notices(world.agents[0]) == [(grace + SLACK, False)] and world.preempted()


def test_a_later_ask_sends_another():
    world = lending()
    borrower(world)
    owner = driven(world, "owner", want())
    owner.request()
    world.advance(60)
    owner.request(want())
    world.advance(1)
    assert notices(world.agents[0]) == [(GRACE + SLACK, False)] * 2


def test_an_agent_that_registers_again_is_sent_it_again_up_to_the_kill():
    world = lending()
    (agent,) = world.agents
    borrower(world, 1, cpus=4)
    driven(world, "owner", want())
    world.advance(10)
    agent.obeyed.clear()
    agent.connect()
    world.advance(1)
    ((seconds, _),) = notices(agent)
    world.advance(seconds - SLACK)
    assert world.preempted()


def test_a_member_of_a_gang_that_missed_it_gets_it_on_its_agents_return():
    world = lending(2)
    first, second = world.agents
    guest, _ = borrower(world, 1, agent=second, gang_id="g")
    run(guest, agent=first, cpus=4, gang_id="g")
    second.disconnect()
    driven(world, "owner", want(agent_id=ident(first.id)))
    world.advance(4)
    second.connect()
    world.advance(1)
    assert notices(second) == [(GRACE - 5 + SLACK, False)]


def test_a_drain_repeats_it_when_the_deadline_moves_and_when_the_agent_returns():
    world = lending()
    (agent,) = world.agents
    borrower(world, 1)
    for seconds in (100, 300):
        world.operate("DRAIN_AGENT", agent_id=ident(agent.id), deadline=duration(seconds))
        world.advance(50)
    world.restart()
    agent.connect()
    world.advance(50)
    assert notices(agent) == [(left + SLACK, True) for left in (100, 300, 250)]


def test_observing_sends_none():
    world = lending(guarantees={}, preemption="observe")
    borrower(world)
    world.quota("owner", {"cpus": 4})
    driven(world, "owner", want())
    world.advance(60)
    assert world.preemptor.notices and notices(world.agents[0]) == []
