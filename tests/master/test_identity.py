"""Which agent an id, an address or a name stands for; and agents that are lost."""

import pytest
from msgspec.structs import replace

from runrig._internal.base.errors import Refusal
from runrig._internal.master.api import reads
from runrig._internal.net.link import messages
from runrig._internal.server.api.documents import v1_slices
from runrig.wire import codec, master
from tests.master.world import ModelAgent, World
from tests.support.builders import ident

PINGS = {"agent_ping_timeout": 1, "max_agent_ping_timeouts": 2}


def lost(world):
    document = {"get_lost_agents": reads.BY_CALL["GET_LOST_AGENTS"](world.view)}
    body = b"".join(v1_slices(master.Response, document, codec.JSON))
    return codec.decode(master.Response, body).get_lost_agents.agents


def twin_of(agent, *, with_id, **register):
    world = agent.world
    world.agents.append(twin := ModelAgent(world, "cpus:4;mem:1024", ""))
    twin.info = agent.info if with_id else replace(agent.info, id=None)
    twin.register |= register
    twin.connect()
    world.settle()
    return twin


@pytest.mark.parametrize(("instance", "is_replaced"), [("b", False), (None, False), ("a", True)])
def test_on_loopback_only_the_same_work_directory_makes_a_successor(instance, is_replaced):
    world = World()
    old = world.agent(ip="127.0.1.1", instance="a")
    old.disconnect()
    twin_of(old, with_id=False, ip="127.0.1.1", instance=instance)
    assert (old.id not in world.cluster.agents) == is_replaced


def test_a_copy_with_a_connected_agents_id_is_shut_down_and_the_original_keeps_its_task():
    world = World()
    original, framework = world.agent(instance="a"), world.framework("a")
    (task,) = framework.launch()
    copy = twin_of(original, with_id=True, instance="b")
    assert isinstance(copy.obeyed[0], messages.RegistrationRefused)
    world.advance(1)
    original.send(messages.Pong())
    copy.connect()
    world.settle()
    assert any(isinstance(order, messages.Shutdown) for order in copy.obeyed)
    assert world.cluster.agents[original.id].link == original.link
    assert framework.statuses[task].state == "TASK_RUNNING"


def test_a_rebooted_machine_gets_its_id_back_once_its_old_link_has_broken():
    world = World()
    before = world.agent(instance="first boot")
    before.paused = True
    after = twin_of(before, with_id=True, instance="second boot")
    world.advance(1)
    after.connect()
    world.settle()
    assert {type(order) for order in after.obeyed if order} == {messages.RegistrationRefused}
    before.disconnect()
    after.connect()
    world.settle()
    assert world.cluster.agents[before.id].link == after.link


@pytest.mark.parametrize("has_its_name", [False, True])
def test_a_copy_does_not_answer_for_the_original_until_that_is_gone(has_its_name):
    world = World(**PINGS)
    original = world.agent()
    if has_its_name:
        copy = twin_of(
            original, with_id=False, ip="192.0.2.2", former_ids=(original.id,), is_copy=True
        )
    else:
        copy = world.agent(former_ids=(original.id,))
    original.disconnect()
    world.advance(10)
    assert world.owners.agents.agent_for(original.id) is None
    assert [agent.agent_info.id.value for agent in lost(world)] == [original.id]
    world.operate("MARK_AGENT_GONE", agent_id=ident(original.id))
    assert world.owners.agents.agent_for(original.id).id == copy.id


def test_a_lost_agent_keeps_its_name_time_and_drain_through_a_restart_until_it_is_gone():
    world = World(**PINGS)
    agent = world.agent()
    agent.disconnect()
    world.advance(10)
    (before,) = lost(world)
    assert world.operate("DEACTIVATE_AGENT", agent_id=ident(agent.id), reason="new disk") == [None]
    world.restart()
    world.advance(100)
    (after,) = lost(world)
    assert after.agent_info.hostname == agent.info.hostname
    assert after.unreachable_time == before.unreachable_time is not None
    assert (after.deactivated, after.drain_reason) == (True, "new disk")
    world.operate("MARK_AGENT_GONE", agent_id=ident(agent.id))
    assert lost(world) == ()
    assert [key.partition("/")[0] for key in world.disk] == ["gone-agents"]


def test_an_awaited_agent_is_listed_and_one_that_returns_is_not():
    world = World(agent_reregister_timeout=5)
    agent = world.agent()
    world.restart()
    assert [each.unreachable_time for each in lost(world)] == [None]
    world.advance(10)
    assert [each.agent_info.hostname for each in lost(world)] == [agent.info.hostname]
    agent.connect()
    world.settle()
    assert lost(world) == () and not any("unreachable" in key for key in world.disk)


def test_a_machine_that_is_back_under_a_new_id_is_not_listed_as_lost():
    world = World(**PINGS)
    old = world.agent()
    old.disconnect()
    world.advance(10)
    twin_of(old, with_id=False, former_ids=(old.id,))
    assert lost(world) == ()


def test_a_drains_reason_stays_until_another_is_given_and_has_a_limit():
    world = World()
    agent = ident(world.agent().id)

    def reason_after(kind, **body):
        world.operate(kind, agent_id=agent, **body)
        return world.view.agents()[0].message().drain_reason

    assert reason_after("DEACTIVATE_AGENT", reason="fan") == "fan"
    assert reason_after("DRAIN_AGENT") == "fan"
    assert reason_after("DRAIN_AGENT", reason="") is None
    with pytest.raises(Refusal, match="at most 500 characters"):
        reason_after("DEACTIVATE_AGENT", reason="x" * 501)
