"""The master gives no agent up before the lease that it granted has run out."""

import pytest
from msgspec.structs import replace

from runrig._internal.master.core.settings import Rate
from runrig._internal.net.link import messages
from tests.master.world import World

PINGS = {"agent_ping_timeout": 5, "max_agent_ping_timeouts": 3}
PROMISED = 15


def leases(agent):
    return [order for order in agent.obeyed if isinstance(order, messages.LeaseRenewal)]


def speak_once(agent):
    agent.send(messages.Pong(agent.world.cluster.now))
    agent.paused = True
    agent.world.settle()


def seconds_until_lost(queue, task):
    world, began = queue.world, queue.world.cluster.now
    while queue.statuses[task].state == "TASK_RUNNING":
        world.advance(0.05)
        assert world.cluster.now < began + 200
    return world.cluster.now - began


def test_a_lease_follows_registered_and_answers_each_pong():
    world = World(**PINGS)
    world.master.set_masters(masters := ("one:5050", "two:5050"))
    agent, began = world.agent(), world.cluster.now
    assert isinstance(agent.obeyed[0], messages.Registered)
    assert agent.obeyed[1] == messages.LeaseRenewal(began, PROMISED + 2, masters, 2)
    world.advance(11)
    assert [round(heard.sent_at - began) for heard in leases(agent)] == [0, 5, 10]


def test_an_agent_of_an_earlier_release_is_never_sent_one():
    world = World(**PINGS)
    agent = world.agent(runs_jobs=False)
    world.advance(60)
    assert (leases(agent), list(world.cluster.agents)) == ([], [agent.id])


def test_an_agent_that_is_turned_away_gets_none():
    world = World(require_agent_domain=True)
    assert leases(world.agent()) == []


@pytest.mark.parametrize("phase", [0, 0.01, 2.5, 4.99, 5.01])
def test_it_holds_whatever_the_phase_of_the_pings(phase):
    world = World(**PINGS)
    agent, queue = world.agent(), world.queue("a")
    (task,) = queue.launch()
    world.advance(phase)
    speak_once(agent)
    assert PROMISED <= seconds_until_lost(queue, task) <= PROMISED + 5.5
    assert queue.statuses[task].state == "TASK_UNREACHABLE"


@pytest.mark.parametrize("spoke_at", [36, 39.9, 44.9])
def test_it_holds_for_an_agent_that_spoke_while_it_waited_for_removal(spoke_at):
    world = World(**PINGS, agent_removal_rate_limit=Rate(1, 31))
    first, second, queue = world.agent(), world.agent(), world.queue("a")
    (task,) = queue.launch(agent=second)
    first.paused = second.paused = True
    world.advance(spoke_at)
    assert list(world.owners.liveness._removal_queue) == [second.id]
    speak_once(second)
    assert seconds_until_lost(queue, task) >= PROMISED


@pytest.mark.parametrize("failure", [None, "the disk is full"])
def test_none_is_granted_while_the_agents_removal_waits_for_the_disk(failure):
    world = World(**PINGS)
    agent = world.agent()
    agent.paused = True
    world.advance(19)
    world.master.set_time(world.master.now + 2)
    world.master.tick()
    assert world.owners.context.outbox.commits
    world.disk_failure = failure
    speak_once(agent)
    assert not any(isinstance(order, messages.LeaseRenewal) for order in agent.inbox)
    speak_once(agent)
    assert any(isinstance(order, messages.LeaseRenewal) for order in agent.inbox) == bool(failure)


def take_address(world, old):
    new = world.agent()
    old.disconnect()
    new.info = replace(old.info, id=new.info.id)
    new.connect()
    world.settle()
    return new


def test_a_new_agent_at_the_address_ends_other_tasks_at_once_and_jobs_after_the_lease():
    world = World(**PINGS)
    old, framework = world.agent(), world.framework("a")
    (other,) = framework.launch(refuse=1000)
    queue = world.queue("b")
    (task,) = queue.launch()
    new = take_address(world, old)
    status = framework.statuses[other]
    assert (status.state, status.reason) == ("TASK_LOST", "REASON_AGENT_REMOVED")
    assert seconds_until_lost(queue, task) >= PROMISED
    assert (queue.statuses[task].state, list(world.cluster.agents)) == ("TASK_LOST", [new.id])


def test_an_agent_without_jobs_is_replaced_at_once():
    world = World(**PINGS)
    old = world.agent()
    world.framework("a").launch()
    new = take_address(world, old)
    assert list(world.cluster.agents) == [new.id]
