"""EXPLAIN names what stands in the way, and counts the agents for each reason."""

import asyncio

from runrig._internal.master.api import explain
from runrig._internal.resources import from_wire
from runrig.wire.master import Call
from tests.master.world import decode, want
from tests.preemption.scenes import borrower, driven, lending
from tests.support.builders import ident


def reasons(framework, request=None):
    call = decode(Call.Explain, {"framework_id": ident(framework.id), "request": request or want()})
    answer = asyncio.run(explain.explain(framework.world.view, call))
    return {reason.type: reason for reason in answer["reasons"]}


def summary(framework, request=None):
    return {kind: (r.agents, r.roles) for kind, r in reasons(framework, request).items()}


def test_a_suppressed_or_disconnected_framework():
    framework = lending(2).framework("a", suppressed=True)
    assert summary(framework) == {"SUPPRESSED": (2, ("a",))}
    framework.disconnect()
    assert list(reasons(framework)) == ["DISCONNECTED"]


def test_each_agent_is_counted_under_its_own_reason():
    world = lending(0, guarantees={})
    makes = [
        "cpus:1;mem:64",
        "cpus:1.5;mem:64",
        "cpus(b):4;mem:64",
        "cpus:4;mem:64;gpus:1",
        "cpus:4;mem:64",
        "cpus:4;mem:64",
    ]
    agents = [world.agent(resources) for resources in makes]
    agents[-1].disconnect()
    holder = world.framework("c")
    found = reasons(framework := driven(world, "a"), want(2))
    assert summary(framework, want(2)) == {
        "TOO_BIG": (2, ()),
        "RESERVED_ELSEWHERE": (1, ("b",)),
        "CONSTRAINTS": (1, ()),
        "OFFERED": (1, ("c",)),
        "AGENT_UNAVAILABLE": (1, ()),
    }
    assert str(from_wire(found["TOO_BIG"].largest)) == "cpus:1.5;mem:64"
    assert [name.value for name in found["OFFERED"].framework_ids] == [holder.id]


def test_a_filter_says_until_when():
    world = lending()
    framework = world.framework("a")
    framework.answer(framework.held(), refuse=60)
    assert reasons(framework)["FILTERED"].until.nanoseconds == int((world.cluster.now + 60) * 1e9)


def test_a_limit_and_a_held_guarantee_say_whose():
    world = lending(preemption="off", guarantees={"owner": 2})
    world.quota("eng", limits={"cpus": 1})
    assert summary(driven(world, "eng/web"), want(2)) == {"AT_LIMIT": (1, ("eng",))}
    assert summary(driven(world, "eng/web"), want(count=2, gang=True)) == {
        "AT_LIMIT": (1, ("eng",))
    }
    assert summary(driven(world, "other"), want(3)) == {"HELD_FOR_GUARANTEE": (1, ("owner",))}


def test_an_earmark_says_for_whom():
    world = lending()
    guest, _ = borrower(world, 2)
    owner = driven(world, "owner", want(4))
    world.advance(1)
    assert summary(guest) == summary(owner, want(4)) == {"EARMARKED": (1, ("owner",))}


def test_covered_tasks_can_sit_on_what_only_another_role_is_guaranteed():
    world = lending()
    world.quota("by-memory", {"mem": 1024})
    borrower(world, role="by-memory")
    assert summary(driven(world, "owner", want())) == {
        "TAKEN_BY_COVERED_TASKS": (1, ("by-memory",))
    }


def test_waiting_its_turn_says_behind_whom():
    world = lending(guarantees={})
    rich, _ = borrower(world)
    driven(world, "poor", want())
    assert summary(rich) == {"WAITING_ITS_TURN": (1, ("poor",))}


def test_a_gang_that_the_cluster_could_never_hold_is_too_big():
    framework = driven(lending(2, guarantees={}), "a")
    assert summary(framework, want(count=9, gang=True)) == {"TOO_BIG": (2, ())}


def test_get_preemption_gives_victims_and_each_roles_demand_ideal_share_and_debt():
    world = lending(guarantees={"owner": 3})
    guest, tasks = borrower(world)
    driven(world, "owner", want(count=5))
    answer = explain.preemption(world.view)
    assert {(v.task_id.value, v.framework_id.value) for v in answer["victims"].items} == {
        (t, guest.id) for t in tasks[1:]
    }
    cpus = {
        r.name: [
            (m or {}).get("cpus") and m["cpus"].value for m in (r.demand, r.ideal_share, r.debt)
        ]
        for r in answer["roles"].items
    }
    assert cpus == {"guest": [None, 1, 3], "owner": [5, 3, None]}
