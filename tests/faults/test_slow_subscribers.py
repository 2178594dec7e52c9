"""MESOS-7748: the queue of a subscriber that did not read grew until memory ran out."""

import json

import psutil

from tests.support.builders import ident, labels, tagged
from tests.support.framework import Framework
from tests.support.transport import OPERATOR, SCHEDULER, Stream
from tests.support.waiting import FOREVER, settles

MEBIBYTE = 2**20


def subscribe_and_never_read(cluster, path, call):
    stream = Stream(cluster.master.port, path, call)
    cluster.cleanup.callback(stream.close)
    assert stream.status == 200
    return stream


def resident_bytes(server):
    return psutil.Process(server.process.pid).memory_info().rss


def test_a_scheduler_that_never_reads_its_100_000_events_is_dropped(cluster, framework):
    deaf = Framework(cluster, roles=["deaf"], failover_timeout=FOREVER)
    call = tagged("SUBSCRIBE", framework_info=deaf.info, suppressed_roles=["deaf"])
    deaf.stream = subscribe_and_never_read(cluster, SCHEDULER, call)
    settles(lambda: len(cluster.frameworks()), 2)
    (deaf.info["id"],) = map(ident, cluster.frameworks().keys() - {framework.id})
    before = resident_bytes(cluster.master)

    unknown_tasks = [{"task_id": ident(f"task-{n}")} for n in range(10_000)]
    for _ in range(10):
        assert deaf.call("RECONCILE", tasks=unknown_tasks).status in (202, 403)
    assert resident_bytes(cluster.master) - before < 128 * MEBIBYTE
    framework.run("true")

    settles(lambda: cluster.frameworks()[deaf.id]["connected"], False)
    assert cluster.frameworks()[framework.id]["connected"]


def test_an_operator_that_never_reads_costs_bounded_memory_and_the_others_nothing(cluster):
    master = cluster.start_master(registry="in_memory")
    framework = cluster.framework()
    deaf = subscribe_and_never_read(cluster, OPERATOR, {"type": "SUBSCRIBE"})
    attentive = master.stream(
        OPERATOR, {"type": "SUBSCRIBE"}, decode=lambda record: {"type": json.loads(record)["type"]}
    )
    attentive.wait("SUBSCRIBED")
    before = resident_bytes(master)

    for number in range(250):
        assert framework.update({"labels": labels(load=str(number).zfill(MEBIBYTE))}).status == 200
        attentive.wait("FRAMEWORK_UPDATED")
        assert resident_bytes(master) - before < 128 * MEBIBYTE

    assert master.get("/metrics/snapshot")["master/operator_event_stream_subscribers"] == 1
    deaf.start().wait_closed()
    assert len(deaf.events) < 100
