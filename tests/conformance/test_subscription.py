"""Subscribing, failing over and leaving; the scheduler endpoint's HTTP errors."""

import pytest

from tests.support.builders import ident, tagged
from tests.support.framework import Framework
from tests.support.transport import JSON, SCHEDULER
from tests.support.waiting import FOREVER, eventually, settles

SUBSCRIBE = tagged("SUBSCRIBE", framework_info={"user": "nobody", "name": "plain"})


def test_subscription_opens_with_subscribed_and_the_master_lists_the_framework(cluster):
    cluster.start_master()
    framework = cluster.framework(name="first")
    assert framework.stream.events[0]["type"] == "SUBSCRIBED"
    assert framework.stream.headers["Content-Type"] == JSON
    assert framework.stream.headers["Mesos-Stream-Id"]
    assert framework.subscribed["master_info"]["port"] == cluster.master.port
    entry = cluster.frameworks()[framework.id]
    assert (entry["framework_info"]["name"], entry["active"]) == ("first", True)
    assert cluster.framework(name="first").id != framework.id


def test_heartbeats_keep_coming_at_the_announced_interval(cluster):
    cluster.start_master()
    framework = cluster.framework()
    interval = framework.subscribed["heartbeat_interval_seconds"]
    assert interval == 15
    for _ in range(2):
        framework.wait("HEARTBEAT", timeout=interval + 10)


def test_wrong_method_and_media_types_have_their_own_statuses(cluster):
    request = cluster.start_master().request
    assert request("GET", SCHEDULER).status == 405
    assert request("POST", SCHEDULER, SUBSCRIBE, {"Accept": "text/html"}).status == 406
    assert request("POST", SCHEDULER, SUBSCRIBE, {"Content-Type": "text/plain"}).status == 415
    assert request("POST", SCHEDULER, SUBSCRIBE, {"Content-Type": None}).status == 400
    assert cluster.frameworks() == {}


def test_malformed_calls_are_bad_requests(cluster):
    master = cluster.start_master()
    bodies = {
        "broken JSON": b'{"type": ',
        "not an object": [],
        "no type": {},
        "no body for the type": {"type": "SUBSCRIBE"},
        "required field missing": tagged("SUBSCRIBE", framework_info={"user": "nobody"}),
        "field of the wrong type": tagged("SUBSCRIBE", framework_info={"user": 1, "name": "n"}),
        "no framework id": {"type": "REVIVE"},
        "unknown framework": {"type": "REVIVE", "framework_id": ident("stranger")},
        "framework ids disagree": SUBSCRIBE | {"framework_id": ident("other")},
    }
    statuses = {why: master.request("POST", SCHEDULER, body).status for why, body in bodies.items()}
    assert statuses == dict.fromkeys(bodies, 400)


def test_unknown_fields_and_capabilities_are_ignored(cluster):
    framework = cluster.start().framework(capabilities=["FROM_THE_FUTURE"], novelty={"x": 1})
    assert framework.offer(cpus=4).role == "dev"


def test_calls_need_the_current_stream_id_and_subscribe_must_not_have_one(cluster):
    master = cluster.start_master()
    framework, other = cluster.framework(), cluster.framework()
    foreign = {"Mesos-Stream-Id": other.stream.headers["Mesos-Stream-Id"]}
    assert framework.call("REVIVE").status == 202
    assert framework.call("REVIVE", headers={"Mesos-Stream-Id": None}).status == 400
    assert framework.call("REVIVE", headers=foreign).status == 400
    assert master.request("POST", SCHEDULER, SUBSCRIBE, foreign).status == 400


def test_disconnected_framework_is_inactive_and_its_calls_are_forbidden(cluster):
    cluster.start_master()
    framework = cluster.framework(failover_timeout=FOREVER)
    framework.disconnect()
    settles(lambda: framework.call("REVIVE").status, 403)
    entry = cluster.frameworks()[framework.id]
    assert (entry["active"], entry["connected"]) == (False, False)


@pytest.mark.parametrize(
    "options",
    [{"roles": ["a", "a"]}, {"roles": ["has space"]}, {"roles": ["a//b"]}, {"role": "a"}],
    ids=["duplicate-role", "whitespace", "empty-component", "role-with-multi-role"],
)
def test_invalid_roles_get_an_error_event_and_a_closed_stream(cluster, options):
    cluster.start_master()
    stream = Framework(cluster, **options).connect()
    assert stream.status == 200
    assert stream.wait("ERROR")["message"]
    stream.wait_closed()
    assert cluster.frameworks() == {}


def test_second_subscription_takes_over_from_the_first(cluster, framework):
    framework.offer(cpus=4)
    successor = cluster.framework(id=ident(framework.id))
    assert successor.id == framework.id
    framework.wait("ERROR")
    framework.stream.wait_closed()
    assert framework.call("REVIVE").status == 400
    successor.run("true", cpus=4)


def test_tasks_survive_a_disconnection_within_the_failover_timeout(cluster, job):
    framework = cluster.start().framework(failover_timeout=FOREVER)
    task = framework.start(job.command)
    framework.disconnect()
    settles(lambda: cluster.frameworks()[framework.id]["connected"], False)
    framework.subscribe()
    assert framework.reconcile(task)["state"] == "TASK_RUNNING"
    job.finish()
    framework.status(task, "TASK_FINISHED")


def test_update_missed_while_disconnected_arrives_after_resubscribing(cluster, job):
    framework = cluster.start().framework(failover_timeout=FOREVER)
    task = framework.start(job.command)
    framework.disconnect()
    job.finish()
    eventually(lambda: not job.alive())
    assert framework.subscribe().status(task, "TASK_FINISHED")["uuid"]


def test_expired_failover_timeout_kills_tasks_and_retires_the_id(cluster, job):
    framework = cluster.start().framework(failover_timeout=1)
    framework.start(job.command)
    assert job.alive()
    framework.disconnect()
    eventually(lambda: not job.alive())
    eventually(lambda: framework.id in cluster.frameworks("completed_frameworks"))
    assert framework.connect().wait("ERROR")["message"]


def test_teardown_kills_tasks_closes_the_stream_and_frees_resources(cluster, job):
    framework = cluster.start().framework(failover_timeout=FOREVER)
    task = framework.start(job.command)
    assert job.alive()
    framework.send("TEARDOWN")
    framework.stream.wait_closed()
    eventually(lambda: not job.alive())
    settles(lambda: cluster.tasks("completed_tasks"), {task: "TASK_KILLED"})
    assert list(cluster.frameworks("completed_frameworks")) == [framework.id]
    cluster.framework().offer(cpus=4, mem=1024)
