"""Notices and preemption, under a hand-driven clock."""

import signal

import pytest

from runrig._internal.agent.core import effects, events
from runrig._internal.net.link import messages
from runrig.wire import mesos
from tests.agent.rig import FRAMEWORK_ID, Rig, executor_task, grace, status, task_info
from tests.support.builders import duration

PREEMPTED = ("TASK_KILLED", "REASON_CONTAINER_PREEMPTED")
NOTICE = messages.Notice(FRAMEWORK_ID, "t")
DRAIN = messages.Drain(mesos.DrainConfig())


def preempt(max_grace):
    return messages.Preempt(FRAMEWORK_ID, "t", "Role 'prod' needs the room", max_grace)


def test_a_notice_waits_until_the_task_runs_and_is_sent_once():
    rig = Rig()
    container = rig.launch(task_info("t", notice_signal=10))
    rig.feed(NOTICE)
    assert not rig.take(effects.SignalGroup)
    rig.feed(events.ProcessStarted(container, 100))
    assert rig.take(effects.SignalGroup) == [effects.SignalGroup(container, 10)]
    rig.feed(NOTICE, DRAIN)
    assert not rig.take(effects.SignalGroup)


def test_a_drain_gives_notice_first_and_only_to_those_who_ask():
    rig = Rig()
    asking, other = rig.run("t", notice_signal=12), rig.run("other")
    rig.feed(DRAIN)
    assert rig.effects == [
        effects.SignalGroup(asking, 12),
        effects.SignalProcess(asking, force=False),
        effects.SignalProcess(other, force=False),
    ]


def test_an_executor_gets_its_tasks_notice_once_the_task_runs():
    rig = Rig()
    container = rig.run_executor()
    rig.launch(executor_task("t", notice_signal=10))
    rig.feed(NOTICE)
    assert not rig.take(effects.SignalGroup)
    rig.call("UPDATE", status=status("t", "TASK_RUNNING"))
    assert rig.take(effects.SignalGroup) == [effects.SignalGroup(container, 10)]


def test_a_preempted_command_has_its_grace_capped_and_names_the_claimant():
    rig = Rig()
    container = rig.run("t", kill_policy={"grace_period": duration(3600)})
    rig.feed(preempt(10))
    rig.wait(9)
    rig.feed(preempt(10))
    assert rig.signals() == ["TERM"]
    rig.wait(1)
    assert rig.signals() == ["KILL"]
    rig.feed(events.ProcessEnded(container, signal.SIGKILL))
    (last,) = rig.statuses()
    assert (last.state, last.reason, last.message) == (*PREEMPTED, preempt(10).message)


@pytest.mark.parametrize(
    ("reported", "outcome"),
    [
        ("TASK_KILLED", PREEMPTED),
        ("TASK_FAILED", PREEMPTED),
        ("TASK_FINISHED", ("TASK_FINISHED", None)),
    ],
)
def test_an_executor_that_ends_a_preempted_task_in_time_lives_on(reported, outcome):
    rig = Rig()
    rig.run_executor("t")
    rig.feed(preempt(10))
    assert [event.kill.kill_policy for event in rig.executor_events()] == [grace(3)]
    rig.wait(3.5)
    rig.call("UPDATE", status=status("t", reported))
    assert rig.outcomes() == [outcome]
    rig.wait(600)
    assert rig.signals() == []


@pytest.mark.parametrize(("max_grace", "timeout"), [(2, 2), (10, 4)])
def test_an_executor_that_keeps_a_preempted_task_is_destroyed(max_grace, timeout):
    rig = Rig()
    container = rig.run_executor("t")
    rig.launch(executor_task("sibling"))
    rig.feed(preempt(max_grace))
    rig.wait(timeout - 0.5)
    rig.feed(preempt(max_grace))
    assert rig.signals() == []
    rig.wait(0.5)
    assert rig.signals() == ["KILL"]
    rig.feed(events.ProcessEnded(container, signal.SIGKILL))
    assert rig.outcomes() == [PREEMPTED, ("TASK_FAILED", "REASON_EXECUTOR_TERMINATED")]
    assert rig.is_empty()


def test_priorities_and_gangs_are_told_to_the_next_master():
    rig = Rig()
    for name, fields in {"plain": {}, "low": {"priority": -1}, "member": {"gang_id": "g"}}.items():
        rig.run(name, **fields)
    assert rig.connect().task_priorities == (
        messages.TaskPriority(FRAMEWORK_ID, "low", priority=-1),
        messages.TaskPriority(FRAMEWORK_ID, "member", gang_id="g"),
    )
