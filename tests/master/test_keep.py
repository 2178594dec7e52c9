"""A role's `keep`, which is stored with its quota but is none."""

import pytest

from runrig._internal.auth.acls import Acls
from runrig._internal.base.errors import Refusal
from runrig.wire.master import Call
from tests.master.world import World, decode, raising
from tests.support.builders import quota, scalars, tagged


def kept(world):
    return {role: each.keep for role, each in world.ledger.roles.quotas.items()}


@pytest.mark.parametrize("seconds", [0, -1, 1e300, "Infinity"])
def test_it_must_be_above_zero_and_finite(seconds):
    with pytest.raises(Refusal, match="keep_seconds must be above 0"):
        World().quota("a", keep_seconds=seconds)


@pytest.mark.parametrize("role", ["a", "*"])
def test_alone_it_makes_no_offer_wait_for_agents_after_a_restart(role):
    world = World()
    agents = [world.agent() for _ in range(5)]
    world.quota(role, keep_seconds=60)
    world.restart()
    agents[0].connect()
    assert world.framework("b").amount("cpus") == 4
    assert kept(world) == {role: 60}


def test_the_older_calls_neither_count_it_as_quota_nor_change_it():
    world = World()
    world.agent()
    world.quota("a", keep_seconds=60)
    with pytest.raises(Refusal, match="has no quota"):
        world.operate("REMOVE_QUOTA", role="a")
    request = {"role": "a", "guarantee": scalars(cpus=1)}
    assert world.operate("SET_QUOTA", quota_request=request) == [None]
    assert (kept(world), world.ledger.roles.with_quota) == ({"a": 60}, {"a"})
    assert world.operate("REMOVE_QUOTA", role="a") == [None]
    assert (kept(world), world.ledger.roles.with_quota) == ({"a": 60}, set())


def test_a_record_from_before_it_existed_opens():
    world = World()
    world.disk["quotas/a"] = b'{"guarantees":{"cpus":1000},"limits":{},"min_run_seconds":5}'
    world.restart()
    assert kept(world) == {"a": None}


def test_one_who_may_set_quota_but_is_no_operator_cannot_change_it():
    world, alice = World(), Acls().caller("alice")
    world.quota("a", keep_seconds=60)

    def check(**settings):
        body = tagged(
            "UPDATE_QUOTA", quota_configs=[quota("a", {"cpus": 1}) | settings], force=True
        )
        answers = raising(world.master.operator_call, alice, decode(Call, body))
        world.settle()
        assert answers == [None]

    check(keep_seconds=60)
    for change in ({"keep_seconds": 1}, {}):
        with pytest.raises(Refusal, match="Only an operator"):
            check(**change)
