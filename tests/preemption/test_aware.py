"""The default, --preemption=aware: only frameworks that accept preemption borrow."""

import asyncio

import pytest

from runrig._internal.master.api import explain
from runrig.wire.master import Call
from tests.master.world import World, decode, want
from tests.preemption.scenes import AWARE, DRIVEN, GRACE, borrower, driven, lending, run
from tests.support.builders import ident


def aware(*arguments, **flags):
    return lending(*arguments, preemption="aware", **flags)


def mesos_framework(world, role):
    """Return a framework that states its demand, so that it takes no more than a test asks."""
    framework = world.framework(role, capabilities=[DRIVEN])
    framework.request()
    return framework


def test_by_default_an_idle_guarantee_is_lent_and_won_back():
    world = World(preemption_round_limit=1.0)
    world.agent()
    world.quota("owner", {"cpus": 4})
    _, tasks = borrower(world)
    owner = world.framework("owner")
    world.advance(GRACE + 2)
    assert sorted(world.preempted()) == sorted(tasks)
    assert owner.amount("cpus") == 4


def test_a_mesos_framework_borrows_nothing():
    world = aware(guarantees={"owner": 3})
    driven(world, "elsewhere")
    assert world.framework("guest").amount("cpus") == 1


def test_a_mesos_framework_is_never_a_victim():
    world = aware(guarantees={})
    run(mesos_framework(world, "guest"), 3)
    _, (borrowed,) = borrower(world, 1)
    world.quota("owner", {"cpus": 4})
    driven(world, "owner", want(count=4))
    world.advance(10 * GRACE)
    assert world.preempted() == [borrowed]


def test_a_mesos_frameworks_tasks_fill_their_guarantee_before_more_urgent_ones():
    world = aware(guarantees={"owner": 2, "mixed": 2})
    run(mesos_framework(world, "mixed"), 2)
    _, urgent = borrower(world, 2, role="mixed", priority=100)
    driven(world, "owner", want(count=2))
    world.advance(GRACE + 2)
    assert sorted(world.preempted()) == sorted(urgent)


def test_borrowers_do_not_shut_a_mesos_framework_out_of_what_nobody_is_guaranteed():
    world = aware(guarantees={"owner": 2})
    guest, _ = borrower(world, 4)
    classic = mesos_framework(world, "classic")
    classic.request(want(count=4))
    (agent,) = world.agents
    for key in agent.running():
        agent.finish(key)
        world.settle()
        if classic.held():
            classic.launch()
    assert len(classic.statuses) == 2
    guest.request(want(count=4))
    assert guest.amount("cpus") == 2


@pytest.mark.parametrize("is_aware_at_first", [True, False])
def test_a_framework_that_drops_the_capability_or_gains_it_keeps_no_loan(is_aware_at_first):
    world = aware(guarantees={})
    guest = driven(world, "guest") if is_aware_at_first else mesos_framework(world, "guest")
    tasks = run(guest, 4)
    kept = [each for each in guest.info["capabilities"] if each["type"] != AWARE]
    guest.info["capabilities"] = kept if is_aware_at_first else [*kept, {"type": AWARE}]
    guest.subscribe()
    world.quota("owner", {"cpus": 4})
    mesos_framework(world, "owner").request(want(count=4))
    world.advance(2 * GRACE)
    assert sorted(world.preempted()) == sorted(tasks)


def test_a_guarantee_that_is_lent_within_a_role_tree_is_not_counted_twice():
    world = aware(guarantees={"lab": 3, "lab/owner": 2})
    borrower(world, 3, role="lab/guest")
    classic = mesos_framework(world, "classic")
    classic.request(want(count=4))
    assert classic.amount("cpus") == 1


@pytest.mark.parametrize(("mode", "is_off"), [("off", True), ("observe", True), ("aware", None)])
def test_explain_says_when_lending_is_off(mode, is_off):
    world = lending(preemption=mode)
    guest = mesos_framework(world, "guest")
    call = decode(Call.Explain, {"framework_id": ident(guest.id), "request": want()})
    (reason,) = asyncio.run(explain.explain(world.view, call))["reasons"]
    assert (reason.type, reason.lending_is_off) == ("HELD_FOR_GUARANTEE", is_off)
    assert ("lending is off" in reason.message) == bool(is_off)
