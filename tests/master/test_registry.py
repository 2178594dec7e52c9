"""A change is on disk before it is answered, and one that cannot be written is not made."""

import pytest

from runrig._internal.net.http_server.messages import http_status
from runrig._internal.store.interface import StoreError
from tests.master.world import World
from tests.support.builders import ident, quota, reserved, scalar

CHANGES = {
    "UPDATE_QUOTA": lambda world: {"quota_configs": [quota("a", limits={"cpus": 1})]},
    "UPDATE_WEIGHTS": lambda world: {"weight_infos": [{"role": "a", "weight": 2}]},
    "DRAIN_AGENT": lambda world: {"agent_id": ident(world.agents[0].id)},
    "MARK_AGENT_GONE": lambda world: {"agent_id": ident(world.agents[0].id)},
    "TEARDOWN": lambda world: {"framework_id": ident(world.frameworks[0].id)},
}


def picture(world):
    cluster, roles = world.cluster, world.ledger.roles
    parts = (
        roles.quotas,
        roles.weights,
        dict(cluster.cordons),
        world.agents_in("GONE"),
        list(cluster.removed_framework_ids),
    )
    return [list(part) for part in parts]


@pytest.fixture
def world():
    world = World()
    world.agent()
    world.framework("a").launch()
    return world


@pytest.mark.parametrize("kind", CHANGES)
def test_a_failed_write_refuses_the_change_with_its_cause_and_a_later_one_lasts(world, kind):
    before, world.disk_failure = picture(world), "the disk is full"
    (refusal,) = world.operate(kind, **CHANGES[kind](world))
    assert (http_status(refusal.code), "the disk is full" in str(refusal)) == (503, True)
    assert (picture(world), len(world.agents[0].running())) == (before, 1)
    world.disk_failure = None
    assert world.operate(kind, **CHANGES[kind](world)) == [None]
    after = picture(world)
    world.restart()
    assert picture(world) == after != before


def test_an_operator_is_answered_once_the_agent_has_the_change_or_is_lost(world):
    (agent,) = world.agents
    body = {"agent_id": ident(agent.id), "resources": [reserved(scalar("cpus", 1), "a")]}
    agent.paused = True
    answers = world.operate("RESERVE_RESOURCES", **body)
    assert answers == []
    agent.paused = False
    world.settle()
    assert answers == [None]
    agent.paused = True
    answers = world.operate("RESERVE_RESOURCES", **body)
    agent.disconnect()
    assert [http_status(refusal.code) for refusal in answers] == [503]


def test_a_removed_framework_ids_resources_are_offered_only_once_its_tasks_are_gone(world):
    (agent,), (framework,) = world.agents, world.frameworks
    heir, agent.paused = world.framework("b"), True
    world.operate("TEARDOWN", framework_id=ident(framework.id))
    assert heir.amount("cpus") == 3
    agent.paused = False
    world.settle()
    assert heir.amount("cpus") == 4


def test_a_damaged_record_is_named(world):
    world.disk["weights/a"] = b"heavy"
    with pytest.raises(StoreError, match="'weights/a' is damaged"):
        world.restart()


def test_a_fault_while_applying_a_change_still_answers_its_caller(world):
    answers = []
    world.owners.context.commit({}, lambda: 1 / 0, answers.append)
    with pytest.raises(ZeroDivisionError):
        world.settle()
    assert [http_status(refusal.code) for refusal in answers] == [500]


def test_an_update_takes_effect_although_the_stream_closes_while_it_is_written(world):
    (framework,) = world.frameworks
    record = world.cluster.frameworks[framework.id]
    answers = framework.send("UPDATE_FRAMEWORK", framework_info=framework.info | {"name": "new"})
    framework.disconnect()
    world.settle()
    assert (answers, record.info.name) == ([None], "new")
