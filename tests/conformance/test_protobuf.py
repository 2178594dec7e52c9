"""The same APIs with binary protobuf bodies. Numbers are those of the v1 schema."""

import getpass

from tests.support.builders import tagged
from tests.support.protowire import decode, encode, field
from tests.support.transport import JSON, OPERATOR, PROTOBUF, SCHEDULER

BINARY = {"Content-Type": PROTOBUF, "Accept": PROTOBUF}
SUBSCRIBE = encode({2: 1, 3: {1: {1: getpass.getuser(), 2: "binary"}}})
EVENTS = {1: "SUBSCRIBED", 2: "OFFERS", 4: "UPDATE"}
TASK_FINISHED = 2


def event(record):
    """For these events the body's field number is the type's number plus one."""
    number = field(record, 1)
    kind = EVENTS.get(number)
    return {"type": kind, kind.lower(): field(record, number + 1)} if kind else {"type": "OTHER"}


def test_scheduler_runs_a_task_using_only_protobuf(cluster, tmp_path):
    master = cluster.start().master
    stream = master.stream(SCHEDULER, SUBSCRIBE, BINARY, decode=event)
    assert stream.headers["Content-Type"] == PROTOBUF
    framework_id = field(stream.wait("SUBSCRIBED"), 1)
    headers = BINARY | {"Mesos-Stream-Id": stream.headers["Mesos-Stream-Id"]}

    def send(call):
        body = encode({1: framework_id} | call)
        assert master.request("POST", SCHEDULER, body, headers).status == 202

    offer = field(stream.wait("OFFERS"), 1)
    agent_id = field(offer, 3)
    assert field(agent_id, 1).decode() == cluster.agent.id
    resources = [{1: "cpus", 2: 0, 3: {1: 0.5}}, {1: "mem", 2: 0, 3: {1: 64.0}}]
    task = {1: "t", 2: {1: "t"}, 3: agent_id, 4: resources, 7: {3: f"touch {tmp_path}/ran"}}
    send({2: 3, 4: {1: field(offer, 1), 2: {1: 1, 2: {1: task}}}})  # ACCEPT with LAUNCH
    for _ in range(3):
        status = field(stream.wait("UPDATE"), 1)
        send({2: 8, 8: {1: agent_id, 2: {1: "t"}, 3: field(status, 11)}})  # ACKNOWLEDGE
        if field(status, 2) == TASK_FINISHED:
            break
    assert field(status, 2) == TASK_FINISHED
    assert (tmp_path / "ran").exists()


def test_request_and_response_encodings_are_independent(cluster):
    master = cluster.start_master()
    stream = master.stream(SCHEDULER, SUBSCRIBE, BINARY | {"Accept": JSON})
    first = stream.wait("SUBSCRIBED")["framework_id"]["value"]
    call = tagged("SUBSCRIBE", framework_info={"user": "nobody", "name": "text"})
    stream = master.stream(SCHEDULER, call, {"Accept": PROTOBUF}, decode=event)
    second = field(stream.wait("SUBSCRIBED"), 1, 1).decode()
    assert set(cluster.frameworks()) == {first, second}


def test_master_and_agent_operator_apis_speak_protobuf(cluster):
    cluster.start()
    response = cluster.master.request("POST", OPERATOR, encode({1: 10}), BINARY)  # GET_AGENTS
    assert response.headers["Content-Type"] == PROTOBUF
    info = field(response.body, 10, 1, 1)
    assert field(info, 1).decode() == cluster.agent.hostname
    (cpus,) = [resource for resource in decode(info)[3] if field(resource, 1) == b"cpus"]
    assert field(cpus, 3, 1) == 4.0
    response = cluster.agent.request("POST", OPERATOR, encode({1: 1}), BINARY)  # GET_HEALTH
    assert field(response.body, 2, 1) == 1


def test_truncated_or_incomplete_protobuf_is_a_bad_request(cluster):
    master = cluster.start_master()
    without_name = encode({2: 1, 3: {1: {1: "nobody"}}})
    for body in (SUBSCRIBE[:-3], without_name):
        assert master.request("POST", SCHEDULER, body, BINARY).status == 400
