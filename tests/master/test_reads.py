"""What the reads say of the cluster, and that each is a picture of one moment."""

import asyncio
import json

import pytest

from runrig._internal.master.api import metrics, reads, v0_reads
from runrig._internal.net.http_server.messages import HttpRequest, Sliced
from runrig._internal.server.api.documents import v0_reply, v1_reply
from runrig.wire import codec
from runrig.wire.master import Response
from tests.master.world import IP, World
from tests.support.builders import ident, launch, scalars

REQUEST = HttpRequest(b"GET", b"/", {}, b"")
EXECUTOR = {"executor_id": ident("e"), "command": {"value": "work"}}
LARGE_READS = {
    "/state": lambda view: v0_reply(REQUEST, v0_reads.state(view, {})),
    "JSON": lambda view: v1_reply(Response, {"get_state": reads.state(view)}, codec.JSON),
    "protobuf": lambda view: v1_reply(Response, {"get_state": reads.state(view)}, codec.PROTOBUF),
}


def body(reply):
    return b"".join(reply.slices) if isinstance(reply, Sliced) else reply.body


def rendered(document):
    return json.loads(body(v0_reply(REQUEST, document)))


@pytest.mark.parametrize("read", LARGE_READS.values(), ids=LARGE_READS)
def test_a_sliced_read_shows_the_moment_at_which_it_began(read):
    world = World()
    first, second, third = [world.agent("cpus:2000;mem:200000") for _ in range(3)]
    staying, leaving = world.framework("a"), world.framework("b", suppressed=True)
    tasks = staying.launch(1500, first)
    staying.launch(1, second, executor=EXECUTOR)
    expected, reply = body(read(world.view)), read(world.view)
    assert isinstance(reply, Sliced)

    for task in tasks[::3]:
        first.finish((staying.id, task))
    second.exit_executor((staying.id, "e"))
    world.settle()
    staying.launch(5, first)
    window = {"start": {"nanoseconds": 1}}
    machines = [{"hostname": second.info.hostname, "ip": IP}]
    schedule = {"windows": [{"machine_ids": machines, "unavailability": window}]}
    world.operate("UPDATE_MAINTENANCE_SCHEDULE", schedule=schedule)
    world.operate("TEARDOWN", framework_id=ident(leaving.id))
    world.operate("MARK_AGENT_GONE", agent_id=ident(third.id))
    assert body(read(world.view)) != expected
    assert body(reply) == expected


@pytest.mark.parametrize("kind", ["DEACTIVATE_AGENT", "DRAIN_AGENT"])
def test_an_agent_that_is_out_of_service_is_connected_but_not_active(kind):
    world = World()
    agent = world.agent()

    def activity():
        state, gauges = (
            rendered(v0_reads.state(world.view, {})),
            metrics.snapshot(world.cluster),
        )
        assert gauges["master/slaves_connected"] == 1
        return {
            rendered(reads.state(world.view))["get_agents"]["agents"][0]["active"],
            state["slaves"][0]["active"],
            state["activated_slaves"] == 1,
            state["deactivated_slaves"] == 0,
            gauges["master/slaves_active"] == 1,
            gauges["master/slaves_inactive"] == 0,
        }

    world.operate(kind, agent_id=ident(agent.id))
    assert activity() == {False}
    world.operate("REACTIVATE_AGENT", agent_id=ident(agent.id))
    assert activity() == {True}


def test_a_task_without_a_status_is_listed_as_the_oldest():
    world = World()
    agent, framework = world.agent(), world.framework("a")
    (running,) = framework.launch()
    agent.paused, offers = True, framework.held()
    staging = framework.task(offers[0], scalars(cpus=1))
    framework.answer(offers, launch(staging))
    page = rendered(asyncio.run(v0_reads.tasks(world.view, {"order": "asc"})))
    assert [task["id"] for task in page["tasks"]] == [staging["name"], running]


def test_the_summary_leaves_out_the_tasks_of_removed_framework_ids():
    world = World()
    world.agent()
    framework = world.framework("a")
    framework.launch()
    world.operate("TEARDOWN", framework_id=ident(framework.id))
    (agent,) = rendered(asyncio.run(v0_reads.summary(world.view)))["slaves"]
    assert (agent["framework_ids"], agent["TASK_KILLED"]) == ([], 0)


def test_the_ports_that_a_framework_is_offered_on_several_agents_are_added_up():
    world = World()
    for span in ("1-2", "7-8", "2-4", "10-10"):
        world.agent(f"cpus:1;ports:[{span}]")
    world.framework("a")
    (entry,) = rendered(v0_reads.frameworks(world.view, None))["frameworks"]
    assert entry["offered_resources"]["ports"] == "[1-4, 7-8, 10-10]"
