"""Nothing is preempted, earmarked or kept from lending for what a limit or a budget refuses."""

import contextlib
import random
from collections import Counter

import pytest

from runrig._internal.queue.core.spec.building import BadOption
from runrig._internal.scheduling import audit
from tests.master.world import want
from tests.preemption.lab import GRACE, OPERATOR, Lab

SETTLED = GRACE + 3
GPUS = "cpus:16;mem:16384;gpus:2"
A100, H100 = (GPUS, "gpu_model:a100"), (GPUS, "gpu_model:h100")


def lent(guarantees=None, limits=None, **policy):
    """Return a lab whose four CPUs a guest has borrowed from ml, and the guest's job."""
    lab = Lab()
    lab.role("ml", guarantees or {"cpus": 4}, limits, **policy)
    return lab, lab.add("gus", 8, role="guest")


def nothing_is_kept(lab):
    """Whether no room is earmarked for ml, and none of its guarantee is kept from being lent."""
    roles = lab.world.ledger.roles
    return not roles.by_name["ml"].earmarked and not roles.unlent


def spend_budget(lab, user):
    job = lab.add(user)
    lab.advance(30)
    lab.finish(job)
    assert lab.world.ledger.usage.spent_budget("ml", user)


def test_a_user_claims_up_to_their_limit_over_all_their_jobs():
    lab, guest = lent(user_limits={"cpus": 2})
    jobs = lab.add("bob", 3), lab.add("bob", 3, mem="128M"), lab.add("bob", role="ml/sub")
    lab.advance(90)
    assert lab.losers() == [guest] * 2 and sum(lab.counts(*jobs)) == 2
    assert nothing_is_kept(lab)


def test_a_user_at_the_limit_leaves_the_guarantee_to_a_teammate():
    lab, _ = lent(user_limits={"cpus": 2})
    greedy, later = lab.add("bob", 100), lab.add("ann", 2)
    lab.advance(SETTLED)
    assert lab.counts(greedy, later) == [2, 2]


def test_a_job_that_waits_under_its_users_limit_does_not_waste_their_other_jobs_claims():
    lab, guest = lent(user_limits={"cpus": 2})
    first = lab.add("bob")
    lab.advance(SETTLED)
    large, small = lab.add("bob", cpus=2), lab.add("bob")
    lab.advance(700)
    assert lab.counts(first, large, small) == [1, 0, 1] and lab.losers() == [guest] * 2


def test_an_operators_priority_claims_no_more_than_the_limit_either():
    lab = Lab()
    lab.role("ml", {"cpus": 4}, user_limits={"cpus": 2})
    jobs = lab.add(OPERATOR, 2), lab.add("ann", 2), lab.add(OPERATOR, 2, priority=9)
    lab.advance(90)
    assert lab.counts(*jobs) == [2, 2, 0]


@pytest.mark.parametrize(("limit", "running"), [(2, [1, 1]), (1, [2, 0])])
def test_own_priority_makes_room_under_the_users_limit_unless_they_are_above_it(limit, running):
    lab = Lab()
    lab.role("ml", {"cpus": 4})
    low = lab.add("bob", 2)
    lab.role("ml", {"cpus": 4}, user_limits={"cpus": limit})
    high = lab.add("bob", priority=1)
    lab.advance(60)
    assert lab.counts(low, high) == running


@pytest.mark.parametrize("kind", ["budget", "user_budget"])
def test_a_spent_budget_claims_nothing_until_it_turns(kind):
    lab = Lab()
    lab.role("ml", {"cpus": 4}, **{kind: {"cpus": 20}}, budget_period_seconds=3600)
    spend_budget(lab, "bob")
    guest, held = lab.add("gus", 8, role="guest"), lab.add("bob", 2)
    lab.advance(3500)
    assert lab.counts(guest, held) == [4, 0] and nothing_is_kept(lab)
    lab.advance(90)
    assert lab.counts(guest, held) == [2, 2]


def test_an_ask_lapses_when_a_limit_is_set_during_its_grace():
    lab, _ = lent()
    lab.add("bob", 3)
    assert len(lab.asked()) == 3
    lab.role("ml", {"cpus": 4}, user_limits={"cpus": 1})
    lab.advance(60)
    assert len(lab.losers()) == 1


@pytest.mark.parametrize("is_for_each_user", [False, True])
def test_a_claim_goes_to_the_models_that_limits_allow(is_for_each_user):
    lab, limit = Lab(A100, H100), {"gpus:a100": 1}
    if is_for_each_user:
        lab.role("ml", {"gpus": 4}, user_limits=limit)
    else:
        lab.role("ml", {"gpus": 4}, limit)
    guest = lab.add("gus", 8, role="guest", gpus=1)
    named, anywhere = lab.add("bob", 4, gpus="a100:1"), lab.add("bob", 4, gpus=1)
    lab.advance(90)
    assert lab.losers() == [guest] * 3 and sum(lab.counts(named, anywhere)) == 3
    lab.exit(lab.running(guest)[0])
    assert lab.counts(guest) == [1]


def test_a_framework_that_states_no_demand_claims_and_withholds_only_what_its_user_may_have():
    lab, guest = lent(user_limits={"cpus": 1})
    framework = lab.member("bob", capabilities=())
    lab.advance(SETTLED)
    framework.launch()
    lab.exit(lab.running(guest)[0])
    lab.advance(60)
    assert lab.losers() == [guest] and lab.counts(guest) == [3]


def test_a_framework_under_a_spent_budget_leaves_the_guarantee_to_be_lent():
    lab = Lab()
    lab.role("ml", {"cpus": 4}, user_budget={"cpus": 20})
    spend_budget(lab, "bob")
    lab.member("bob", capabilities=())
    guest = lab.add("gus", 8, role="guest")
    lab.advance(60)
    assert lab.counts(guest) == [4] and not lab.losers()


def test_a_user_at_the_limit_takes_nobodys_unanswered_offer():
    lab = Lab()
    lab.role("ml", user_limits={"cpus": 1})
    lab.add("bob")
    hoarder = lab.member("gus", "guest", capabilities=())
    offers = set(hoarder.offers)
    lab.member("bob").request(want())
    lab.advance(60)
    assert offers and offers == set(hoarder.offers)


def test_among_equal_victims_one_with_idle_gpus_goes_first():
    lab = Lab(*["cpus:4;mem:4096;gpus:1"] * 8)
    jobs = [lab.add("gus", role="guest", gpus=1) for _ in range(8)]
    lab.flag_idle(jobs[0])
    lab.role("ml", {"gpus": 2})
    lab.add("bob", 2, gpus=1)
    lab.advance(SETTLED)
    assert lab.losers() == [jobs[0], jobs[-1]]


class History:
    """Random jobs under random limits. After each round, its plan is checked against a recount."""

    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.lab = lab = Lab(A100, H100, chance.choice([A100, H100]), offer_hold=5.0)
        self.user_limits = {
            name: chance.randint(1, most)
            for name, most in [("gpus", 3), ("gpus:a100", 2), ("cpus", 20)]
            if chance.random() < 0.5
        }
        self.limits = {"gpus:h100": chance.randint(0, 2)} if chance.random() < 0.5 else {}
        budget = {"user_budget": {"gpus": chance.randint(10, 60)}} if chance.random() < 0.5 else {}
        policy = budget | ({"user_limits": self.user_limits} if self.user_limits else {})
        lab.role("ml", {"gpus": chance.randint(3, 6)}, self.limits, **policy)
        lab.add("gus", 30, role="guest", gpus=1)
        self.seen = Counter()
        self._run_round = lab.world.preemptor.run_round
        lab.world.preemptor.run_round = self.checked_round

    def step(self):
        lab, pick = self.lab, self.random.choice
        if self.random.random() < 0.2 and lab.running():
            lab.exit(pick(lab.running()))
        size = {"nodes": 2} if self.random.random() < 0.2 else {"tasks": pick([1, 3])}
        with contextlib.suppress(BadOption):  # It can never meet the limits.
            lab.add(
                pick(["ann", "bob", OPERATOR]),
                role=pick(["ml", "ml/sub"]),
                cpus=pick([1, 6]),
                gpus=pick([1, 1, 2, "a100:1", "h100:1"]),
                priority=pick([0, 0, 1]),
                **size,
            )
        lab.advance(pick([0, 3]))
        audit.check(lab.world.ledger)

    def checked_round(self, now):
        result, world = self._run_round(now), self.lab.world
        going = {*world.preemptor.notices, *result.due}
        held, promised = Counter(), Counter()

        def count(sums, user, agent, resources, units=1):
            for name, amount in resources.scalars.items():
                models = agent.gpu_models if name == "gpus" else ()
                for each in (name, *(f"gpus:{model}" for model in models)):
                    sums.update({(user, each): amount * units, (None, each): amount * units})

        for framework in world.cluster.frameworks.values():
            for task in framework.tasks.values():
                if task.part and task.role != "guest" and task.part.work not in going:
                    count(held, task.owner, task.agent.ledger, task.resources)
        claimed_on = set()
        for earmark in world.allocator.earmarks:
            request = earmark.request
            if request.framework_role.role.name != "guest":
                assert not world.ledger.usage.spent_budget("ml", request.user)
                for agent, units in earmark.units.items():
                    count(promised, request.user, agent, request.need.resources, units)
                    claimed_on.add(agent)
        for (user, name), amount in promised.items():
            if (limit := (self.user_limits if user else self.limits).get(name)) is not None:
                assert held[user, name] + amount <= limit * 1000, (user, name)
                self.seen["at a limit"] += held[user, name] + amount == limit * 1000
        for work, notice in (world.preemptor.notices | result.due).items():
            if notice.is_displaced:
                assert not world.ledger.usage.spent_budget("ml", work.user)
            elif work.user == "gus":
                assert any(part.agent in claimed_on for part in work.parts)
        self.seen.update(killed=len(result.due), spent=bool(world.ledger.usage.spent))
        return result


def play(seed):
    history = History(seed)
    for _ in range(12):
        history.step()
    history.lab.advance(15)
    return history


def test_no_claim_or_earmark_is_for_more_than_limits_and_budgets_would_let_start():
    seen = sum((play(seed).seen for seed in range(15)), Counter())
    assert seen["killed"] > 30 and seen["at a limit"] > 30 and seen["spent"] > 10
