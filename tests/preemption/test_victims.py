"""Which work is covered, and which is asked for."""

import pytest

from runrig._internal.net.link import messages
from tests.master.world import want
from tests.preemption.scenes import AWARE, GRACE, borrower, driven, lending, run
from tests.support.builders import ident, reserved, scalar, scalars


def asked(world, framework):
    world.advance(1)
    return set(framework.victims())


def test_an_urgent_request_displaces_its_own_roles_cheaper_task():
    world = lending()
    owner, tasks = borrower(world, role="owner")
    owner.request(want())
    assert asked(world, owner) == set()
    owner.request(want(priority=1))
    assert asked(world, owner) == {tasks[-1]}


def test_requests_are_covered_one_unit_at_a_time_and_a_gang_only_whole():
    world = lending(guarantees={"owner": 2})
    guest, tasks = borrower(world)
    owner = driven(world, "owner", want(count=3, gang=True))
    assert asked(world, guest) == set()
    owner.request(want(count=3))
    assert asked(world, guest) == set(tasks[2:])


def test_reservations_fill_a_guarantee_first():
    world = lending(resources="cpus:4;cpus(owner):1;mem:1024", guarantees={"owner": 3})
    guest, tasks = borrower(world)
    owner = driven(world, "owner")
    owner.request(want(count=9))
    (offer,) = owner.held()
    task = owner.task(offer, [reserved(scalar("cpus", 1), "owner", "STATIC"), scalar("mem", 64)])
    owner.answer([offer], {"type": "LAUNCH", "launch": {"task_infos": [task]}})
    assert asked(world, guest) == set(tasks[2:])


def test_work_must_use_what_the_guarantee_names_and_fit_in_all_of_it():
    world = lending(guarantees={})
    guest, _ = borrower(world)
    world.quota("owner", {"cpus": 4, "mem": 100})
    world.quota("other", {"disk": 100})
    driven(world, "owner", want(mem=101))
    driven(world, "other", want())
    assert asked(world, guest) == set()


def test_what_an_ancestor_has_not_given_its_children_covers_its_descendants():
    world = lending(guarantees={"eng": 3, "eng/a": 1})
    guest, tasks = borrower(world)
    driven(world, "eng/b/deep", want(count=4))
    assert asked(world, guest) == set(tasks[2:])


def test_the_role_with_the_largest_debt_pays_first():
    world = lending(resources="cpus:8;mem:2048", guarantees={"owner": 3, "a": 1, "b": 1})
    deep, deep_tasks = borrower(world, 6, role="a")
    slight, _ = borrower(world, 2, role="b")
    driven(world, "owner", want(count=2))
    assert (asked(world, deep), set(slight.victims())) == (set(deep_tasks[-2:]), set())


def test_a_role_in_the_dead_zone_has_no_debt_but_may_still_pay():
    world = lending(resources="cpus:12;mem:2048", guarantees={"owner": 1, "a": 11})
    guest, tasks = borrower(world, 12, role="a")
    driven(world, "owner", want())
    assert asked(world, guest) == {tasks[-1]}
    assert world.preemptor.view(world.cluster.now).role_shares["a"].debt == {}


def test_the_victim_that_loses_least_goes_and_unneeded_ones_are_spared():
    world = lending(resources="cpus:4;mem:2048")
    guest, [large] = borrower(world, 1, cpus=3)
    world.advance(100)
    [small] = run(guest)
    owner = driven(world, "owner", want(1))
    assert asked(world, guest) == {small}
    owner.request(want(3))
    assert asked(world, guest) == {large}


def test_offers_are_rescinded_before_any_task_is_asked_for():
    world = lending()
    guest, _ = borrower(world, 2)
    hoarder = world.framework("other")
    owner = driven(world, "owner", want(2))
    assert (asked(world, guest), hoarder.amount("cpus"), owner.amount("cpus")) == (set(), 0, 2)


def test_nothing_is_claimed_for_what_the_claimants_own_offers_hold():
    world = lending(2)
    guest, _ = borrower(world, agent=world.agents[0])
    owner = world.framework("owner", capabilities=[AWARE], suppressed=True)
    owner.request(want(count=4))
    owner.call("UNSUPPRESS")
    held = set(owner.offers)
    world.advance(10)
    assert (guest.victims(), set(owner.offers)) == ({}, held)


def test_only_resources_that_the_claimant_may_use_count():
    world = lending(resources="cpus:1;cpus(guest):3;mem:1024")
    guest = world.framework("guest", capabilities=[AWARE])
    (offer,) = guest.held()
    sizes = [scalars(cpus=1), [reserved(scalar("cpus", 3), "guest", "STATIC")]]
    tasks = [guest.task(offer, resources) for resources in sizes]
    guest.answer([offer], {"type": "LAUNCH", "launch": {"task_infos": tasks}})
    driven(world, "owner", want(count=4))
    assert asked(world, guest) == {tasks[0]["name"]}


def test_what_is_on_its_way_out_is_counted_for_one_grace():
    world = lending()
    guest, tasks = borrower(world)
    world.agents[0].ignores_kills = True
    guest.call("KILL", task_id=ident(tasks[0]))
    driven(world, "owner", want())
    assert asked(world, guest) == set()
    world.advance(GRACE)
    assert set(guest.victims()) == {tasks[0]}


def test_a_gang_is_one_victim():
    world = lending(2)
    guest = driven(world, "guest")
    run(guest, 3, world.agents[0]), run(guest, 3, world.agents[1])
    gang = [task for agent in world.agents for task in run(guest, 1, agent, gang_id="g")]
    driven(world, "owner", want(count=2))
    assert asked(world, guest) == set(gang)


def test_a_gangs_claim_is_planned_whole_or_not_at_all():
    world = lending(2, guarantees={"owner": 5, "kept": 4})
    borrower(world, role="kept", agent=world.agents[0])
    guest, tasks = borrower(world)
    owner = driven(world, "owner", want(count=5, gang=True))
    assert asked(world, guest) == set()
    owner.request(want(count=4, gang=True))
    assert asked(world, guest) == set(tasks)
    world.advance(GRACE)
    assert owner.amount("cpus") == 4


@pytest.mark.parametrize(("cpus", "shut_down"), [(1, False), (4, True)])
def test_an_executor_is_shut_down_only_if_its_resources_are_needed(cpus, shut_down):
    world = lending()
    guest = world.framework("guest", capabilities=[AWARE])
    executor = {"executor_id": ident("e"), "command": {"value": "x"}, "resources": scalars(cpus=2)}
    guest.launch(2, executor=executor)
    guest.call("SUPPRESS")
    owner = driven(world, "owner", want(cpus))
    world.advance(GRACE + 1)
    assert (len(world.preempted()), not world.agents[0].executors) == (
        2 if shut_down else 1,
        shut_down,
    )
    assert owner.amount("cpus") == cpus


def test_under_a_binding_limit_the_victim_may_be_on_another_agent():
    world = lending(2, guarantees={})
    world.quota("q", {"cpus": 2}, {"cpus": 2})
    world.quota("q/b", {"cpus": 1})
    sibling, tasks = borrower(world, 2, role="q/a", agent=world.agents[0])
    owner = driven(world, "q/b", want(agent_id=ident(world.agents[1].id)))
    sibling.request(want(count=9))
    world.advance(GRACE + 1)
    assert (world.preempted(), owner.amount("cpus"), sibling.offers) == ([tasks[-1]], 1, {})


def test_a_round_asks_for_no_more_than_its_limit_but_one_claim_always_passes():
    world = lending(
        resources="cpus:8;mem:2048", guarantees={"owner": 8}, preemption_round_limit=0.25
    )
    guest, _ = borrower(world, 8)
    owner = driven(world, "owner", want(count=5))
    assert [len(guest.victims()), len(asked(world, guest)), len(asked(world, guest))] == [2, 4, 5]
    owner.request()
    world.advance(1)
    owner.request(want(count=6, gang=True))
    assert len(asked(world, guest)) == 6


def test_grace_and_minimum_run_are_set_per_role_and_inherited():
    world = lending(preemption_max_kill_grace=7.0)
    world.quota("guests", grace_seconds=3, min_run_seconds=20)
    guest, tasks = borrower(world, 1, role="guests/one", cpus=4)
    started = world.cluster.now - 1
    driven(world, "owner", want())
    world.advance(18)
    assert guest.victims() == {}
    world.advance(10)
    assert world.agents[0].preempted == [(tasks[0], started + 23)]
    (order,) = [o for o in world.agents[0].obeyed if isinstance(o, messages.Preempt)]
    assert order.max_grace == 7


@pytest.mark.parametrize(("balance", "expected"), [(False, 0), (True, 6)])
def test_balancing_preempts_to_weighted_shares_and_no_further(balance, expected):
    world = lending(
        resources="cpus:8;mem:2048", guarantees={}, preemption_balance=balance, weights={"late": 3}
    )
    early, _ = borrower(world, 8, role="early")
    early.request(want(count=9))
    late = driven(world, "late", want(count=9))
    for _ in range(100):
        world.advance(1)
        if late.offers:
            late.launch(int(late.amount("cpus")))
    assert (len(world.preempted()), early.offers) == (expected, {})
