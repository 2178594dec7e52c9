"""Stating demand, and the present ask."""

import time

import pytest

from runrig.client import Operator, Refused, Scheduler, Unreachable, command_task, scalars, totals
from runrig.client._scheduler import ReceivedNotice
from runrig.wire import mesos
from runrig.wire.scheduler import Event, Victim
from tests.client.reading import Reader, address, framework_info, subscribed
from tests.support.builders import SLEEP
from tests.support.lending import claim, start
from tests.support.proxy import Proxy
from tests.support.waiting import FOREVER, eventually

SIZE = scalars(cpus=0.5, mem=64)


def info_with(capability, *roles):
    kinds = ["MULTI_ROLE", capability]
    return framework_info(*roles, capabilities=tuple(map(mesos.FrameworkInfo.Capability, kinds)))


def wanting(count):
    return [mesos.Request(resources=SIZE, count=count)]


def cpus_offered(events):
    return totals(events.offer().resources)["cpus"]


def requests_sent(proxy):
    return proxy.sent.count(b'"REQUEST"')


@pytest.fixture
def driven(proxy):
    with subscribed(proxy.address, info_with("DEMAND_DRIVEN")) as pair:
        yield pair


@pytest.mark.parametrize("protobuf", [False, True])
def test_demand_stated_before_subscribing_is_stated_to_every_master(cluster, master, protobuf):
    with Scheduler(info_with("DEMAND_DRIVEN"), master, protobuf=protobuf) as scheduler:
        scheduler.request(wanting(1))
        events = Reader(scheduler)
        assert cpus_offered(events) == 0.5
        cluster.master.restart()
        events.wait("SUBSCRIBED")
        assert cpus_offered(events) == 0.5


def test_demand_that_a_launch_has_lowered_is_not_stated_again(proxy, driven):
    scheduler, events = driven
    scheduler.request(wanting(1))
    events.launch(SLEEP)
    proxy.cut()
    events.wait("SUBSCRIBED")
    assert requests_sent(proxy) == 1


def test_nor_is_demand_that_a_launch_may_have_lowered(proxy, driven):
    scheduler, events = driven
    scheduler.request(wanting(1))
    proxy.lose_answer_to(b"ACCEPT")
    with pytest.raises(Unreachable) as caught:
        events.launch(SLEEP)
    assert caught.value.outcome_unknown
    events.wait("SUBSCRIBED")
    assert requests_sent(proxy) == 1


def test_a_launch_that_never_left_keeps_the_demand(proxy, driven):
    scheduler, events = driven
    scheduler.request(wanting(1))
    offer = events.offer()
    with proxy.outage():
        scheduler.request([mesos.Request(resources=scalars(cpus=3, mem=64))])
        with pytest.raises(Unreachable):
            scheduler.launch(offer, [command_task(offer, "t", SLEEP, resources=SIZE)])
    assert cpus_offered(events) == 3


def test_demand_is_not_stated_again_for_other_roles(proxy, driven):
    scheduler, events = driven
    scheduler.request([mesos.Request(resources=SIZE, role="dev")])
    scheduler.update_framework(info_with("DEMAND_DRIVEN", "other"))
    proxy.cut()
    events.wait("SUBSCRIBED")
    assert requests_sent(proxy) == 1


def test_a_refused_request_leaves_the_earlier_one_to_be_stated_again(proxy, driven):
    scheduler, events = driven
    scheduler.request(wanting(1))
    with pytest.raises(Refused, match="count"):
        scheduler.request(wanting(0))
    proxy.cut()
    events.wait("SUBSCRIBED")
    assert cpus_offered(events) == 0.5


def test_a_bad_request_made_without_a_master_is_raised_by_events(master):
    with Scheduler(framework_info(), master) as scheduler:
        scheduler.request(wanting(0))
        with pytest.raises(Refused, match="count"):
            next(scheduler.events())


def test_an_ask_counts_down_until_it_is_void():
    def ask(strict, negotiable, valid):
        ids = mesos.TaskID("t"), mesos.AgentID("a")
        victims = [(Victim(*ids, seconds_left=left),) for left in (strict, negotiable)]
        return Event.Preemption(*victims, valid_seconds=valid)

    received = ReceivedNotice(ask(1, 15, 3), received_at=100)
    assert [received.at(now) for now in (100, 102, 103)] == [ask(1, 15, 3), ask(0, 13, 1), None]
    assert ReceivedNotice(Event.Preemption(valid_seconds=3), received_at=100).at(100) is None


@pytest.fixture
def asked(cluster):
    """A scheduler whose one task is asked for, its reader, its proxy and the claimant."""
    start(cluster, resources="cpus:0.5;mem:64", flags={"preemption_interval": "1secs"}, owner=0.5)
    with (
        Proxy(cluster.master.port) as proxy,
        subscribed(proxy.address, info_with("PREEMPTION_AWARE")) as (scheduler, events),
    ):
        events.launch(SLEEP)
        events.status("TASK_RUNNING")
        assert scheduler.ask is None
        owner = claim(cluster, cpus=0.5)
        events.wait("PREEMPTION", lambda ask: ask.negotiable)
        yield scheduler, events, proxy, owner


def test_the_ask_stands_until_it_is_withdrawn(asked):
    scheduler, events, _, owner = asked
    (first,), (later,) = scheduler.ask.negotiable, scheduler.ask.negotiable
    assert first.task_id.value == "task"
    assert later.seconds_left < first.seconds_left < FOREVER
    owner.send("REQUEST", requests=[])
    events.wait("PREEMPTION", lambda ask: not ask.negotiable)
    assert scheduler.ask is None


def test_an_ask_that_is_not_repeated_becomes_void(asked):
    scheduler, _, proxy, _ = asked
    proxy.go_silent()
    time.sleep(scheduler.ask.valid_seconds)
    assert scheduler.ask is None


def test_an_ask_is_void_with_its_stream_and_returns_with_the_next(asked):
    scheduler, events, proxy, _ = asked
    proxy.cut()
    eventually(lambda: scheduler.ask is None)
    events.wait("SUBSCRIBED")
    assert scheduler.ask is None
    events.wait("PREEMPTION")
    assert scheduler.ask.negotiable
    scheduler.close()
    assert scheduler.ask is None


@pytest.mark.parametrize("protobuf", [False, True])
def test_an_operator_sees_the_ask_and_why_a_request_waits(cluster, asked, protobuf):
    framework_id = asked[0].framework.id
    with Operator(address(cluster.master), protobuf=protobuf) as operator:
        report = operator.preemption()
        (reason,) = operator.explain(framework_id, mesos.Request(resources=scalars(cpus=9)))
    assert [(v.task_id.value, v.framework_id) for v in report.victims] == [("task", framework_id)]
    assert {role.name: role for role in report.roles}["owner"].demand["cpus"].value == 0.5
    assert (reason.type, reason.agents, totals(reason.largest)["cpus"]) == ("TOO_BIG", 1, 0.5)
