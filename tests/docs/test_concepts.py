"""The worked preemption of docs/concepts.md, on the real cores."""

import pytest

from tests.jobs.rig import Rig


@pytest.fixture
def example():
    """The cluster after step 4."""
    rig = Rig("cpus:8;mem:16384")
    rig.world.quota("vision", {"cpus": 4, "mem": 8192})
    old = rig.submit(role="batch", cpus=4)
    sweep = rig.submit(role="batch", array="1-2", cpus=2)
    rig.advance(60)
    assert (len(rig.running(old)), len(rig.running(sweep))) == (1, 2)
    train = rig.submit(role="vision", cpus=2)
    rig.advance(14)
    assert (rig.state(train), len(rig.running())) == ("waiting", 3)
    return rig, old, sweep, train


def test_one_task_of_the_sweep_gives_way_and_runs_again(example):
    rig, old, sweep, train = example
    rig.advance(3)
    assert [len(rig.running(job)) for job in (old, sweep, train)] == [1, 1, 1]
    assert sum(rig.outcomes(sweep, index) == ["preempted"] for index in (1, 2)) == 1
    rig.finish(train)
    rig.advance(2)
    assert len(rig.running(sweep)) == 2


def test_the_ask_lapses_if_room_comes_free(example):
    rig, old, sweep, train = example
    running = rig.running(sweep)
    rig.finish(old)
    rig.advance(60)
    assert (rig.state(train), rig.running(sweep)) == ("running", running)
