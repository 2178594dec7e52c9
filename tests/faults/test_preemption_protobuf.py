"""Demand, asks and explanations in binary protobuf, by their published field numbers."""

import getpass

from tests.support.lending import start
from tests.support.protowire import decode, encode, field
from tests.support.transport import OPERATOR, PROTOBUF, SCHEDULER
from tests.support.waiting import FOREVER

BINARY = {"Content-Type": PROTOBUF, "Accept": PROTOBUF}
EVENTS = {1: ("SUBSCRIBED", 2), 1000: ("PREEMPTION", 1000)}
PREEMPTION_AWARE, DEMAND_DRIVEN = 1000, 1001
GET_PREEMPTION, EXPLAIN = 1000, 1001
TOO_BIG = 5


def event(record):
    if known := EVENTS.get(field(record, 1)):
        return {"type": known[0], known[0].lower(): field(record, known[1])}
    return {"type": "OTHER"}


def subscribe(master, role, capability, framework_id=None):
    info = {1: getpass.getuser(), 2: "binary", 4: float(FOREVER), 6: role, 10: {1: capability}}
    call = {2: 1, 3: {1: info}}
    if framework_id:
        call[1] = info[3] = {1: framework_id}
    return master.stream(SCHEDULER, encode(call), BINARY, decode=event)


def cpus(amount):
    return {1: "cpus", 2: 0, 3: {1: float(amount)}}


def operate(master, number, body=None):
    call = {1: number} | ({number: body} if body else {})
    response = master.request("POST", OPERATOR, encode(call), BINARY)
    assert (response.status, field(response.body, 1)) == (200, number)
    return field(response.body, number)


def test_a_binary_request_leads_to_a_binary_ask(cluster):
    start(cluster, owner=4)
    master, guest = cluster.master, cluster.framework(["guest"], base=(), failover_timeout=FOREVER)
    tasks = [guest.start(cpus=1).encode() for _ in range(4)]
    asks = subscribe(master, "guest", PREEMPTION_AWARE, guest.id)
    assert 2 not in decode(asks.wait("PREEMPTION"))

    stream = subscribe(master, "owner", DEMAND_DRIVEN)
    call = {1: field(stream.wait("SUBSCRIBED"), 1), 2: 11, 11: {1: {2: cpus(1), 1000: 2}}}
    headers = BINARY | {"Mesos-Stream-Id": stream.headers["Mesos-Stream-Id"]}
    assert master.request("POST", SCHEDULER, encode(call), headers).status == 202

    ask = asks.wait("PREEMPTION", lambda ask: len(decode(ask).get(2, [])) == 2)
    assert {field(victim, 1, 1) for victim in decode(ask)[2]} == set(tasks[2:])
    victim = field(ask, 2)
    assert field(victim, 2, 1).decode() == field(ask, 3, 1, 1).decode() == cluster.agent.id
    assert field(victim, 3) == b"guest"
    assert {field(each, 1): field(each, 3, 1) for each in decode(victim)[4]} == {
        b"cpus": 1,
        b"mem": 64,
    }
    assert FOREVER / 2 < field(victim, 5) <= FOREVER
    assert b"owner" in field(victim, 6)
    assert round(field(ask, 4), 3) == 0.6

    report = decode(operate(master, GET_PREEMPTION))
    assert {field(victim, 7, 1).decode() for victim in report[1]} == {guest.id}
    (owner,) = [role for role in report[2] if field(role, 1) == b"owner"]
    assert (field(owner, 2, 1), field(owner, 2, 2, 1)) == (b"cpus", 2)


def test_an_explanation_in_binary(framework):
    answer = operate(framework.master, EXPLAIN, {1: {1: framework.id}, 2: {2: cpus(5)}})
    (reason,) = decode(answer)[1]
    assert (field(reason, 1), field(reason, 2)) == (TOO_BIG, 1)
    (largest,) = [each for each in decode(reason)[7] if field(each, 1) == b"cpus"]
    assert field(largest, 3, 1) == 4
