"""Bad input gets its status and its cause, ends no server and changes no account."""

import json
import math

import pytest

from runrig.wire import codec, master, scheduler
from tests.support import protowire
from tests.support.builders import (
    ident,
    launch,
    quota,
    reserved,
    scalar,
    tagged,
    task_info,
    volume,
    with_id,
)
from tests.support.framework import Framework
from tests.support.transport import JSON, OPERATOR, PROTOBUF, SCHEDULER
from tests.support.waiting import settles

EXECUTOR = "/api/v1/executor"
BAD_AMOUNTS = [-1, "Infinity", "-Infinity", "NaN"]
BAD_IDS = ["..", ".", "", "../up", "/absolute", "nul\0", "x" * 256]

both_encodings = pytest.mark.parametrize("media_type", [JSON, PROTOBUF])


def ledger(cluster):
    """All that the servers hold about resources, apart from what is on offer just now."""
    entry, state = cluster.agent_entry(), cluster.agent.get("/state")
    return {
        "master": [entry["active"], entry["total_resources"], entry["allocated_resources"]],
        "agent": [state["resources"], state["reserved_resources"], len(state["frameworks"])],
        "roles": {
            name: [role[key] for key in ("weight", "quota", "allocated", "reserved")]
            for name, role in cluster.roles().items()
        },
        "tasks": cluster.tasks(),
        "frameworks": list(cluster.frameworks()),
    }


@pytest.fixture
def busy(cluster):
    """A framework with a task and reserved disk, all of which must be the same afterwards."""
    framework = cluster.start("cpus:4;mem:1024;disk(dev):1024").framework()
    framework.start(cpus=1)
    before = ledger(cluster)
    yield framework
    settles(lambda: ledger(cluster), before)
    assert framework.offer(cpus=3).amount("cpus") == 3
    assert not [server.name for server in cluster.servers if "Traceback" in server.log.read_text()]


def encoded(message, call, media_type):
    data = json.dumps(call).encode()
    return data if media_type == JSON else codec.encode(codec.decode(message, data), PROTOBUF)


def operate(cluster, call, media_type):
    body = encoded(master.Call, call, media_type)
    return cluster.master.request("POST", OPERATOR, body, {"Content-Type": media_type})


def accept(framework, operation, media_type):
    offer = framework.offer(cpus=3)
    framework.forget(offer)
    filters = {"refuse_seconds": 0}
    call = tagged("ACCEPT", offer_ids=offer.ids, operations=[operation], filters=filters)
    body = encoded(scheduler.Call, call | {"framework_id": ident(framework.id)}, media_type)
    headers = {
        "Content-Type": media_type,
        "Mesos-Stream-Id": framework.stream.headers["Mesos-Stream-Id"],
    }
    assert framework.master.request("POST", SCHEDULER, body, headers).status == 202


def assert_refused(response, status, cause):
    assert (response.status, cause in response.body.decode()) == (status, True), response


def assert_task_error(framework, task, cause, media_type=JSON):
    accept(framework, launch(task), media_type)
    status = framework.status(task["task_id"]["value"], "TASK_ERROR")
    assert cause in status["message"], task


def endpoints(cluster):
    master, agent = cluster.servers
    return [(master, SCHEDULER), (master, OPERATOR), (agent, OPERATOR), (agent, EXECUTOR)]


def test_malformed_calls(cluster, busy):
    bodies = [
        (b"", "malformed"),
        (b'{"type": "GET_', "malformed"),
        (b"\xff\xfe{\0}\0", "malformed"),
        (b"[]", "object"),
        (b'{"type": ["SUBSCRIBE"]}', "type"),
    ]
    for server, path in endpoints(cluster):
        for body, cause in bodies:
            assert_refused(server.request("POST", path, body), 400, cause)
        binary = server.request("POST", path, b"\xff" * 9, {"Content-Type": PROTOBUF})
        assert_refused(binary, 400, "not a protobuf")
        text = server.request("POST", path, b"{}", {"Content-Type": "text/plain"})
        assert_refused(text, 415, "Content-Type")
    assert_refused(busy.call("KILL"), 400, "kill")
    assert_refused(busy.call("KILL", task_id={}), 400, "kill.task_id")
    assert_refused(busy.call("SUPPRESS", roles=[1]), 400, "suppress.roles[0]")
    assert_refused(cluster.master.call("RESERVE_RESOURCES", resources=[]), 400, "agent_id")


def test_bodies_over_the_limits(cluster, busy):
    too_large, too_deep = bytes(32 * 2**20 + 1), b'{"x":' * 100_000
    for server, path in endpoints(cluster):
        assert_refused(server.request("POST", path, too_large), 413, "32 MiB")
        assert_refused(server.request("POST", path, too_deep), 400, "100 deep")

    container_id = {1: "c"}
    for _ in range(150):
        container_id = {1: "c", 2: container_id}
    wait_container = protowire.encode({1: 23, 14: {1: container_id}})
    response = cluster.agent.request("POST", OPERATOR, wait_container, {"Content-Type": PROTOBUF})
    assert_refused(response, 400, "100 deep")


@both_encodings
def test_bad_amounts_from_a_framework(cluster, busy, media_type):
    agent_id = cluster.agent.id
    for number, amount in enumerate(BAD_AMOUNTS):
        assert_task_error(busy, task_info(agent_id, cpus=amount), "cpus", media_type)
        if amount != "Infinity":  # Which is how a task says that it has no limit.
            task = task_info(agent_id, limits={"mem": {"value": amount}})
            assert_task_error(busy, task, "limit", media_type)

        reserve = tagged("RESERVE", resources=[reserved(scalar("cpus", amount))])
        accept(busy, with_id(reserve, f"reserve-{number}"), media_type)
        status = busy.operation_status(f"reserve-{number}")
        assert (status["state"], "cpus" in status["message"]) == ("OPERATION_ERROR", True)


@both_encodings
def test_bad_amounts_from_an_operator(cluster, busy, media_type):
    agent_id = ident(cluster.agent.id)
    for amount in BAD_AMOUNTS:
        cpus, limit = reserved(scalar("cpus", amount)), quota("dev", limits={"mem": amount})
        weights = [{"role": "dev", "weight": 2}, {"role": "ops", "weight": amount}]
        for call, cause in [
            (tagged("RESERVE_RESOURCES", agent_id=agent_id, resources=[cpus]), "cpus"),
            (tagged("UPDATE_QUOTA", quota_configs=[limit], force=True), "mem"),
            (tagged("UPDATE_WEIGHTS", weight_infos=weights), "weight"),
        ]:
            assert_refused(operate(cluster, call, media_type), 400, cause)


def test_bare_nan_and_infinity_are_not_json(cluster, busy):
    for amount in (math.nan, math.inf):
        weights = [{"role": "dev", "weight": amount}]
        assert_refused(cluster.master.call("UPDATE_WEIGHTS", weight_infos=weights), 400, "weight")


def test_times_that_are_no_numbers(cluster, busy):
    for seconds in ("NaN", "Infinity"):
        error = Framework(cluster, failover_timeout=seconds).connect().wait("ERROR")
        assert "failover_timeout" in error["message"]
    for seconds in BAD_AMOUNTS:
        busy.decline(busy.offer(cpus=3), refuse=seconds)
        busy.expect_no_offer(seconds=0.2)
        busy.send("REVIVE")


def test_ids_that_could_leave_their_directory(cluster, busy):
    agent_id, disk = cluster.agent.id, reserved(scalar("disk", 10), kind="STATIC")
    for name in BAD_IDS:
        assert_task_error(busy, task_info(agent_id) | {"task_id": ident(name)}, "task_id")
        executor = {"executor_id": ident(name), "command": {"value": "true"}}
        assert_task_error(busy, task_info(agent_id, None, executor=executor), "executor_id")
        create = tagged("CREATE_VOLUMES", agent_id=ident(agent_id), volumes=[volume(disk, name)])
        assert_refused(operate(cluster, create, JSON), 400, "persistence.id")

    for name in filter(None, BAD_IDS):  # An empty id asks for a new one.
        error = Framework(cluster, id=ident(name)).connect().wait("ERROR")
        assert "id" in error["message"]
    assert "role '../up'" in Framework(cluster, ["../up"]).connect().wait("ERROR")["message"]
    escaping = volume(disk, path="../up")
    response = cluster.master.call("CREATE_VOLUMES", agent_id=ident(agent_id), volumes=[escaping])
    assert_refused(response, 400, "container_path")
    assert not list(cluster.root.rglob("up"))
