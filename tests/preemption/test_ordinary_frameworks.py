"""Claims by and beside frameworks that are offered all that is free, not only what they request."""

import pytest

from tests.master.world import want
from tests.preemption.scenes import AWARE, GRACE, borrower, driven, lending, run
from tests.support.builders import ident


def ordinary(world, role, *requests):
    framework = world.framework(role, capabilities=[AWARE], suppressed=True)
    framework.request(*requests)
    framework.call("UNSUPPRESS")
    return framework


def deadlines(world):
    asks = world.preemptor.notices
    return {part.name: ask.deadline for work, ask in asks.items() for part in work.parts}


def test_an_offer_that_is_larger_than_its_request_gives_the_rest_to_another_claim():
    world = lending(guarantees={"a": 1, "b": 3})
    first = ordinary(world, "a", want())
    assert first.amount("cpus") == 4
    second = driven(world, "b", want(3))
    world.advance(2)
    assert (first.amount("cpus"), second.amount("cpus")) == (1, 3)


def test_an_offer_that_holds_one_request_does_not_keep_its_framework_from_the_next():
    world = lending()
    borrower(world, 2)
    owner = ordinary(world, "owner", want(1), want(3))
    world.advance(GRACE + 2)
    assert (len(world.preempted()), owner.amount("cpus")) == (2, 4)


def test_what_comes_with_an_earmark_is_rescinded_before_a_task_is_asked_for():
    world = lending(resources="cpus:5;mem:1024", guarantees={"a": 1, "b": 2})
    guest, _ = borrower(world, 2, priority=1)
    run(guest, cpus=3)
    first = ordinary(world, "a", want())
    world.advance(GRACE + 2)
    assert first.amount("cpus") == 3
    second = driven(world, "b", want(2))
    world.advance(2)
    assert (guest.victims(), first.amount("cpus"), second.amount("cpus")) == ({}, 1, 2)


def test_the_uncovered_part_of_an_offer_gives_way_to_a_claim():
    world = lending(guarantees={"a": 1, "b": 3})
    first = driven(world, "a", want(count=4))
    second = driven(world, "b", want(3))
    world.advance(2)
    assert (first.amount("cpus"), second.amount("cpus")) == (1, 3)


def test_a_request_that_its_own_offer_holds_keeps_nothing_else_from_being_lent():
    world = lending(2, guarantees={"owner": 8})
    owner = ordinary(world, "owner", want(4))
    owner.answer(owner.held(world.agents[1]), refuse=3600)
    world.advance(2)
    assert world.framework("guest").amount("cpus") == 4


def test_an_implicit_claim_does_not_back_off_when_its_earmark_is_used():
    world = lending(2, guarantees={"owner": 8})
    borrower(world, 8)
    owner = world.framework("owner")
    owner.answer(owner.held(), refuse=3600)
    world.advance(GRACE + 0.5)
    owner.launch(4)
    world.advance(2)
    assert len(world.preempted()) == 8


def test_implicit_claims_stand_while_the_frameworks_of_a_role_alternate():
    world = lending(3, guarantees={"owner": 12})
    borrower(world, 12)
    owners = [world.framework("owner") for _ in range(2)]
    world.agent("mem:512")
    world.advance(3)
    first = deadlines(world)
    assert len(first) == 12
    for _ in range(8):
        for owner in owners:
            owner.answer(owner.held(), refuse=1)
        world.advance(1)
        assert deadlines(world) == first


@pytest.mark.parametrize("crowded", [0, 1])
def test_an_implicit_claim_keeps_its_victims_when_an_offer_beside_them_is_declined(crowded):
    world = lending(2, guarantees={"owner": 3})
    guest, _ = borrower(world, 4, agent=world.agents[crowded])
    run(guest, 3, world.agents[1 - crowded])
    owner = world.framework("owner")
    world.advance(2)
    first = deadlines(world)
    owner.answer(owner.held(), refuse=3600)
    world.advance(3)
    assert len(first) == 2 and deadlines(world) == first


@pytest.mark.parametrize("released", [0, 1, 2])
def test_an_implicit_claim_that_needs_less_keeps_the_rest_of_its_victims(released):
    world = lending(3, guarantees={"owner": 3})
    guest = driven(world, "guest")
    tasks = [run(guest, 4, agent) for agent in world.agents]
    world.framework("owner")
    world.advance(2)
    first = deadlines(world)
    guest.call("KILL", task_id=ident(tasks[released][0]))
    world.advance(2)
    assert len(deadlines(world)) == 2 and deadlines(world).items() < first.items()


@pytest.mark.parametrize("mode", ["off", "on"])
def test_an_old_offer_stays_if_a_guarantee_would_keep_its_room_from_the_requester(mode):
    world = lending(preemption=mode)
    owner = world.framework("owner")
    held = set(owner.offers)
    driven(world, "guest", want())
    world.advance(25)
    assert set(owner.offers) == held


def test_an_old_offer_that_holds_a_covered_request_is_not_lent():
    world = lending()
    owner = driven(world, "owner", want(4))
    guest = driven(world, "guest", want())
    world.advance(25)
    assert (owner.amount("cpus"), [e for e in guest.events if e.offers]) == (4, [])


def test_an_old_offer_of_a_guarantee_that_nobody_asks_for_is_lent():
    world = lending()
    ordinary(world, "owner")
    guest = driven(world, "guest", want())
    world.advance(6)
    assert guest.amount("cpus") == 1
