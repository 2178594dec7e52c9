"""Agents and frameworks that leave and return, at awkward moments too."""

import pytest

from runrig._internal.master.api import metrics
from tests.master.world import World, plain
from tests.support.builders import ident, launch, scalars

NOT_PARTITION_AWARE = {"capabilities": [{"type": "MULTI_ROLE"}]}


def listed(world, group):
    tasks = world.view.all_task_lists()[group]
    return {task.task_id.value: task.state for task in tasks}


def metric(world, name):
    return metrics.snapshot(world.cluster)[f"master/{name}"]


def cut_off(world, agent):
    agent.disconnect()
    config = world.config
    world.advance(config.agent_ping_timeout * (config.max_agent_ping_timeouts + 2))
    assert agent.id in world.agents_in("UNREACHABLE")


def states_told(framework):
    return [event.update.status.state for event in framework.events if event.update]


@pytest.fixture
def world():
    world = World()
    world.agent()
    return world


def classic_framework(world):
    framework = world.framework("a")
    framework.info |= NOT_PARTITION_AWARE
    framework.subscribe()
    world.settle()
    return framework


def test_a_task_that_its_unreachable_agent_returns_without_is_gone_and_its_id_is_free(world):
    (agent,), framework = world.agents, world.framework("a")
    kept, lost = framework.launch(2)
    cut_off(world, agent)
    del agent.tasks[framework.id, lost]
    agent.connect()
    world.settle()
    assert listed(world, "tasks") == {kept: "TASK_RUNNING"}
    assert listed(world, "unreachable_tasks") == {}
    assert listed(world, "completed_tasks") == {lost: "TASK_GONE"}
    assert (framework.statuses[lost].state, metric(world, "tasks_gone")) == ("TASK_GONE", 1)
    offers = framework.held()
    framework.answer(
        offers, launch(framework.task(offers[0], scalars(cpus=1), task_id=ident(lost)))
    )
    assert framework.statuses[lost].state == "TASK_RUNNING"


def test_a_task_is_lost_only_once_without_partition_awareness(world):
    (agent,), framework = world.agents, classic_framework(world)
    (task,) = framework.launch()
    cut_off(world, agent)
    assert (metric(world, "tasks_lost"), metric(world, "tasks_unreachable")) == (1, 0)
    agent.crash()
    agent.connect()
    world.settle()
    assert listed(world, "completed_tasks") == {task: "TASK_LOST"}
    assert states_told(framework) == ["TASK_RUNNING", "TASK_LOST"]
    assert metric(world, "tasks_lost") == 1


@pytest.mark.parametrize(
    ("kind", "state"), [("TEARDOWN", "TASK_KILLED"), ("MARK_AGENT_GONE", "TASK_GONE_BY_OPERATOR")]
)
def test_an_unreachable_task_completes_in_a_final_state(world, kind, state):
    (agent,), framework = world.agents, world.framework("a")
    (task,) = framework.launch()
    cut_off(world, agent)
    assert metric(world, "tasks_unreachable") == 1
    world.operate(kind, agent_id=ident(agent.id), framework_id=ident(framework.id))
    assert listed(world, "completed_tasks") == {task: state}
    assert metric(world, f"tasks_{state[5:].lower()}") == 1
    assert metric(world, "tasks_unreachable") == 0


def test_only_the_latest_unreachable_tasks_are_remembered():
    world = World(max_unreachable_tasks_per_framework=2)
    agent, framework = world.agent(), world.framework("a")
    _, *latest = framework.launch(3)
    cut_off(world, agent)
    assert list(listed(world, "unreachable_tasks")) == latest
    world.operate("MARK_AGENT_GONE", agent_id=ident(agent.id))
    assert list(listed(world, "completed_tasks")) == latest


def subscribe_slowly(world, framework):
    """The failover timeout runs out while the subscription is on its way to the disk."""
    framework.disconnect()
    world.advance(9)
    framework.subscribe()
    world.master.set_time(world.master.now + 2)
    world.master.tick()


def test_a_framework_that_returns_in_time_is_not_removed_because_the_disk_is_slow(world):
    framework = world.framework("a", failover_timeout=10)
    (task,) = framework.launch()
    subscribe_slowly(world, framework)
    world.advance(60)
    assert framework.stream
    assert listed(world, "tasks") == {task: "TASK_RUNNING"}


def test_a_framework_whose_return_cannot_be_written_is_still_removed_in_the_end(world):
    framework = world.framework("a", failover_timeout=10)
    subscribe_slowly(world, framework)
    world.disk_failure = "the disk is full"
    world.settle()
    world.disk_failure = None
    world.advance(60)
    assert list(world.cluster.removed_framework_ids) == [framework.id]


def test_an_agent_is_announced_as_lost_once_however_slow_the_disk_is(world):
    (agent,), framework = world.agents, world.framework("a")
    agent.disconnect()
    for _ in range(world.config.max_agent_ping_timeouts + 3):
        world.master.set_time(world.master.now + world.config.agent_ping_timeout + 1)
        world.master.tick()
    world.settle()
    assert sum(event.type == "FAILURE" for event in framework.events) == 1
    assert metric(world, "slave_removals") == 1


def test_only_an_operation_whose_agent_is_named_and_awaited_is_recovering(world):
    (agent,), framework = world.agents, world.framework("a")
    world.restart()
    framework.subscribe()
    world.settle()
    asked = {"operation_id": ident("op")}
    framework.call(
        "RECONCILE_OPERATIONS", operations=[asked | {"agent_id": ident(agent.id)}, asked]
    )
    told = [e.update_operation_status for e in framework.events if e.update_operation_status]
    assert [update.status.state for update in told] == ["OPERATION_RECOVERING", "OPERATION_UNKNOWN"]


def test_repeats_are_held_back_only_from_a_framework_that_is_working_up_to_them(world):
    (agent,), framework = world.agents, world.framework("a")
    acknowledge, framework._acknowledge = framework._acknowledge, lambda *_: None
    skipped, answered, later = framework.launch(3, cpus=0.5)
    status = plain(framework.statuses[answered])
    acknowledge("ACKNOWLEDGE", status, "task_id", status["uuid"])

    def repeated():
        framework.statuses.clear()
        for name in (skipped, later):
            agent._repeat((framework.id, name))
        world.settle()
        return list(framework.statuses)

    assert repeated() == [skipped]
    world.advance(3)
    assert repeated() == [skipped, later]


def test_an_agent_on_record_returns_although_the_disk_is_full(world):
    (agent,) = world.agents
    world.restart()
    world.disk_failure = "the disk is full"
    agent.connect()
    world.agent()
    assert list(world.cluster.agents) == [agent.id]
