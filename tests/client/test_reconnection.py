"""Masters that restart, and streams that are split, cut or silenced."""

import itertools
import time

import pytest

from runrig.client import Operator, Refused, Scheduler, Unreachable, command_task, scalars
from runrig.wire.scheduler import AttributeConstraint, OfferConstraints
from tests.client.reading import Reader, framework_info, subscribed
from tests.client.stand_in import Answer, StandIn, stream
from tests.support.builders import SLEEP, ident, tagged
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

SUBSCRIBED = tagged("SUBSCRIBED", framework_id=ident("id"))


def only_on(hostname, role):
    predicate = AttributeConstraint.Predicate
    constraint = AttributeConstraint(
        AttributeConstraint.Selector("HOSTNAME"),
        predicate(text_equals=predicate.TextEquals(hostname)),
    )
    group = OfferConstraints.RoleConstraints.Group((constraint,))
    return OfferConstraints({role: OfferConstraints.RoleConstraints((group,))})


def test_a_framework_and_its_settings_outlive_a_restart_of_the_master(cluster, master, job):
    info = framework_info("quiet", "picky", "dev", checkpoint=True)
    with subscribed(master, info, suppressed_roles=["quiet", "picky"]) as (scheduler, events):
        events.launch(job.command)
        events.status("TASK_RUNNING")
        scheduler.update_framework(offer_constraints=only_on("elsewhere", "picky"))
        scheduler.unsuppress("picky")
        scheduler.suppress("dev")
        framework_id = scheduler.framework.id

        cluster.master.restart()
        assert events.wait("SUBSCRIBED").framework_id == framework_id
        assert len(events.disconnections) == 1
        events.seen.clear()
        job.finish()
        events.status("TASK_FINISHED")
        assert "OFFERS" not in [event.type for event in events.seen]
        scheduler.update_framework(offer_constraints=OfferConstraints())
        assert events.wait("OFFERS").offers[0].allocation_info.role == "picky"


def test_a_call_to_a_restarted_master_is_unreachable_rather_than_refused(cluster, master):
    with subscribed(master) as (scheduler, events):
        offer = events.offer()
        cluster.master.restart()
        with pytest.raises(Unreachable) as caught:
            scheduler.launch(offer, [command_task(offer, "t", SLEEP, resources=scalars(cpus=1))])
        assert not caught.value.outcome_unknown
        scheduler.decline(offer)
        assert events.offer().id != offer.id
        assert len(events.disconnections) == 1


def test_suppression_changed_during_an_outage_takes_effect_after_it(proxy):
    with subscribed(proxy.address, suppressed_roles=["dev"]) as (scheduler, events):
        with proxy.outage():
            scheduler.revive()
        assert events.offer()


def test_suppression_changed_while_subscribing_is_not_lost():
    def answer(call):
        if call["type"] != "SUBSCRIBE":
            return Answer(200)
        scheduler.suppress()
        return stream(SUBSCRIBED)

    with StandIn(answer) as master, Scheduler(framework_info(), master.address) as scheduler:
        Reader(scheduler).wait("SUBSCRIBED")
    assert master.calls[-1]["update_framework"]["suppressed_roles"] == ["dev"]


def test_an_accept_whose_answer_is_lost_is_not_sent_again(cluster, proxy):
    with subscribed(proxy.address) as (_, events):
        proxy.lose_answer_to(b'"ACCEPT"')
        with pytest.raises(Unreachable) as caught:
            events.launch(SLEEP)
        assert caught.value.outcome_unknown
        eventually(cluster.tasks)
        events.wait("SUBSCRIBED")
        assert proxy.sent.count(b'"ACCEPT"') == 1
        assert list(cluster.tasks()) == ["task"]


@pytest.mark.parametrize("protobuf", [False, True], ids=["json", "protobuf"])
def test_records_may_be_split_at_every_byte(cluster, master, protobuf):
    with (
        Proxy(cluster.master.port, split=True) as proxy,
        subscribed(proxy.address, protobuf=protobuf) as (_, events),
    ):
        events.launch("true", task_id="tâche")
        assert events.status("TASK_FINISHED").task_id.value == "tâche"
        assert events.disconnections == []


def test_a_task_is_followed_through_a_proxy_that_cuts_idle_connections(cluster, master, job):
    with subscribed(master) as (first, events):
        events.launch(job.command)
        events.status("TASK_RUNNING")
    with (
        Proxy(cluster.master.port, idle_seconds=0.5) as proxy,
        subscribed(proxy.address, first.framework) as (_, events),
    ):
        events.wait("SUBSCRIBED")
        job.finish()
        assert events.status("TASK_FINISHED").task_id.value == "task"


def test_a_silent_stream_is_given_up_for_a_new_one(proxy):
    with subscribed(proxy.address, heartbeat_timeout=0.5) as (scheduler, events):
        void, framework_id = events.offer(), scheduler.framework.id
        proxy.go_silent()
        assert events.wait("SUBSCRIBED").framework_id == framework_id
        assert "silent for too long" in events.disconnections[-1].message
        assert events.offer().id != void.id


def test_the_announced_heartbeat_interval_sets_how_long_silence_is_borne():
    announcing = stream(
        tagged("SUBSCRIBED", framework_id=ident("id"), heartbeat_interval_seconds=0.04)
    )
    announcing.headers = {"Content-Length": 10**6, "Connection": "keep-alive"}
    with (
        StandIn(lambda call: announcing) as master,
        subscribed(master.address, timeout=3600) as (_, events),
    ):
        events.wait("SUBSCRIBED")
        assert "silent for too long" in events.disconnections[0].message


def test_an_operator_gets_the_whole_state_again_after_a_restart(cluster, master):
    with Operator(master) as operator:
        events = Reader(operator)
        before = events.wait("SUBSCRIBED").get_state.get_agents
        cluster.master.restart()
        cluster.wait_registered(cluster.agent)
        after = events.wait("SUBSCRIBED").get_state.get_agents
    assert after.agents[0].agent_info.id == before.agents[0].agent_info.id
    assert len(events.disconnections) == 1


def test_a_framework_without_a_failover_timeout_learns_that_it_was_removed(cluster, proxy):
    with subscribed(proxy.address, framework_info(failover_timeout=0)) as (_, events):
        proxy.cut()
        eventually(lambda: cluster.frameworks("completed_frameworks"))
        with pytest.raises(Refused, match="removed"):
            events.wait("SUBSCRIBED")


@pytest.mark.parametrize(
    "failure", [Answer(503), Answer(200, b"no record\n"), Answer(200, b"1\n{")]
)
def test_attempts_back_off_until_one_succeeds(failure):
    times = []

    def answer(call):
        times.append(time.monotonic())
        return failure if len(times) < 5 else stream(SUBSCRIBED)

    with StandIn(answer) as master, subscribed(master.address) as (_, events):
        assert events.disconnections == []
    pauses = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert all(pause >= least for pause, least in zip(pauses, [0.025, 0.05, 0.1, 0.2], strict=True))


def test_reconnect_timeout_ends_the_attempts():
    with (
        StandIn(lambda call: Answer(503, b"No leader")) as master,
        Scheduler(framework_info(), master.address, reconnect_timeout=0.2) as scheduler,
        pytest.raises(Unreachable, match="No leader"),
    ):
        Reader(scheduler).wait("SUBSCRIBED")
