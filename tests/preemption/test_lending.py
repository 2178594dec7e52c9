"""What is lent, and to whom; frameworks that state no demand; earmarks and their back-off."""

import itertools

from tests.master.world import want
from tests.preemption.scenes import AWARE, GRACE, borrower, driven, lending, run
from tests.support.builders import ident


def test_a_guarantee_is_not_lent_while_a_framework_without_requests_is_unsuppressed():
    world = lending(guarantees={"owner": 3})
    owner = world.framework("owner")
    owner.answer(owner.held(), refuse=3600)
    guest = world.framework("guest")
    assert guest.amount("cpus") == 1
    owner.call("SUPPRESS")
    assert guest.amount("cpus") == 4


def test_only_the_part_that_is_requested_is_kept():
    world = lending()
    owner = world.framework("owner")
    owner.request(want(count=3))
    owner.answer(owner.held(), refuse=3600)
    world.advance(1)
    guest = world.framework("guest")
    assert guest.amount("cpus") == 1
    owner.request()
    world.advance(1)
    assert guest.amount("cpus") == 4


def test_a_role_that_is_not_preemptible_borrows_no_guarantee_and_its_tasks_are_spared():
    world = lending(guarantees={"owner": 1})
    world.quota("safe", preemptible=False)
    guest, _ = borrower(world, 3, role="safe/inner")
    guest.request(want())
    assert guest.offers == {}
    world.quota("owner", {"cpus": 4})
    driven(world, "owner", want(4))
    world.advance(60)
    assert world.preempted() == []


def test_an_implicit_claim_takes_one_agent_a_round_and_gets_all_that_is_free_there():
    world = lending(3, "cpus:4;mem:1024;ports:[1-9]", {"owner": 6})
    guest, _ = borrower(world, 12)
    owner = world.framework("owner")
    assert len(guest.victims()) == 4
    world.advance(1)
    assert len(guest.victims()) == 6
    owner.answer(owner.held(), refuse=3600)
    world.advance(GRACE + 1)
    assert len(world.preempted()) == 6
    with_cpus = [o for o in owner.held() if any(r.name == "cpus" for r in o.resources)]
    assert [{r.name for r in offer.resources} for offer in with_cpus] == 2 * [
        {"cpus", "mem", "ports"}
    ]
    assert owner.amount("cpus") == 6


def test_an_earmark_keeps_its_free_part_and_is_offered_past_filters():
    world = lending()
    owner = driven(world, "owner", want(4))
    owner.answer(owner.held(), refuse=3600)
    owner.request()
    world.advance(1)
    guest, _ = borrower(world, 2)
    owner.request(want(3))
    world.advance(1)
    guest.request(want())
    assert guest.offers == {}
    world.advance(GRACE)
    assert (owner.amount("cpus"), guest.amount("cpus")) == (3, 0)


def test_a_declined_earmark_backs_off_doubling_up_to_five_minutes():
    world = lending(preemption_grace=0.0, offer_hold=3600.0)
    guest, _ = borrower(world, 1, cpus=4)
    owner, times = driven(world, "owner", want(4)), []
    for _ in range(1300):
        world.advance(1)
        if owner.offers:  # It looks away for long enough that the room is lent again.
            times.append(world.cluster.now)
            owner.send("SUPPRESS")
            owner.answer(owner.held())
            world.advance(1)
            run(guest, cpus=4)
            owner.call("UNSUPPRESS")
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    for gap, backoff in zip(gaps[:8], [5, 10, 20, 40, 80, 160, 300, 300], strict=True):
        assert backoff <= gap <= backoff + 4


def test_an_unused_earmark_lapses_after_the_hold():
    world = lending(preemption_grace=0.0)
    borrower(world)
    owner = driven(world, "owner", want())
    world.advance(1)
    (offer,) = owner.offers
    world.advance(30)
    assert offer not in owner.offers


def test_an_implicit_claim_that_is_declined_asks_for_nothing_more():
    world = lending(guarantees={"owner": 2})
    guest, _ = borrower(world)
    guest.request(want(count=9))
    owner = world.framework("owner")
    for _ in range(100):
        world.advance(5)
        owner.answer(owner.held(), refuse=5)
    assert (len(world.preempted()), guest.offers) == (2, {})


def test_observing_holds_guarantees_idle_and_only_reports():
    world = lending(guarantees={}, preemption="observe")
    guest, tasks = borrower(world, notice_signal=10)
    world.quota("owner", {"cpus": 2})
    driven(world, "owner", want())
    world.advance(60)
    (work,) = world.preemptor.notices
    assert [part.name for part in work.parts] == [tasks[-1]]
    assert (guest.victims(), world.preempted()) == ({}, [])
    assert "Notice" not in {type(order).__name__ for order in world.agents[0].obeyed}


def test_after_a_restart_nothing_is_lent_or_claimed_until_the_agents_are_back():
    world = lending(2, agent_reregister_timeout=100.0)
    guest, _ = borrower(world, agent=world.agents[0])
    owner = driven(world, "owner", want(agent_id=ident(world.agents[0].id)))
    world.advance(10)
    world.restart()
    world.agents[0].connect()
    for framework in (guest, owner):
        framework.subscribe()
    world.settle()
    owner.request(want())
    world.advance(99)
    assert (guest.victims(), world.ledger.lending.is_on) == ({}, False)
    world.advance(1 + GRACE - 1)
    assert (len(guest.victims()), world.preempted()) == (1, [])


def test_that_a_framework_has_requested_outlives_the_master():
    world = lending()
    owner = world.framework("owner", capabilities=[AWARE], suppressed=True)
    owner.request()
    world.restart()
    world.agents[0].connect()
    owner.subscribe()
    world.settle()
    owner.answer(owner.held(), refuse=3600)
    assert world.framework("guest").amount("cpus") == 4


def test_what_a_limit_forbids_beside_covered_tasks_keeps_nothing_from_being_lent():
    world = lending()
    world.quota("owner", {"cpus": 4}, {"mem": 150})
    owner, _ = borrower(world, 1, role="owner")
    owner.request(want(count=3))
    world.advance(2)
    assert (owner.amount("cpus"), world.framework("guest").amount("cpus")) == (1, 2)
