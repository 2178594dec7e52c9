"""How fast silent agents are given up, how many, and how long they are remembered."""

import itertools

import pytest
from msgspec.structs import replace

from runrig._internal.master.core.settings import Rate
from runrig._internal.scheduling import audit
from tests.master.world import World
from tests.support.builders import ident
from tests.support.waiting import eventually

PINGS = {"agent_ping_timeout": 1, "max_agent_ping_timeouts": 2}


def silenced(count, **flags):
    world = World(**PINGS, **flags)
    for _ in range(count):
        world.agent().paused = True
    return world


def test_removals_keep_to_the_rate_limit():
    world = silenced(4, agent_removal_rate_limit=Rate(2, 60))
    world.advance(200)
    times = list(world.agents_in("UNREACHABLE").values())
    assert [round(b - a) for a, b in itertools.pairwise(times)] == [30, 30, 30]


def test_an_agent_that_answers_while_it_waits_for_removal_keeps_its_tasks():
    world = World(**PINGS, agent_removal_rate_limit=Rate(1, 60))
    first, second = world.agent(), world.agent()
    framework = world.framework("a")
    (task,) = framework.launch(agent=second)
    first.paused = second.paused = True
    world.advance(10)
    second.paused = False
    world.advance(100)
    assert list(world.agents_in("UNREACHABLE")) == [first.id]
    assert framework.statuses[task].state == "TASK_RUNNING"
    assert world.cluster.stats.counters["slave_unreachable_canceled"] == 1


def test_an_id_whose_agent_lives_on_under_another_is_removed_for_good():
    world = World(**PINGS)
    first, framework = world.agent(), world.framework("a", capabilities=["PARTITION_AWARE"])
    (task,) = framework.launch(agent=first)
    second = world.agent()
    first.paused, second.info = True, replace(first.info, id=second.info.id)
    second.connect()
    world.advance(10)
    assert (list(world.cluster.agents), world.agents_in("UNREACHABLE")) == ([second.id], {})
    assert framework.statuses[task].state == "TASK_LOST"


def test_agents_that_do_not_return_after_a_restart_keep_to_the_rate_limit_too():
    world = silenced(3, agent_removal_rate_limit=Rate(1, 60), agent_reregister_timeout=5)
    world.restart()
    world.advance(70)
    assert (len(world.agents_in("UNREACHABLE")), len(world.agents_in("RECOVERED"))) == (2, 1)


@pytest.mark.parametrize(("limit", "removed"), [(0.5, 1), (0.49, 0)])
def test_a_master_that_misses_too_many_agents_exits_and_removes_none(limit, removed):
    world = World(recovery_agent_removal_limit=limit, agent_reregister_timeout=5)
    returning, _ = world.agent(), world.agent()
    world.restart()
    returning.connect()
    world.advance(6)
    assert len(world.agents_in("UNREACHABLE")) == removed
    assert ("1 of 2 agents have not returned" in (world.fatal or "")) == (not removed)


def test_an_agent_whose_return_is_being_written_is_not_given_up():
    world = World(agent_reregister_timeout=5)
    agent = world.agent()
    world.framework("a").launch()
    world.restart()
    agent.connect()
    world.master.set_time(world.master.now + 6)
    world.settle()
    assert (list(world.cluster.agents), world.cluster.stats.counters["slave_removals"]) == (
        [agent.id],
        0,
    )


def test_unreachable_and_gone_agents_are_forgotten_with_age_and_adopted_if_they_return():
    world = World(**PINGS, registry_max_agent_age=100, registry_gc_interval=10)
    silent, gone = world.agent(), world.agent()
    framework = world.framework("a")
    (task,) = framework.launch(agent=silent)
    world.operate("MARK_AGENT_GONE", agent_id=ident(gone.id))
    silent.paused = True
    world.advance(95)
    assert (len(world.agents_in("UNREACHABLE")), len(world.agents_in("GONE"))) == (1, 1)
    world.advance(25)
    assert [key for key in world.disk if "agents/" in key] == []
    framework.call("RECONCILE", tasks=[{"task_id": ident(task)}])
    assert framework.statuses[task].state == "TASK_UNKNOWN"
    silent.paused = False
    silent.connect()
    world.settle()
    assert framework.statuses[task].state == "TASK_RUNNING"


@pytest.mark.parametrize("framework_first", [True, False])
@pytest.mark.parametrize("agent_fate", ["connected", "unreachable", "gone", "unreachable, gone"])
@pytest.mark.parametrize("framework_fate", ["connected", "disconnected", "removed"])
def test_tasks_in_every_state_outlive_every_fate_of_framework_and_agent(
    framework_fate, agent_fate, framework_first
):
    world = World(**PINGS)
    agent, framework = world.agent("cpus:8;mem:1024"), world.framework("a")
    states = ["STAGING", "STARTING", "RUNNING", "KILLING", "FINISHED", "FAILED", "KILLED"]
    names = framework.launch(len(states))
    framework._acknowledge = lambda *_: None
    for name, state in zip(names, states, strict=True):
        agent.finish((framework.id, name), f"TASK_{state}")
    world.settle()
    agent_id = agent.id

    def befall_framework():
        if framework_fate != "connected":
            framework.disconnect()
        if framework_fate == "removed":
            world.operate("TEARDOWN", framework_id=ident(framework.id))

    def befall_agent():
        if "unreachable" in agent_fate:
            agent.paused = True
            world.advance(10)
        if "gone" in agent_fate:
            world.operate("MARK_AGENT_GONE", agent_id=ident(agent_id))

    for step in (befall_framework, befall_agent)[:: 1 if framework_first else -1]:
        step()
        audit.check(world.ledger)
    del framework._acknowledge
    agent.paused = False
    agent.connect()
    framework.subscribe()
    world.advance(10)
    audit.check(world.ledger)
    survivors = 0 if framework_fate == "removed" or "gone" in agent_fate else 4
    assert len(agent.tasks) == survivors
    assert world.ledger.roles.root.allocated.get("cpus", 0) == 1000 * survivors


def test_the_whitelist_is_watched_and_read_as_people_save_it(cluster, tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_bytes(b"\xef\xbb\xbf# ours\r\n\r\n Agent2.Localhost \r\n")
    cluster.start(whitelist=f"file://{hosts}")
    second, framework = cluster.start_agent(), cluster.framework()
    framework.offer(agent=second)
    assert not cluster.agent_entry().get("offered_resources")
    hosts.write_text("agent1.localhost\n")
    framework.offer(agent=cluster.agent)
    eventually(lambda: not cluster.agent_entry(second).get("offered_resources"))


def test_a_master_over_its_removal_limit_says_so_and_exits(cluster):
    cluster.start(recovery_agent_removal_limit="0%", agent_reregister_timeout="100ms")
    cluster.agent.kill()
    cluster.master.kill()
    cluster.master.spawn()
    assert eventually(cluster.master.process.poll)
    assert "--recovery_agent_removal_limit=0%" in cluster.master.log.read_text()


def test_reviving_one_role_leaves_the_filters_of_another():
    world = World()
    world.agent()
    framework = world.framework("a", "b")
    while framework.held():
        framework.answer(framework.held(), refuse=3600)
        world.advance(2)
    framework.call("REVIVE", roles=["a"])
    assert [offer.allocation_info.role for offer in framework.held()] == ["a"]
    framework.answer(framework.held(), refuse=3600)
    world.advance(5)
    assert framework.held() == []
