"""Ways in which preemption has gone wrong in Kueue, YARN, YuniKorn and Nomad."""

import random
import time

import pytest

from tests.support.builders import quota, scalars
from tests.support.lending import Tenant, asked_for, demanding, ended, request, start
from tests.support.waiting import QUIET, eventually

GB = 1024


def play(tenants, until):
    def step():
        for tenant in tenants:
            tenant.step()
        return until()

    eventually(step)


def play_on(tenants):
    """Long enough for ten more rounds, each of which could kill."""
    end = time.monotonic() + 2 * QUIET
    play(tenants, lambda: time.monotonic() > end)


@pytest.mark.parametrize("capabilities", [(), ("DEMAND_DRIVEN",)], ids=["all offers", "on demand"])
def test_victims_that_resubmit_are_not_readmitted_ahead_of_the_claimant(cluster, capabilities):
    start(cluster, grace=0, resources="cpus:6;mem:1024", a=3, b=3)
    a = Tenant(cluster, "a", 5).fill()
    c = Tenant(cluster, "c", 1, capabilities).fill()
    a.wanted += 1
    b = Tenant(cluster, "b", 2)
    play([a, c, b], lambda: b.running == 2)
    play_on([a, c, b])
    assert len(a.lost | c.lost) == 2
    assert len(a.tasks + c.tasks) == 6
    assert (b.running, asked_for(cluster)) == (2, set())


def test_only_work_under_a_full_limit_is_killed_for_a_claimant_under_it(cluster):
    start(cluster, grace=0, resources=f"cpus:100;mem:{100 * GB}")
    configs = [quota("q1", {"mem": 20 * GB}, {"mem": 20 * GB}), quota("q1/b", {"mem": 10 * GB})]
    cluster.master.ok("UPDATE_QUOTA", quota_configs=configs)
    a, q2, q3 = (
        Tenant(cluster, role, tasks, mem=10 * GB).fill()
        for role, tasks in [("q1/a", 2), ("q2", 3), ("q3", 5)]
    )
    b = Tenant(cluster, "q1/b", 1, mem=10 * GB)
    play([a, q2, q3, b], lambda: b.running)
    play_on([a, q2, q3, b])
    assert [len(tenant.lost) for tenant in (a, q2, q3, b)] == [1, 0, 0, 0]


@pytest.mark.parametrize("seed", range(3))
def test_the_victims_of_a_round_together_leave_every_role_its_guarantee(cluster, seed):
    """Claims come at once and for more than is lent, so any one too many would be covered."""
    chance = random.Random(seed)
    kept = {"a": chance.randint(1, 3), "b": chance.randint(1, 3)}
    lent = 8 - sum(kept.values())
    owed = {"x": (first := chance.randint(1, lent - 1)), "y": lent - first}
    start(cluster, grace=0, agents=2, flags={"preemption_round_limit": 1}, **kept, **owed)
    holders = {role: Tenant(cluster, role, 0) for role in kept}
    order = [role for role in kept for _ in range(kept[role])] + chance.choices([*kept], k=lent)
    for role in chance.sample(order, len(order)):
        holders[role].wanted += 1
        holders[role].fill()
    claimants = [Tenant(cluster, role, 8) for role in owed]
    everyone = [*holders.values(), *claimants]
    play(everyone, lambda: sum(claimant.running for claimant in claimants) == lent)
    play_on(everyone)
    for role, holder in holders.items():
        assert holder.lost == set(holder.tasks[kept[role] :])
    assert [(each.running, each.lost) for each in claimants] == [(n, set()) for n in owed.values()]


@pytest.mark.parametrize("name", ["cpus", "gpus"])
def test_one_victim_is_enough_when_free_room_makes_up_the_rest(cluster, name):
    def size(amount):
        return {"cpus": amount} if name == "cpus" else {"cpus": 1, "extra": scalars(gpus=amount)}

    def run(framework, amount):
        framework.send("REQUEST", requests=[request(**size(amount))])
        return framework.start(offer=framework.offer(**{name: amount}), **size(amount))

    start(cluster, grace=0, resources="cpus:8;gpus:8;mem:1024")
    configs = [quota("owner", {name: 5}), quota("resident", {name: 3})]
    cluster.master.ok("UPDATE_QUOTA", quota_configs=configs)
    capabilities = ["DEMAND_DRIVEN", "GPU_RESOURCES"]
    guest, resident, owner = (
        demanding(cluster, role, capabilities=capabilities)
        for role in ("guest", "resident", "owner")
    )
    borrowed, covered = run(guest, 2), run(resident, 3)
    run(owner, 5)
    assert guest.status(borrowed, "TASK_KILLED")["reason"] == "REASON_CONTAINER_PREEMPTED"
    assert not ended(resident, [covered])
    assert not asked_for(cluster)
