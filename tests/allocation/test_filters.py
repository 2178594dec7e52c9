"""Filters do not pile up, and none ends early."""

from tests.master.world import World


def test_refusing_the_same_leftovers_again_and_again_keeps_one_filter():
    world = World()
    agent, framework = world.agent(), world.framework("a")
    for _ in range(20):
        (task,) = framework.launch(refuse=1e6)
        agent.finish((framework.id, task))
        world.advance(1)
    (filters,) = world.ledger.framework_roles[framework.id]["a"].filters.values()
    assert len(filters) == 1


def test_a_long_filter_outlasts_a_larger_short_one():
    world = World()
    agent, framework = world.agent(), world.framework("a")
    (task,) = framework.launch(refuse=100)
    agent.finish((framework.id, task))
    world.settle()
    framework.answer(framework.held(), refuse=5)
    world.advance(6)
    framework.launch()
    world.advance(90)
    assert framework.held() == []
    world.advance(10)
    assert framework.amount("cpus") == 3
