"""The order of roles and users once past usage counts, in the master and in the queue."""

import pytest

from runrig._internal.master.api import shares
from runrig._internal.queue.core.model.messages import UsageChanged
from tests.jobs.rig import Rig
from tests.master.world import World

HOUR = 3600
FOREVER = {"agent_ping_timeout": 1e9}  # So that hours pass in one step.
ONE_CPU = [{"name": "cpus", "type": "SCALAR", "scalar": {"value": 1}}]


def figures(world):
    return {role.name: role for role in shares.shares(world.view)["roles"].items}


def use(rig, seconds, **spec):
    job = rig.submit(**spec)
    rig.advance(seconds)
    rig.finish(job)


def race(rig, *specs, cpus):
    """Return how many tasks each array starts, when all wait as the cluster comes free."""
    blocker = rig.submit(cpus=cpus, role="blocker")
    jobs = [rig.submit(array="1-100", **spec) for spec in specs]
    rig.advance(2)
    rig.finish(blocker)
    return [len(rig.running(job)) for job in jobs]


def launch_one_at_a_time(world, frameworks):
    while taker := next((each for each in frameworks if each.held()), None):
        offer = taker.held()[0]
        launch = {"task_infos": [taker.task(offer, ONE_CPU)]}
        has_cpus = any(each.name == "cpus" for each in offer.resources)
        taker.answer([offer], *[{"type": "LAUNCH", "launch": launch}] * has_cpus, refuse=0)
        world.settle()
        if not has_cpus:
            return


def held(world, role, user):
    return world.ledger.usage.held(role, user).get("cpus", 0) // 1000


def test_effective_weights_are_twice_the_weight_less_the_usage():
    rig = Rig("cpus:20;mem:100000", weights={"a": 3, "b": 1}, **FOREVER)
    jobs = rig.submit(role="a", cpus=18), rig.submit(role="b", cpus=2)
    rig.advance(2 * HOUR)
    for job in jobs:
        rig.finish(job)
    a, b = figures(rig.world).values()
    assert (a.weight_fraction, a.usage_fraction, a.effective_weight) == pytest.approx(
        (0.75, 0.9, 0.6)
    )
    assert (b.weight_fraction, b.usage_fraction, b.effective_weight) == pytest.approx(
        (0.25, 0.1, 0.4)
    )
    assert (a.rank, b.rank) == (2, 1)
    blocker = rig.submit(role="a", cpus=20)
    jobs = [rig.submit(role=role, array="1-100") for role in "ab"]
    rig.finish(blocker)
    assert [len(rig.running(job)) for job in jobs] == [12, 8]


@pytest.mark.parametrize(
    ("seconds", "half_life", "started"),
    [(0.9 * HOUR, 7 * 86400, [4, 4]), (1.1 * HOUR, 7 * 86400, [1, 7]), (100 * HOUR, 0, [4, 4])],
)
def test_usage_shifts_weights_from_an_hour_of_the_whole_cluster(seconds, half_life, started):
    rig = Rig("cpus:8;mem:100000", usage_half_life=half_life, **FOREVER)
    use(rig, seconds, role="heavy", cpus=8)
    assert race(rig, {"role": "heavy"}, {"role": "light"}, cpus=8) == started


def test_a_role_s_own_work_is_weighed_beside_its_sub_roles():
    rig = Rig("cpus:8;mem:100000", **FOREVER)
    use(rig, 2 * HOUR, role="lab", cpus=8)
    assert race(rig, {"role": "lab"}, {"role": "lab/new"}, cpus=8) == [1, 7]


def test_of_two_roles_that_hold_nothing_the_less_used_goes_first():
    rig = Rig("cpus:1;mem:1000", **FOREVER)
    use(rig, 2 * HOUR, role="heavy")
    use(rig, 1, role="light")
    assert race(rig, {"role": "heavy"}, {"role": "light"}, cpus=1) == [0, 1]


def test_usage_has_no_part_in_the_order_of_unmet_guarantees():
    rig = Rig("cpus:8;mem:100000", preemption="off", **FOREVER)
    use(rig, 2 * HOUR, role="heavy", cpus=8)
    blocker = rig.submit(cpus=8, role="blocker")
    for role in ("heavy", "light"):
        rig.world.quota(role, {"cpus": 8})
    jobs = [rig.submit(role=role, array="1-100") for role in ("heavy", "light")]
    rig.finish(blocker)
    assert [len(rig.running(job)) for job in jobs] == [4, 4]


@pytest.mark.parametrize(
    ("seconds", "half_life", "started"),
    [(3, 7 * 86400, [2, 3]), (48 * HOUR, 7 * 86400, [0, 5]), (48 * HOUR, 0, [2, 3])],
)
def test_the_lighter_user_goes_first(seconds, half_life, started):
    rig = Rig("cpus:5;mem:100000", usage_half_life=half_life, **FOREVER)
    use(rig, seconds, user="heavy", cpus=5)
    assert race(rig, {"user": "heavy", "priority": 1000}, {"user": "light"}, cpus=5) == started


def test_the_past_counts_in_a_queue_that_has_restarted_and_comes_from_sub_roles_too():
    rig = Rig("cpus:4;mem:100000", **FOREVER)
    use(rig, 48 * HOUR, user="heavy", role="lab/side", cpus=4)
    rig.restart()
    specs = ({"user": user, "role": "lab"} for user in ("heavy", "light"))
    assert race(rig, *specs, cpus=4) == [0, 4]


def test_a_heavy_user_gets_one_turn_in_a_hundred_however_many_kinds_of_job_they_have():
    rig = Rig("cpus:1;mem:1000", **FOREVER)
    use(rig, HOUR, user="heavy")
    light = rig.submit(user="light", array="1-200")
    heavy = [rig.submit(user="heavy", time=f"{hours}h") for hours in (1, 2, 3)]
    for _ in range(110):
        rig.exit(*rig.running())
    assert [rig.state(job) for job in heavy] == ["succeeded", "waiting", "waiting"]
    assert rig.running(light)


def test_usage_is_sent_only_while_users_compete_and_something_happens():
    rig = Rig("cpus:1;mem:1000", **FOREVER)

    def sent():
        return sum(isinstance(message, UsageChanged) for message in rig.received)

    rig.submit(array="1-5")
    rig.advance(100)
    assert not sent()
    rig.submit(user="bob")
    rig.advance(100)
    before = sent()
    rig.advance(HOUR)
    assert sent() == before > 0


def test_three_frameworks_are_not_three_shares():
    world = World()
    many = [world.framework("lab", user="ann") for _ in range(3)]
    one = world.framework("lab", user="bob")
    world.agent("cpus:12;mem:1024")
    launch_one_at_a_time(world, [*many, one])
    assert [held(world, "lab", user) for user in ("ann", "bob")] == [6, 6]
    assert [len(world.cluster.frameworks[each.id].tasks) for each in many] == [2, 2, 2]


def test_a_user_s_jobs_and_frameworks_are_one_share():
    rig = Rig("cpus:12;mem:100000", **FOREVER)
    world = rig.world
    framework = world.framework("lab", user="ann")
    framework.launch(4, mem=1)
    framework.call("SUPPRESS")
    framework.answer(framework.held())
    blocker = rig.submit(cpus=8, role="blocker")
    for user in ("ann", "bob"):
        rig.submit(user=user, role="lab", array="1-100")
    rig.finish(blocker)
    assert [held(world, "lab", user) for user in ("ann", "bob")] == [6, 6]


@pytest.mark.parametrize(("heavy", "gets_an_offer"), [("ann", False), ("bob", True)])
def test_a_framework_competes_with_the_user_whose_job_is_next(heavy, gets_an_offer):
    rig = Rig("cpus:2;mem:1000", **FOREVER)
    use(rig, 48 * HOUR, user=heavy, role="lab", cpus=2)
    blocker = rig.submit(cpus=2, mem="1000M", role="blocker")
    framework = rig.world.framework("lab", user="ann")
    job = rig.submit(user="bob", role="lab", cpus=2)
    rig.finish(blocker)
    assert (framework.amount("cpus") == 2) == gets_an_offer == (not rig.running(job))


def test_shares_list_those_who_only_wait_and_rank_equals_alike():
    rig = Rig("cpus:2;mem:1000", usage_half_life=HOUR, **FOREVER)
    for user in ("ann", "bob", "cy"):
        rig.submit(user=user, cpus=2)
    rig.advance(HOUR)
    users = figures(rig.world)["default"].users
    assert [(user.name, user.rank) for user in users] == [("bob", 1), ("cy", 1), ("ann", 3)]
    ann = users[2]
    assert (ann.past_share, ann.present_share, ann.share) == pytest.approx(
        (0.5, 1, 0.545), abs=1e-3
    )
