"""A user's priority exchanges their own work, and costs nobody else anything."""

import functools
import random

import pytest

from runrig._internal.net.link import messages
from tests.master.world import want
from tests.preemption.lab import GRACE, OPERATOR, Lab
from tests.preemption.scenes import run

TWO = "cpus:2;mem:4096"
SETTLED = GRACE + 3


def guaranteed(cpus, *agents, **flags):
    lab = Lab(*agents, **flags)
    lab.role("ml", {"cpus": cpus})
    return lab


def claim_back(lab, cpus, **spec):
    """Let another role take its guarantee of so many CPUs."""
    lab.role("owner", {"cpus": cpus})
    job = lab.add("olga", cpus, role="owner", **spec)
    lab.advance(SETTLED)
    assert lab.counts(job) == [cpus]


# No sword


@pytest.mark.parametrize("guarantee", [2, 4])
def test_it_preempts_no_teammate_covered_or_not(guarantee):
    lab = guaranteed(guarantee)
    paper, rude = lab.add("ann", 4), lab.add("bob", 3, priority=1_000_000)
    lab.advance(90)
    assert lab.counts(paper, rude) == [4, 0] and not lab.losers()


def test_an_operators_ranks_a_job_across_the_role():
    lab = guaranteed(4)
    paper, urgent = lab.add("ann", 4, priority=100), lab.add(OPERATOR, 3, priority=1)
    lab.advance(SETTLED)
    assert lab.counts(paper, urgent) == [1, 3]


@pytest.mark.parametrize("grace", [0.0, float(GRACE)])
def test_it_preempts_the_users_own_and_gets_the_room_though_a_teammate_is_first_in_line(grace):
    lab = guaranteed(4, preemption_grace=grace)
    low, high = lab.add("bob", 2, priority=-1), lab.add("bob")
    theirs, waiting = lab.add("ann"), lab.add("cat", 3)
    urgent = lab.add("bob", priority=5)
    lab.advance(60)
    assert lab.counts(low, high, theirs, waiting, urgent) == [1, 1, 1, 0, 1]
    assert lab.losers() == [low]
    causes = [lab.task(low, index).cause or "" for index in (1, 2)]
    assert "own work of higher priority" in "".join(causes)


def test_it_takes_the_users_own_even_where_a_teammates_would_be_cheaper():
    lab = guaranteed(2)
    own, borrowed, urgent = lab.add("bob", 2), lab.add("ann", 2), lab.add("bob", 3, priority=5)
    lab.advance(60)
    assert lab.counts(own, borrowed, urgent) == [0, 2, 2]


def test_without_a_guarantee_nothing_is_preempted():
    lab = Lab()
    low, urgent = lab.add("bob", 4), lab.add("bob", priority=5)
    lab.advance(60)
    assert lab.counts(low, urgent) == [4, 0]


def test_a_gang_displaces_whole_or_not_at_all():
    lab = guaranteed(4, TWO, TWO)
    first, theirs = lab.add("bob", cpus=2), lab.add("ann", cpus=2)
    gang = lab.add("bob", cpus=2, nodes=2, priority=5)
    lab.advance(SETTLED)
    assert not lab.losers()
    lab.finish(theirs)
    lab.advance(SETTLED)
    assert lab.counts(first, gang) == [0, 2]


def test_covered_work_is_not_displaced_by_what_the_guarantee_could_not_cover():
    """Or the two would preempt each other for ever."""
    lab = guaranteed(2)
    small, large = lab.add("bob"), lab.add("bob", cpus=4, priority=1)
    lab.advance(90)
    assert lab.counts(small, large) == [1, 0] and not lab.losers()


def test_a_claim_does_not_take_its_users_more_urgent_work():
    lab = guaranteed(2)
    large, small = lab.add("bob", cpus=4, priority=1), lab.add("bob")
    lab.advance(90)
    assert lab.counts(small, large) == [0, 1] and not lab.losers()


def test_the_room_of_a_victim_that_has_ended_is_kept_while_another_is_slow_to():
    lab = guaranteed(4, "cpus:6;mem:4096")
    low, theirs = lab.add("bob", 2), lab.add("ann", 2)
    lab.add("gus", 2, role="guest")
    waiting, urgent = lab.add("cat", 2), lab.add("bob", cpus=2, priority=5)
    agent, held_up = lab.agents[0], []

    def obey(order, obey=agent.obey):
        if isinstance(order, messages.Preempt) and not held_up:
            held_up.append(functools.partial(obey, order))
        else:
            obey(order)

    agent.obey = obey
    lab.advance(SETTLED + 3)
    assert lab.counts(low, theirs, waiting, urgent) == [1, 2, 0, 0]
    held_up[0]()
    lab.advance(60)
    assert lab.counts(low, theirs, waiting, urgent) == [0, 2, 0, 1]
    warned = {order.task_id for order in agent.obeyed if isinstance(order, messages.Notice)}
    assert warned == set(lab.world.preempted()) and lab.losers() == [low, low]


def test_victims_with_different_deadlines_do_not_take_turns_for_ever():
    lab = guaranteed(2, TWO)
    low = lab.add("bob", 20)
    lab.add("bob", cpus=2, priority=5)
    lab.exit(lab.running(low)[0])
    lab.advance(60)
    assert lab.counts(low) == [0] and len(lab.losers()) <= 2


def test_room_that_comes_free_during_the_grace_goes_by_fair_order():
    lab = guaranteed(4)
    low, ending, waiting = lab.add("bob", 3), lab.add("ann"), lab.add("cat")
    urgent = lab.add("bob", priority=5)
    assert lab.asked()
    lab.finish(ending)
    assert lab.counts(low, waiting, urgent) == [3, 1, 0]


def test_rising_priorities_do_not_hold_room_for_ever():
    lab = guaranteed(4)
    lab.add("bob", cpus=4)
    waiting = lab.add("ann", cpus=4)
    second = lab.add("bob", cpus=4, priority=1)
    lab.advance(SETTLED)
    third = lab.add("bob", cpus=4, priority=2)
    lab.advance(SETTLED)
    assert lab.counts(second, third) == [1, 0]
    lab.finish(second)
    assert lab.counts(waiting, third) == [1, 0]


@pytest.mark.parametrize("is_contested", [False, True])
def test_it_takes_more_than_it_gives_up_only_if_nobody_waits_for_that(is_contested):
    lab = guaranteed(4)
    small = lab.add("bob")
    if is_contested:
        lab.add("ann", cpus=4)
    large = lab.add("bob", cpus=4, priority=5)
    lab.advance(SETTLED)
    assert lab.counts(small, large) == ([1, 0] if is_contested else [0, 1])


def test_it_wins_no_larger_part_of_a_lent_guarantee_but_chooses_what_takes_that_part():
    lab = Lab()
    lab.add("gus", 4, role="guest")
    low, theirs, high = lab.add("bob"), lab.add("ann", 3), lab.add("bob", 4, priority=5)
    lab.role("ml", {"cpus": 4})
    coverage = lab.world.preemptor.view(lab.now).coverage
    covered = {
        (request.user, request.need.own_priority): coverage.units(request)
        for taker in lab.world.ledger.requesting
        for request in taker.demand.requests
    }
    assert covered == {("bob", 0): 0, ("ann", 0): 3, ("bob", 5): 1}
    lab.advance(SETTLED)
    assert lab.counts(low) == [0] and sum(lab.counts(theirs, high)) == 4


def test_an_urgent_job_that_cannot_claim_holds_up_no_claim_that_was_killed_for():
    lab = guaranteed(2)
    guest = lab.add("gus", 8, role="guest")
    large, small = lab.add("bob", cpus=4, priority=5), lab.add("ann")
    lab.advance(700)
    assert lab.counts(large, small) == [0, 1] and lab.losers() == [guest]


def test_many_priorities_do_not_use_up_the_roles_reservations():
    lab = Lab(("cpus:4;mem:4096", "rack:a"), ("cpus:4;mem:4096", "rack:b"))
    lab.add("dan", cpus=4, on={"rack": "a"})
    lab.add("dan", cpus=2, on={"rack": "b"})
    for priority in range(6):
        lab.add("bob", cpus=4, on={"rack": "a"}, priority=priority)
    lab.add("ann", cpus=4, on={"rack": "b"})
    assert lab.counts(lab.add("dan")) == [0]


# No shield


def test_it_does_not_send_another_roles_claim_to_a_teammate():
    lab = Lab()
    older, younger = lab.add("ann", 2), lab.add("bob", 2, priority=1_000_000)
    claim_back(lab, 2)
    assert lab.counts(older, younger) == [2, 0]


@pytest.mark.parametrize("agents", [[], [TWO, TWO]])
@pytest.mark.parametrize("guarantee", [0, 3])
def test_the_users_least_urgent_stands_in_even_if_covered_or_elsewhere(agents, guarantee):
    lab = guaranteed(guarantee, *agents)
    low, middle = lab.add("bob", priority=-1), lab.add("bob")
    lab.add("ann")
    lab.add("bob", priority=5)
    claim_back(lab, 1)
    lab.advance(60)
    assert lab.losers() == [low] and lab.counts(middle) == [1]


def test_two_small_tasks_stand_in_for_a_large_one():
    lab = guaranteed(2)
    low = lab.add("bob", 2)
    lab.add("bob", cpus=2, priority=5)
    claim_back(lab, 2)
    lab.advance(60)
    assert lab.losers() == [low, low]


def test_tasks_stand_in_for_a_victim_whose_room_two_claims_share():
    lab = guaranteed(4)
    low, high = lab.add("bob", 2), lab.add("bob", cpus=2, priority=5)
    theirs, urgent = lab.add("ann"), lab.add(OPERATOR, priority=1)
    lab.advance(60)
    assert lab.counts(high, theirs, urgent) == [1, 1, 1] and lab.losers() == [low, low]


def test_nothing_stands_in_that_would_not_make_the_room():
    lab = Lab((TWO, "rack:a"), (TWO, "rack:b"))
    lab.add("bob", 2, on={"rack": "a"})
    lab.add("ann", on={"rack": "b"})
    high = lab.add("bob", priority=5, on={"rack": "b"})
    claim_back(lab, 1, on={"rack": "b"})
    assert lab.losers() == [high]


def test_the_queue_substitutes_no_other_users_task():
    lab = Lab()
    theirs, service = lab.add("ann", 3), lab.add("bob", service=True)
    claim_back(lab, 1)
    assert lab.counts(theirs, service) == [3, 0]


def _others_losses(seed, priority_of):
    """Play one history, in which only bob's priorities differ. Return what the others lose."""
    chance = random.Random(seed)
    lab = Lab(*["cpus:4;mem:4096"] * chance.randint(1, 3), preemption_round_limit=0.3)
    cpus = 4 * len(lab.agents)
    owed = chance.randint(1, cpus // 2)
    lab.role("ml", {"cpus": chance.randint(0, cpus - owed)})
    bobs = []
    for _ in range(cpus):
        user = chance.choice(["bob", "bob", "ann", "gus"])
        priority = priority_of() if user == "bob" else 0
        job = lab.add(user, role="guest" if user == "gus" else "ml", priority=priority)
        bobs += [job] * (user == "bob")
    claim_back(lab, owed)
    lab.advance(2 * SETTLED)
    bobs.append(lab.add("bob", 3, priority=priority_of()))
    lab.advance(2 * SETTLED)
    assert not lab.asked()
    return [job for job in lab.losers() if job not in bobs], lab.losers()


def test_whatever_numbers_one_user_gives_the_others_lose_the_same_tasks():
    differed = 0
    for seed in range(12):
        numbers = random.Random(seed)
        others, everyone = _others_losses(seed, lambda: 0)
        with_numbers = _others_losses(seed, lambda: numbers.randint(-2, 2))  # noqa: B023
        assert with_numbers[0] == others, seed
        differed += with_numbers[1] != everyone
    assert differed > 5


# Frameworks, and a new master


def test_a_users_framework_preempts_their_own_work_and_nobody_elses():
    lab = guaranteed(4)
    own, theirs = lab.add("bob"), lab.add("ann", 3)
    framework = lab.member("bob")
    framework.request(want(count=4, priority=9, priority_by_operator=True))
    lab.advance(SETTLED)
    assert lab.counts(own, theirs) == [0, 3]
    (offer,) = framework.held()
    assert framework.amount("cpus") == 1 and offer.user is None


def test_a_users_framework_is_offered_its_most_urgent_request_first():
    lab = Lab(TWO)
    framework = lab.member("bob")
    framework.request(want(2, mem=100), want(2, mem=200, priority=1))
    assert framework.amount("mem") == 200


def test_a_users_framework_shields_nothing():
    lab = Lab()
    older = lab.add("ann", 2)
    tasks = run(lab.member("bob"), 2, priority=9)
    claim_back(lab, 2)
    assert lab.counts(older) == [2] and set(lab.world.preempted()) == set(tasks)


def test_whose_priority_it_is_survives_a_fail_over():
    lab = Lab()
    low = lab.add("bob")
    lab.add("ann")
    lab.add("bob", priority=5)
    lab.add(OPERATOR, priority=1)
    lab.restart_master()
    lab.advance(1)
    claim_back(lab, 1)
    assert lab.losers() == [low]
