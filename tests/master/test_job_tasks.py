"""What the master does for the job queue's tasks, and for no other framework's."""

import pytest

from runrig._internal.agent.storage import sandboxes
from runrig._internal.master.core.work import launch_validation
from runrig._internal.net.link import messages
from runrig.wire import mesos
from runrig.wire._redaction import without_secrets
from tests.master.world import World, plain, want
from tests.support.builders import b64, ident, launch, scalars

PINGS = {"agent_ping_timeout": 1, "max_agent_ping_timeouts": 2}
JOB = {"key": "7-18c2f", "script": b64(b"#!/bin/sh\necho hunter2\n")}
END = {
    "job_end": mesos.JobTaskEnd(0, output=mesos.JobOutput(True, 12)),
    "timestamp": 1_000_001.5,
    "peak_memory_bytes": 4096,
}


def attempt(framework, **fields):
    (offer,) = framework.held()
    task = framework.task(offer, scalars(cpus=1, mem=64), **fields)
    framework.answer([offer], launch(task))
    return framework.statuses[task["name"]]


def updates(framework, since=0):
    return [event.update.status for event in framework.events[since:] if event.update]


def is_real(status):
    return {name: getattr(status, name) for name in END} == END


def launched_unacknowledged(framework):
    """Its TASK_RUNNING stays at the head of the agent's updates."""
    (agent,), (offer,) = framework.world.agents, framework.held()
    task = framework.task(offer, scalars(cpus=1, mem=64))
    agent.paused = True
    framework.answer([offer], launch(task))
    agent.obey(agent.inbox.popleft())
    framework.world.settle()
    return framework.id, task["name"]


def test_the_queue_launches_a_task_of_a_job_and_no_reader_sees_its_script():
    world = World()
    agent = world.agent()
    assert attempt(world.queue("a"), job=JOB).state == "TASK_RUNNING"
    ((info,),) = [order.tasks for order in agent.obeyed if isinstance(order, messages.LaunchTasks)]
    assert plain(info.job) == JOB
    assert without_secrets(info).job == mesos.JobInfo(JOB["key"])
    assert JOB["script"] not in str(list(map(plain, world.view.all_task_lists()["tasks"])))


def test_no_other_framework_may():
    world = World()
    world.agent()
    status = attempt(world.framework("a", principal="alice"), job=JOB)
    assert status.state == "TASK_ERROR" and "only the job queue" in status.message


@pytest.mark.parametrize("key", ["", "7", "../7-a", "7-A", "7-a\n", "7-a/b", "7-" + "a" * 17])
def test_a_key_must_be_one_that_the_agent_can_make_a_directory_of(key):
    world = World()
    world.agent()
    status = attempt(world.queue("a"), job={"key": key})
    assert status.state == "TASK_ERROR" and "job.key" in status.message
    assert launch_validation.JOB_KEY == sandboxes.JOB_KEY


def test_a_task_of_a_job_has_no_executor():
    world = World()
    world.agent()
    executor = {"executor_id": ident("e"), "command": {"value": "work"}}
    status = attempt(world.queue("a"), job=JOB, executor=executor)
    assert status.state == "TASK_ERROR" and "command task" in status.message


def test_the_queues_ids_are_its_own():
    world = World()
    (event,) = world.framework("a", id=ident("jobs-0123abcd")).events
    assert "job queue's" in event.error.message
    assert world.queue("a", id=ident("jobs-0123abcd")).stream
    assert world.framework("a", id=ident("jobs-of-mine")).stream


def test_resume_reaches_the_agent_for_each_acknowledgement_that_has_it():
    world = World()
    agent, queue = world.agent(), world.queue("a")
    tasks = queue.launch(3)
    first, *others = (
        {"agent_id": ident(agent.id), "task_id": ident(task), "uuid": b64(bytes(16))} | fields
        for task, fields in zip(tasks, [{"resume": True}, {}, {"resume": True}], strict=True)
    )
    queue.call("ACKNOWLEDGE", **first, others=others)
    passed = [(order.task_id, order.resume) for order in agent.obeyed[-3:]]
    assert passed == list(zip(tasks, [True, False, True], strict=True))


def test_paused_and_a_jobs_end_pass_untouched():
    world = World()
    agent, queue = world.agent(), world.queue("a")
    (task,) = queue.launch()
    agent.finish((queue.id, task), "TASK_RUNNING", paused=True)
    world.settle()
    assert queue.statuses[task].paused
    agent.finish((queue.id, task), **END)
    world.settle()
    assert is_real(queue.statuses[task])


@pytest.mark.parametrize("absence", ["brief", "given up", "restart", "given up and restart"])
@pytest.mark.parametrize(
    ("state", "reason"), [("TASK_FINISHED", None), ("TASK_KILLED", "REASON_CONTAINER_PREEMPTED")]
)
def test_the_queue_hears_of_a_late_end_before_any_offer(absence, state, reason):
    world = World(**PINGS)
    agent, queue = world.agent(), world.queue("a")
    key = launched_unacknowledged(queue)
    agent.disconnect()
    agent.finish(key, state, reason=reason, **END)
    world.advance(10 if "given up" in absence else 0)
    if "restart" in absence:
        world.restart()
        queue.subscribe()
        world.settle()
    before, agent.paused = len(queue.events), False
    agent.connect()
    world.settle()
    assert [event.type for event in queue.events[before:]] == ["UPDATE", "OFFERS", "UPDATE"]
    early, own = updates(queue, before)
    assert (early.state, early.uuid) == (state, None) and is_real(early)
    assert early.reason == (reason or "REASON_AGENT_REREGISTERED")
    assert own.uuid and own.state == state
    assert (agent.tasks, world.cluster.frameworks[queue.id].tasks) == ({}, {})


def test_a_queue_that_subscribes_after_the_agent_has_returned_hears_of_it_first():
    world = World()
    agent, queue = world.agent(), world.queue("a")
    key = launched_unacknowledged(queue)
    world.restart()
    agent.finish(key, **END)
    agent.connect()
    world.settle()
    before = len(queue.events)
    queue.subscribe()
    world.settle()
    kinds = [event.type for event in queue.events[before:]]
    assert kinds.index("UPDATE") < kinds.index("OFFERS")
    assert is_real(queue.statuses[key[1]])


def test_another_framework_still_hears_each_update_in_its_order():
    world = World(**PINGS)
    agent, framework = world.agent(), world.framework("a")
    key = launched_unacknowledged(framework)
    world.advance(10)
    agent.disconnect()
    agent.finish(key)
    before, agent.paused = len(framework.events), False
    agent.connect()
    world.settle()
    heard = [(status.state, bool(status.uuid)) for status in updates(framework, before)]
    assert heard == [("TASK_RUNNING", True), ("TASK_FINISHED", True)]


@pytest.mark.parametrize("named", [False, True])
def test_reconciliation_gives_the_real_end_or_none(named):
    world = World()
    agent, queue = world.agent(), world.queue("a")
    key = launched_unacknowledged(queue)
    asked = [{"task_id": ident(key[1])}] if named else []
    agent.finish(key, **END)
    queue.call("RECONCILE", tasks=asked)
    assert queue.statuses[key[1]].state == "TASK_RUNNING"
    agent.obey(agent.inbox.popleft())
    queue.call("RECONCILE", tasks=asked)
    status = queue.statuses[key[1]]
    assert (status.state, status.reason) == ("TASK_FINISHED", "REASON_RECONCILIATION")
    assert is_real(status) and status.uuid is None


def test_an_end_stays_whole_when_its_agent_is_lost_before_the_acknowledgement():
    world = World(**PINGS)
    agent, queue = world.agent(), world.queue("a")
    (task,) = queue.launch()
    queue.disconnect()
    agent.finish((queue.id, task), **END)
    agent.disconnect()
    queue.subscribe()
    world.advance(10)
    assert not world.cluster.agents and is_real(queue.statuses[task])


@pytest.mark.parametrize(
    "bad", [want(mem=2e12), want(role="unheard-of"), want(count=0), {"resources": []}]
)
def test_one_bad_request_of_the_queue_spoils_no_other(bad):
    world = World()
    world.agent()
    queue = world.queue("a", capabilities=["DEMAND_DRIVEN"])
    queue.request(bad, want(3))
    assert queue.amount("cpus") == 3


def test_a_role_that_is_no_longer_listed_spoils_no_other():
    world = World(roles=frozenset({"a"}))
    world.agent()
    queue = world.queue("a", "dropped", capabilities=["DEMAND_DRIVEN"])
    queue.request(want(role="dropped"), want(3, role="a"))
    assert queue.amount("cpus") == 3
    assert "--roles" in world.framework("a", "dropped").events[0].error.message
    assert "invalid/" in world.queue("a", "invalid/").events[0].error.message


def test_requests_that_wait_for_a_busy_agent_hide_no_other():
    world = World()
    busy = world.agent("cpus:1;mem:4096")
    queue = world.queue("a", capabilities=["DEMAND_DRIVEN"])
    queue.request(want())
    queue.launch()
    waiting = [want(mem=100 + n, agent_id=ident(busy.id), priority=1) for n in range(999)]
    idle = world.agent()
    queue.request(*waiting)
    world.advance(40)
    queue.request(*waiting, want(2))
    assert queue.amount("cpus", idle) == 2


@pytest.mark.parametrize(("blocker", "offered"), [("a", 1), ("c", 0)])
def test_room_that_gathers_behind_the_roles_own_task_gives_way_to_a_lower_share(blocker, offered):
    world = World()
    world.agent()
    queue = world.queue("a", "b", "c", capabilities=["DEMAND_DRIVEN"])
    queue.request(want(role=blocker))
    queue.launch()
    queue.request(want(4, role="a"))
    world.advance(40)
    assert world.allocator.earmarks
    queue.request(want(4, role="a"), want(role="b"))
    world.advance(1)
    assert queue.amount("cpus") == offered


def test_tiny_tasks_fill_an_agent_in_short_passes():
    world = World()
    queue = world.queue("a", "b", capabilities=["DEMAND_DRIVEN"])
    queue.request(want(0.001, 1, role="a", count=10**6), want(100, role="b"))
    world.agent("cpus:2;mem:4096")
    assert len(queue.held()) == 4 and queue.amount("cpus") == pytest.approx(2)
