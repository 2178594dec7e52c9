"""Once roles have members, a sub-role without settings earns no share of its own."""

import random
from unittest import mock

import pytest

from runrig._internal.scheduling.offers.sorter import precedence
from runrig._internal.scheduling.preemption import ideal_shares
from runrig._internal.scheduling.settings import PreemptionSettings
from tests.allocation.test_fair_share import FOREVER, HOUR, figures, held, use
from tests.jobs.rig import Rig

SPREAD = [{"user": "ann", "role": f"ml/{name}"} for name in ("a", "b", "c", "d/x", "d/y")]


def set_members(rig, *members):
    rig.world.quota("ml", limits={"cpus": 100}, policy={"members": members})


def lab(cpus=12):
    rig = Rig(f"cpus:{cpus};mem:100000", **FOREVER)
    set_members(rig, "ann", "bob")
    return rig


def holdings(rig):
    return [held(rig.world, "ml", user) for user in ("ann", "bob")]


def start(rig, *specs):
    blocker = rig.submit(cpus=12, user="cy")
    jobs = [rig.submit(array="1-100", **spec) for spec in specs]
    rig.advance(2)
    return blocker, jobs


@pytest.mark.parametrize("role", ["ml", "ml/e", "ml/d"])
def test_inventing_sub_roles_gains_nothing(role):
    rig = lab()
    blocker, _ = start(rig, *SPREAD, {"user": "bob", "role": role})
    rig.finish(blocker)
    assert holdings(rig) == [6, 6]


def test_joining_the_sub_role_of_a_teammate_holds_them_back_in_nothing():
    rig = lab()
    blocker, _ = start(rig, *SPREAD, {"user": "bob", "role": "ml/a"})
    rig.finish(blocker)
    for _ in range(24):
        rig.advance(2)
        rig.exit(rig.running()[0])
    assert holdings(rig) == pytest.approx([6, 6], abs=1)


def test_a_new_sub_role_does_not_shed_the_past():
    rig = lab()
    use(rig, 48 * HOUR, user="ann", role="ml/old", cpus=12)
    blocker, _ = start(rig, {"user": "ann", "role": "ml/new"}, {"user": "bob", "role": "ml"})
    rig.finish(blocker)
    assert holdings(rig) == [0, 12]
    shown = figures(rig.world)
    assert set(shown) == {"default", "ml"}
    assert [user.name for user in shown["ml"].users] == ["bob", "ann"]


def test_a_sub_role_with_a_setting_weighs_against_the_whole_pool():
    rig = lab()
    blocker, _ = start(rig, *SPREAD, {"user": "bob", "role": "ml/team"})
    rig.world.operate("UPDATE_WEIGHTS", weight_infos=[{"role": "ml/team", "weight": 3}])
    rig.finish(blocker)
    assert holdings(rig) == [3, 9]


@pytest.mark.parametrize(("members", "expected"), [(("ann", "bob"), [6, 6]), ((), [10, 2])])
def test_a_change_of_members_regroups_what_already_waits(members, expected):
    rig = Rig("cpus:12;mem:100000", **FOREVER)
    set_members(rig, *(() if members else ("ann", "bob")))
    spread = [{"user": "ann", "role": f"ml/{n}"} for n in range(5)]
    blocker, _ = start(rig, *spread, {"user": "bob", "role": "ml"})
    set_members(rig, *members)
    rig.finish(blocker)
    assert holdings(rig) == expected


def test_the_ideal_shares_of_a_pool_are_equal_for_its_users():
    rig = lab()
    blocker, _ = start(rig, *SPREAD, {"user": "bob", "role": "ml"})
    rig.finish(blocker)
    ledger = rig.world.ledger
    requested = {r: r.unserved for each in ledger.requesting for r in each.demand.requests}
    settings = PreemptionSettings(balance=True)
    shares = ideal_shares.role_shares(ledger, requested, lambda role: True, settings)
    ideals = [shares[name].ideal["cpus"] for name in ("ml/.", "ml/a", "ml/d")]
    assert ideals == [6000, 1200, 2400]


def test_a_pooled_role_is_offered_its_reservation():
    rig = lab()
    rig.world.agent("cpus(ml/a):20;mem(ml/a):100000")
    assert rig.running(rig.submit(user="ann", role="ml/a", cpus=20))


def test_a_pool_is_ranked_once_however_many_of_its_roles_have_changed():
    rig = lab()
    for spec in SPREAD:
        rig.submit(**spec)
    sorter = rig.world.allocator.sorter
    rig.world.ledger.capacity_changed = True
    with mock.patch.object(sorter, "_rerank_pool", wraps=sorter._rerank_pool) as rerank:
        sorter.refresh()
    assert rerank.call_count == 1


@pytest.mark.parametrize("seed", range(10))
def test_the_order_stays_whole_through_any_change_of_settings(seed):
    rig, chance = lab(4), random.Random(seed)
    names = ["ml", "ml/a", "ml/a/x", "ml/a/y", "ml/b"]
    roles, sorter = rig.world.ledger.roles, rig.world.allocator.sorter
    for _ in range(40):
        role, user = chance.choice(names), chance.choice(["ann", "bob"])
        match chance.randrange(5):
            case 0:
                set_members(rig, *chance.choice([(), ("ann", "bob")]))
            case 1:
                rig.world.quota(chance.choice(names[1:]), limits=chance.choice([{}, {"cpus": 3}]))
            case 2 if rig.running():
                rig.exit(chance.choice(rig.running()))
            case _:
                rig.submit(user=user, role=role)
        rig.advance(1)
        sorter.refresh()
        assert not list(roles.due_pools(roles.root))
        ranked = [each for r in sorter.rankings.values() for each in r.beneath(roles.root)]
        assert sorted(ranked, key=precedence) == sorted(sorter.members, key=precedence)
        for ranking in sorter.rankings.values():
            assert all(
                ranks == sorted(r[3].rank for r in ranks) for ranks in ranking.children.values()
            )
