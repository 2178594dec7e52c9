"""MESOS-7564 and MESOS-9258: proxies drop idle streams, and never close dead ones."""

import copy

from tests.support.builders import ident
from tests.support.framework import Framework
from tests.support.proxy import Proxy
from tests.support.transport import OPERATOR
from tests.support.waiting import FOREVER, settles
from tests.support.workloads import Executor

IDLE_SECONDS = 22  # Heartbeats come every 15.


def proxy_to(server, **options):
    return server.cluster.cleanup.enter_context(Proxy(server.port, **options))


def seen_through(proxy, server):
    view = copy.copy(server)
    view.port = proxy.port
    return view


def subscribe_through(proxy, cluster):
    framework = Framework(cluster, failover_timeout=FOREVER)
    framework.master = seen_through(proxy, cluster.master)
    return framework.subscribe()


def operator_subscribers(cluster):
    return cluster.master.get("/metrics/snapshot")["master/operator_event_stream_subscribers"]


def test_heartbeats_keep_every_kind_of_stream_up_through_a_proxy_that_cuts_idle_ones(cluster):
    cluster.start(offer_hold="1hrs")
    to_master, to_agent = (proxy_to(s, idle_seconds=IDLE_SECONDS) for s in cluster.servers)
    framework = subscribe_through(to_master, cluster)
    operator = seen_through(to_master, cluster.master).stream(OPERATOR, {"type": "SUBSCRIBE"})
    executor = Executor(framework)
    command = executor.info["command"]
    command["value"] = f"export MESOS_AGENT_ENDPOINT={to_agent.address}; {command['value']}"
    task = executor.start()

    framework.expect_none("FAILURE", seconds=IDLE_SECONDS * 1.3)

    assert executor.events("HEARTBEAT") and len(executor.events("SUBSCRIBED")) == 1
    executor.tell(b"finish")
    framework.status(task, "TASK_FINISHED")
    assert operator.wait("TASK_UPDATED", lambda event: event["state"] == "TASK_FINISHED")


def test_streams_that_a_proxy_cuts_are_reaped(cluster):
    proxy = proxy_to(cluster.start(offer_hold="1hrs").master)
    framework = subscribe_through(proxy, cluster)
    framework.offer(cpus=4)
    seen_through(proxy, cluster.master).stream(OPERATOR, {"type": "SUBSCRIBE"}).wait("SUBSCRIBED")
    assert operator_subscribers(cluster) == 1

    proxy.cut()

    settles(lambda: operator_subscribers(cluster), 0)
    settles(lambda: cluster.frameworks()[framework.id]["connected"], False)
    assert cluster.framework().offer(cpus=4)


def test_a_stream_that_has_gone_silent_gives_way_to_a_new_subscription(cluster, job):
    proxy = proxy_to(cluster.start(offer_hold="1hrs").master)
    framework = subscribe_through(proxy, cluster)
    task = framework.start(job.command)

    proxy.go_silent()
    job.finish()
    settles(cluster.tasks, {task: "TASK_FINISHED"})  # The update is lost in the proxy.

    successor = cluster.framework(id=ident(framework.id))
    successor.status(task, "TASK_FINISHED")
    assert successor.offer(cpus=4)
