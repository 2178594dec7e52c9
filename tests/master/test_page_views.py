"""What the page is told, on the master's core."""

import asyncio
import json

import msgspec
import pytest

from runrig._internal.auth.acls.callers import ANYONE, Acls, Entity, Rule
from runrig._internal.base.errors import Refusal
from runrig._internal.master.page import (
    agents,
    frameworks,
    overview,
    preemption,
    roles,
    static,
    tasks,
)
from runrig._internal.master.page.cache import CostBasedCache
from runrig._internal.master.page.history import ChartHistory
from runrig._internal.master.page.query import ROWS, PageQuery
from runrig._internal.net.http_server.messages import HttpRequest
from tests.master.world import World, want


def read(world, view, caller=ANYONE, **query):
    return json.loads(
        msgspec.json.encode(asyncio.run(view(PageQuery(world.master.view(caller), query))))
    )


def holding(world, role, cpus, **info):
    framework = world.framework(role, **info)
    framework.tasks = framework.launch(cpus, cpus=1, mem=1)
    framework.call("SUPPRESS")
    if framework.held():
        framework.answer(framework.held())
    return framework


def loans(world):
    rows = read(world, roles.listing)["rows"]
    net = {r["name"]: r["borrowed"].get("cpus", 0) - r["lent"].get("cpus", 0) for r in rows}
    return {name: amount for name, amount in net.items() if amount}


@pytest.mark.parametrize(
    ("guarantees", "held", "expected"),
    [
        ({}, {"a": 10}, {}),
        ({"a": 4}, {"b": 6}, {}),
        ({"a": 4}, {"b": 9}, {"a": -3, "b": 3}),
        ({"a": 6, "b": 2}, {"c": 6}, {"a": -3, "b": -1, "c": 4}),
        ({"a": 20}, {"a": 3}, {}),
        ({"a": 6, "a/x": 4}, {"a/y": 5}, {"a/x": -3, "a/y": 3}),
        ({"a": 6, "a/x": 6}, {"b": 8}, {"a": -4, "a/x": -4, "b": 4}),
    ],
)
def test_only_what_is_missing_from_an_idle_guarantee_is_on_loan(guarantees, held, expected):
    world = World(preemption="on")
    world.agent("cpus:10;mem:1024")
    for role, cpus in guarantees.items():
        world.quota(role, {"cpus": cpus})
    for role, cpus in held.items():
        holding(world, role, cpus)
    assert loans(world) == expected


def test_a_reader_learns_nothing_of_what_the_acls_hide():
    world = World(preemption="on", preemption_grace=5)
    agent = world.agent("cpus:4;mem:1024;disk(secret):10")
    world.quota("open", {"cpus": 3})
    hidden = holding(world, "secret", 4, user="mallory", name="secret-plans")
    shown = world.framework("open", user="alice", capabilities=["DEMAND_DRIVEN"])
    history = ChartHistory()
    history.record(world.cluster)
    shown.request(want())
    world.advance(7)
    shown.launch()
    shown.request(want(count=3))
    world.advance(2)

    def only(value):
        return (Rule(Entity("ANY"), Entity("SOME", frozenset([value]))),)

    rules = {"view_frameworks": only("alice"), "view_tasks": only("alice")}
    alice = Acls(rules | {"view_roles": only("open")}, permissive=False).caller("alice")

    def everything(caller):
        views = (overview.view, roles.listing, preemption.view, frameworks.listing)
        views += (agents.AgentListing().listing, agents.one, tasks.of_agent)
        views += (frameworks.one, frameworks.why, tasks.of_framework)
        seen = [read(world, view, caller, agent=agent.id, framework=shown.id) for view in views]
        query = PageQuery(world.master.view(caller), {})
        return json.dumps([*seen, history.charts(world.cluster, "15m", query.view.role)])

    secrets = ["secret", hidden.id, *(f'"{task}"' for task in hidden.tasks)]
    assert [word for word in secrets if word in everything(ANYONE)] == secrets
    assert [word for word in secrets if word in everything(alice)] == []
    assert shown.id in everything(alice)
    for view in (frameworks.one, frameworks.why, tasks.of_framework, tasks.one):
        with pytest.raises(Refusal, match="No framework has the id"):
            read(world, view, alice, framework=hidden.id, task=hidden.tasks[0])


def test_lists_are_paged_and_searched_and_put_failures_first():
    world = World()
    agent = world.agent("cpus:200;mem:1024")
    framework = holding(world, "a", 120)
    failed, *finished = framework.tasks[:3]
    agent.finish((framework.id, failed), "TASK_FAILED", message="x" * 10_000)
    for task in finished:
        agent.finish((framework.id, task))
    world.settle()

    def listed(**query):
        return read(world, tasks.of_framework, framework=framework.id, **query)

    assert [row["id"] for row in listed()["rows"]] == framework.tasks[: -ROWS - 1 : -1]
    assert (listed(offset="9999")["offset"], len(listed(offset="9999")["rows"])) == (100, 17)
    assert listed(q=f" {framework.tasks[-1].upper()}")["total"] == 1
    first, *others = listed(ended="yes")["rows"]
    assert (first["id"], len(others)) == (failed, 2)
    assert len(first["message"]) < 1000
    for offset in ("-1", "x", "1.5", "9" * 5000):
        with pytest.raises(Refusal, match="offset must be a whole number"):
            listed(offset=offset)


def test_the_map_stays_small_and_keeps_a_lost_agent_in_sight():
    world = World()
    machines = [world.agent() for _ in range(501)]
    holding(world, "a", 2)
    machines[-1].crash()
    world.advance(600)
    seen = read(world, agents.AgentListing().listing)
    assert (seen["per_cell"], len(seen["cells"])) == (2, 251)
    assert seen["states"] == {"active": 500, "unreachable": 1}
    assert [row["host"] for row in seen["rows"]] == [m.info.hostname for m in machines[:ROWS]]
    assert sum(cell["use"] for cell in seen["cells"]) == 0.25
    assert seen["cells"][-1]["state"] == "unreachable"
    assert read(world, overview.view)["lost_agents"][0]["host"] == machines[-1].info.hostname


def test_history_is_bounded_and_longer_spans_hold_means():
    world, history = World(), ChartHistory()
    world.agent()
    for sample in range(240):
        if sample == 12:
            holding(world, "a", 4)
        history.record(world.cluster)
    assert len(history.charts(world.cluster, "15m", bool)["times"]) == 181
    assert history.charts(world.cluster, "6h", bool)["shares"] == [
        {"name": "a", "values": [0.5] + [1] * 10}
    ]


def test_readers_share_one_answer_and_one_who_leaves_spoils_nothing():
    async def scene():
        shared, made, gate = CostBasedCache(), [], asyncio.Event()

        async def make():
            made.append(await gate.wait())
            return len(made)

        leaver, *others = [asyncio.create_task(shared.get("key", make)) for _ in range(10)]
        await asyncio.sleep(0)
        leaver.cancel()
        gate.set()
        return await asyncio.gather(*others), await shared.get("another", make)

    assert asyncio.run(scene()) == ([1] * 9, 2)


def test_without_its_bundle_the_page_says_what_is_missing(monkeypatch, tmp_path):
    monkeypatch.setattr(static, "BUNDLE", tmp_path)
    assert b"needs Node.js" in static.serve("/", HttpRequest(b"GET", b"/", {}, b"")).body
