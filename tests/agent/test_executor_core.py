"""Custom executors, under a hand-driven clock."""

import math
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runrig._internal.agent.core import effects, events
from runrig._internal.agent.core.statuses import MAX_WAITING_UPDATES
from runrig._internal.base.errors import Refusal
from runrig._internal.net.link import messages
from runrig.wire import codec, mesos
from runrig.wire.executor import Call
from runrig.wire.states import TERMINAL_TASK_STATES
from tests.agent.rig import FRAMEWORK_ID, Rig, executor_task, grace, status, task_info

NEW = {"new_executors": ("worker",)}
SHUTDOWN = messages.ShutdownExecutor(FRAMEWORK_ID, "worker")


def kinds(rig):
    return [event.type for event in rig.executor_events()]


@pytest.mark.parametrize(("capabilities", "stamped"), [((), False), (("MULTI_ROLE",), True)])
def test_only_multi_role_executors_see_allocation_info(capabilities, stamped):
    rig = Rig(*capabilities)
    rig.launch(executor_task("t"), **NEW)
    rig.call("SUBSCRIBE")
    seen = {
        event.type: b"allocation_info" in codec.encode(event) for event in rig.executor_events()
    }
    assert seen == {"SUBSCRIBED": stamped, "LAUNCH": stamped}


def test_repeats_and_a_second_end_are_acknowledged_and_not_forwarded():
    rig = Rig()
    rig.run_executor()
    again, end = status("first", "TASK_RUNNING"), status("first", "TASK_FINISHED")
    for update in (again, again, end, status("first", "TASK_FAILED"), status("x", "TASK_FAILED")):
        rig.call("UPDATE", status=update)
    assert kinds(rig) == ["ACKNOWLEDGED"] * 5
    assert [item.uuid for item in rig.statuses()] == [again.uuid, end.uuid]


@pytest.mark.parametrize(
    ("update", "named"),
    [
        (status("first", "TASK_RUNNING", uuid=b"short"), "uuid"),
        (status("first", "TASK_STAGING"), "state"),
        (status("first", "TASK_RUNNING", source="SOURCE_MASTER"), "source"),
        (status("first", "TASK_RUNNING", timestamp=math.nan), "timestamp"),
        (status("first", "TASK_RUNNING", executor_id=mesos.ExecutorID("other")), "executor_id"),
    ],
)
def test_an_invalid_update_is_refused_by_its_field(update, named):
    rig = Rig()
    rig.run_executor()
    with pytest.raises(Refusal, match=named):
        rig.call("UPDATE", status=update)
    assert not rig.effects


def test_unacknowledged_updates_are_bounded_but_an_end_always_fits():
    rig = Rig()
    rig.run_executor()
    for _ in range(MAX_WAITING_UPDATES):
        rig.call("UPDATE", status=status("first", "TASK_RUNNING"))
    with pytest.raises(Refusal, match="too many unacknowledged"):
        rig.call("UPDATE", status=status("first", "TASK_RUNNING"))
    rig.call("UPDATE", status=status("first", "TASK_FINISHED"))
    assert rig.states() == ["TASK_RUNNING"] * MAX_WAITING_UPDATES + ["TASK_FINISHED"]


def test_a_subscribed_executor_gets_heartbeats():
    rig = Rig()
    rig.run_executor()
    rig.wait(46)
    assert kinds(rig) == ["HEARTBEAT"] * 3


def test_an_executor_that_returns_hears_what_it_missed():
    rig = Rig()
    container = rig.run_executor()
    rig.launch(executor_task("received"), executor_task("missed"))
    rig.feed(events.ExecutorDisconnected(container), messages.Kill(FRAMEWORK_ID, "first", grace(1)))
    rig.launch(executor_task("later"))
    rig.executor_events()
    unsent = Call.Update(status("first", "TASK_KILLING"))
    rig.call(
        "SUBSCRIBE",
        unacknowledged_tasks=(executor_task("received"),),
        unacknowledged_updates=(unsent,),
    )
    assert kinds(rig) == ["SUBSCRIBED", "ACKNOWLEDGED", "KILL", "LAUNCH"]
    seen = {item.task_id.value: item.state for item in rig.statuses()}
    assert seen == {"first": "TASK_KILLING", "missed": "TASK_LOST"}
    rig.wait(600)
    assert rig.signals() == []


def test_an_executor_that_does_not_return_is_killed():
    rig = Rig()
    container = rig.run_executor()
    rig.feed(events.ExecutorDisconnected(container))
    rig.wait(60)
    assert rig.signals() == ["KILL"]
    rig.feed(events.ProcessEnded(container, signal.SIGKILL))
    assert rig.outcomes() == [("TASK_FAILED", "REASON_EXECUTOR_REREGISTRATION_TIMEOUT")]


def test_killing_the_only_task_before_it_is_delivered_ends_the_executor():
    rig = Rig()
    rig.launch(executor_task("t"), **NEW)
    rig.feed(messages.Kill(FRAMEWORK_ID, "t"))
    assert rig.outcomes() == [("TASK_KILLED", "REASON_TASK_KILLED_DURING_LAUNCH")]
    assert rig.signals() == ["KILL"]


def test_a_task_for_an_executor_that_is_ending_or_gone_is_dropped():
    rig = Rig("PARTITION_AWARE")
    container = rig.run_executor()
    rig.feed(SHUTDOWN)
    assert rig.launch(executor_task("late")) is None
    assert rig.outcomes() == [("TASK_DROPPED", "REASON_EXECUTOR_TERMINATED")]
    rig.feed(events.ProcessEnded(container, 0))
    assert rig.launch(executor_task("crossed")) is None
    assert rig.states() == ["TASK_FAILED", "TASK_DROPPED"]
    assert rig.take(messages.ExecutorExited) == [messages.ExecutorExited(FRAMEWORK_ID, "worker", 0)]
    assert rig.is_empty()


def test_an_executor_that_cannot_start_is_reported_once_after_its_tasks():
    rig = Rig()
    container = rig.launch(executor_task("a"), executor_task("b"), **NEW)
    rig.feed(events.ProcessNotStarted(container, "There is no user 'alice'"))
    rig.take(effects.CloseExecutorStream)
    assert [type(effect).__name__ for effect in rig.effects] == [
        "StatusUpdate",
        "StatusUpdate",
        "ExecutorExited",
    ]
    assert {item.message for item in rig.statuses()} == {"There is no user 'alice'"}


_ACTIONS = (
    *("command", "executor", "kill", "shutdown", "drain", "acknowledge"),  # The master's
    *("start", "end", "subscribe", "disconnect", "finish", "reconnect", "wait"),
)
_STEPS = st.tuples(st.sampled_from(_ACTIONS), st.sampled_from("abc"))


class _Master:
    """Counts tasks and the executor as the master does, hearing late what the agent says."""

    def __init__(self):
        self.rig, self.tasks, self.has_executor = Rig(), set(), False

    def step(self, action, name):
        rig, running = self.rig, list(self.rig.core.running.values())
        container = running[ord(name) % len(running)] if running else None
        worker = next((c for c in running if c.info.executor_id.value == "worker"), None)
        if action in ("command", "executor"):
            new = ("worker",) if action == "executor" and not self.has_executor else ()
            self.listen()
            rig.launch(
                (task_info if action == "command" else executor_task)(name), new_executors=new
            )
            self.tasks.add(name)
            self.has_executor |= bool(new)
        elif action == "kill":
            rig.feed(messages.Kill(FRAMEWORK_ID, name))
        elif action == "start" and container and not container.pid:
            rig.feed(events.ProcessStarted(container.id, 100))
        elif action == "end" and container:
            rig.feed(events.ProcessEnded(container.id, 0))
        elif action == "subscribe" and worker:
            rig.call("SUBSCRIBE")
        elif action == "disconnect" and worker and worker.has_subscribed:
            rig.feed(events.ExecutorDisconnected(worker.id))
        elif action == "finish" and worker and worker.has_subscribed:
            rig.call("UPDATE", status=status(name, "TASK_FINISHED"))
        elif action == "shutdown":
            rig.feed(SHUTDOWN)
        elif action == "drain":
            rig.feed(messages.Drain(mesos.DrainConfig()))
        elif action == "acknowledge":
            self.listen()
            self.has_executor &= not rig.take(messages.ExecutorExited)
        elif action == "reconnect":
            rig.connect()
        elif action == "wait":
            rig.wait(40)

    def listen(self):
        for item in self.rig.statuses():
            if item.state in TERMINAL_TASK_STATES:
                self.tasks.discard(item.task_id.value)


@given(st.lists(_STEPS, max_size=40))
def test_whatever_crosses_every_task_and_executor_is_reported_ended(steps):
    master = _Master()
    for step in steps:
        master.step(*step)
    while master.rig.core.running:
        master.step("end", "a")
    master.step("acknowledge", "a")
    assert (master.tasks, master.has_executor) == (set(), False)
    assert master.rig.is_empty()
