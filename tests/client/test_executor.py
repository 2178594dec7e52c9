"""The executor library runs in the test, in place of an idle process that a real agent started."""

import contextlib
import json
import shlex
import sys

import pytest

from runrig.client import ClientError, Executor, Refused, Unreachable, scalars
from runrig.wire import mesos
from tests.client.reading import Reader, framework_info, subscribed
from tests.client.stand_in import Answer, StandIn, stream
from tests.support.builders import b64, ident, tagged, task_info
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

EXECUTOR_ID, TASK_ID = mesos.ExecutorID("executor"), mesos.TaskID("task")
DUMP_ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)))"
SUBSCRIBED = tagged(
    "SUBSCRIBED",
    executor_info={"executor_id": ident("executor")},
    framework_info={"user": "someone", "name": "framework"},
    agent_info={"hostname": "host"},
)


@pytest.fixture
def launched(cluster, master, tmp_path, monkeypatch):
    """Launches a task. Gives the scheduler's Reader, the executor's, and the executor's Proxy."""
    stack = contextlib.ExitStack()
    dump = tmp_path / "environment"
    script = f"{shlex.join([sys.executable, '-c', DUMP_ENVIRONMENT])} > part; mv part {dump}"
    info = mesos.ExecutorInfo(
        EXECUTOR_ID,
        command=mesos.CommandInfo(value=f"{script}; exec sleep 600"),
        resources=scalars(cpus=0.1, mem=32),
    )

    def launch(*, checkpoint=False, protobuf=False):
        framework = framework_info(checkpoint=checkpoint)
        scheduler, events = stack.enter_context(subscribed(master, framework))
        offer = events.offer()
        task = mesos.TaskInfo("task", TASK_ID, offer.agent_id, scalars(cpus=1, mem=32), info)
        scheduler.launch(offer, [task])
        eventually(dump.exists)
        for name, value in json.loads(dump.read_text()).items():
            if name.startswith("MESOS_"):
                monkeypatch.setenv(name, value)
        proxy = stack.enter_context(Proxy(cluster.agent.port))
        monkeypatch.setenv("MESOS_AGENT_ENDPOINT", proxy.address)
        executor_events = Reader(stack.enter_context(Executor(protobuf=protobuf)))
        assert executor_events.wait("LAUNCH").task.task_id == TASK_ID
        return events, executor_events, proxy

    with stack:
        yield launch


@pytest.fixture
def agent(monkeypatch):
    """A stand-in for the agent of an executor that checkpoints."""
    with StandIn(None) as agent:
        monkeypatch.setenv("MESOS_AGENT_ENDPOINT", agent.address)
        monkeypatch.setenv("MESOS_FRAMEWORK_ID", "framework")
        monkeypatch.setenv("MESOS_EXECUTOR_ID", "executor")
        monkeypatch.setenv("MESOS_CHECKPOINT", "1")
        yield agent


@pytest.mark.parametrize("protobuf", [False, True], ids=["json", "protobuf"])
def test_updates_messages_kills_and_shutdown(cluster, launched, protobuf):
    events, executor_events, _ = launched(protobuf=protobuf)
    scheduler, executor = events.client, executor_events.client
    agent_id = mesos.AgentID(cluster.agent.id)

    executor.update(TASK_ID, "TASK_RUNNING", message="warm", data=b"\xff", healthy=True)
    assert [status.state for status in executor.unacknowledged] == ["TASK_RUNNING"]
    executor_events.wait("ACKNOWLEDGED")
    assert executor.unacknowledged == ()
    status = events.status("TASK_RUNNING")
    assert (status.message, status.data, status.healthy) == ("warm", b"\xff", True)

    scheduler.message(agent_id, EXECUTOR_ID, b"ping")
    executor.message(executor_events.wait("MESSAGE").data + b" pong")
    assert events.wait("MESSAGE").data == b"ping pong"

    scheduler.kill(TASK_ID)
    executor.update(executor_events.wait("KILL").task_id, "TASK_KILLED")
    events.status("TASK_KILLED")
    scheduler.shutdown(agent_id, EXECUTOR_ID)
    assert [event.type for event in executor.events()][-1] == "SHUTDOWN"


def test_updates_made_without_the_agent_arrive_in_order_when_it_is_back(launched):
    events, executor_events, proxy = launched(checkpoint=True)
    executor = executor_events.client
    with proxy.outage():
        executor.update(TASK_ID, "TASK_RUNNING")
        executor.update(TASK_ID, "TASK_FINISHED")
        with pytest.raises(Unreachable):
            executor.message(b"lost")
    executor_events.wait("ACKNOWLEDGED", lambda _: not executor.unacknowledged)
    assert len(executor_events.disconnections) == 1
    states = [events.wait("UPDATE").status.state for _ in range(2)]
    assert states == ["TASK_RUNNING", "TASK_FINISHED"]


def test_without_checkpointing_a_lost_agent_means_shutdown(launched):
    _, executor_events, proxy = launched()
    proxy.cut()
    executor_events.wait("SHUTDOWN")
    assert proxy.sent.count(b'"SUBSCRIBE"') == 1


def test_a_task_is_unacknowledged_until_one_of_its_updates_is(agent):
    tasks = [task_info("agent", task_id=name) for name in ("heard", "unheard", "grouped")]
    launches = [tagged("LAUNCH", task=task) for task in tasks[:2]]
    launches.append(tagged("LAUNCH_GROUP", task_group={"tasks": tasks[2:]}))
    acknowledged = tagged("ACKNOWLEDGED", task_id=ident("heard"), uuid=b64(bytes(16)))
    agent.answer = lambda call: stream(SUBSCRIBED, *launches, acknowledged)
    with Executor() as executor:
        events = Reader(executor)
        events.wait("ACKNOWLEDGED")
        events.wait("SUBSCRIBED")
    assert agent.calls[1]["subscribe"] == {"unacknowledged_tasks": tasks[1:]}


def test_an_update_made_while_subscribing_is_sent_afterwards(agent):
    def answer(call):
        if call["type"] != "SUBSCRIBE":
            return Answer(202)
        executor.update(TASK_ID, "TASK_RUNNING")
        return stream(SUBSCRIBED)

    agent.answer = answer
    with Executor() as executor:
        Reader(executor).wait("SUBSCRIBED")
    assert [call["type"] for call in agent.calls] == ["SUBSCRIBE", "UPDATE"]


def test_a_refused_update_is_raised_and_not_kept(launched):
    _, executor_events, _ = launched()
    with pytest.raises(Refused, match="TASK_STAGING"):
        executor_events.client.update(TASK_ID, "TASK_STAGING")
    assert executor_events.client.unacknowledged == ()


def test_the_recovery_timeout_ends_in_shutdown(agent, monkeypatch):
    monkeypatch.setenv("MESOS_RECOVERY_TIMEOUT", "200ms")
    agent.answer = lambda call: Answer(503)
    with Executor() as executor:
        assert [event.type for event in executor.events()] == ["SHUTDOWN"]


def test_a_bad_environment_is_named(agent, monkeypatch):
    monkeypatch.setenv("MESOS_RECOVERY_TIMEOUT", "soon")
    with pytest.raises(ClientError, match="MESOS_RECOVERY_TIMEOUT is 'soon'"):
        Executor()
    monkeypatch.delenv("MESOS_AGENT_ENDPOINT")
    with pytest.raises(ClientError, match="MESOS_AGENT_ENDPOINT is not set"):
        Executor()
