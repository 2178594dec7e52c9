"""Command tasks and their updates, under a hand-driven clock."""

import signal

import pytest

from runrig._internal.agent.core import effects, events
from runrig._internal.net.link import messages
from runrig.wire import mesos
from tests.agent.rig import FRAMEWORK_ID, REGISTERED, Rig, grace, task_info
from tests.support.builders import duration, reserved, scalar, volume


def kill(task_id, policy=None):
    return messages.Kill(FRAMEWORK_ID, task_id, policy)


@pytest.mark.parametrize(
    ("wait_status", "state", "message"),
    [
        (0, "TASK_FINISHED", "Command exited with status 0"),
        (3 << 8, "TASK_FAILED", "Command exited with status 3"),
        (signal.SIGKILL, "TASK_FAILED", "Command terminated with signal Killed"),
        (
            signal.SIGABRT | 128,
            "TASK_FAILED",
            "Command terminated with signal Aborted (core dumped)",
        ),
    ],
)
def test_the_last_status_says_how_the_command_ended(wait_status, state, message):
    rig = Rig()
    rig.feed(events.ProcessEnded(rig.run("t"), wait_status))
    assert [(status.state, status.message) for status in rig.statuses()] == [(state, message)]
    assert rig.is_empty()


def start_quietly(rig):
    container = rig.launch(task_info("t", quiet_start=True))
    rig.wait(3)
    rig.feed(events.ProcessStarted(container, 100))
    rig.wait(0.04)
    assert rig.states() == []
    return container


def test_a_short_task_with_a_quiet_start_has_one_status():
    rig = Rig()
    rig.feed(events.ProcessEnded(start_quietly(rig), 0))
    assert rig.states() == ["TASK_FINISHED"]
    assert rig.is_empty()


@pytest.mark.parametrize("then", [lambda rig: rig.wait(0.02), lambda rig: rig.feed(kill("t"))])
def test_a_quiet_start_is_reported_with_its_own_time_if_the_task_lasts_or_is_killed(then):
    rig = Rig()
    start_quietly(rig)
    then(rig)
    (status,) = rig.statuses()
    assert (status.state, status.timestamp - rig.epoch) == ("TASK_RUNNING", pytest.approx(3))


def test_an_update_is_repeated_at_doubling_intervals_up_to_ten_minutes():
    rig = Rig()
    rig.launch(task_info("t"))
    (first,) = rig.take(messages.StatusUpdate)
    for interval in (10, 20, 40, 80, 160, 320, 600, 600):
        rig.wait(interval - 1)
        assert not rig.effects
        rig.wait(1)
        assert rig.take(messages.StatusUpdate) == [first]


def test_an_end_is_announced_at_once_but_its_status_waits_its_turn():
    rig = Rig()
    container = rig.launch(task_info("t"))
    rig.feed(events.ProcessStarted(container, 100), events.ProcessEnded(container, 0))
    rig.feed(messages.Acknowledge(FRAMEWORK_ID, "t", bytes(16)))
    sent = [(update.status.state, update.latest_state) for update in rig.effects]
    assert sent == [("TASK_STARTING", "TASK_STARTING"), ("TASK_STARTING", "TASK_FINISHED")]
    assert rig.states() == ["TASK_STARTING", "TASK_RUNNING", "TASK_FINISHED"]


def test_an_end_while_the_link_is_down_is_registered_and_then_delivered():
    rig = Rig()
    container = rig.run("t")
    rig.feed(events.LinkClosed(), events.ProcessEnded(container, 0))
    assert not rig.effects
    (task,) = rig.connect().tasks
    (status,) = rig.statuses()
    assert (task.state, task.status_update_uuid) == ("TASK_FINISHED", status.uuid)
    assert task.resources[0].allocation_info.role == "dev"


def test_a_later_kill_can_shorten_the_grace_but_not_lengthen_it():
    rig = Rig("TASK_KILLING_STATE")
    container = rig.run("t", kill_policy={"grace_period": duration(30)})
    rig.feed(kill("t"))
    rig.wait(10)
    rig.feed(kill("t", grace(20)), kill("t", grace(100)))
    rig.wait(9.9)
    assert rig.signals() == ["TERM"]
    rig.wait(0.2)
    assert rig.signals() == ["KILL"]
    rig.feed(events.ProcessEnded(container, signal.SIGKILL))
    assert rig.states() == ["TASK_KILLING", "TASK_KILLED"]


def test_a_task_killed_as_it_starts_is_never_reported_running():
    rig = Rig("TASK_KILLING_STATE")
    container = rig.launch(task_info("t"))
    rig.feed(kill("t"), events.ProcessStarted(container, 100), events.ProcessEnded(container, 0))
    assert rig.states() == ["TASK_STARTING", "TASK_KILLING", "TASK_KILLED"]
    assert rig.is_empty()


def test_max_completion_time_kills_without_grace():
    rig = Rig()
    container = rig.run("t", max_completion_time=duration(7))
    rig.wait(6.9)
    assert rig.signals() == []
    rig.wait(0.2)
    assert rig.signals() == ["KILL"]
    rig.feed(kill("t"), events.ProcessEnded(container, signal.SIGKILL))
    assert rig.outcomes() == [("TASK_FAILED", "REASON_MAX_COMPLETION_TIME_REACHED")]


def test_a_kill_of_an_unknown_task_is_answered_once():
    rig = Rig()
    rig.feed(kill("ghost"))
    assert [(status.state, status.uuid) for status in rig.statuses()] == [("TASK_LOST", None)]
    assert rig.is_empty()


def test_a_reused_id_replaces_an_ended_task_whose_update_is_unacknowledged():
    rig = Rig()
    rig.feed(events.ProcessEnded(rig.run("t"), 256))
    (stale,) = rig.take(messages.StatusUpdate)
    container = rig.run("t")
    rig.feed(messages.Acknowledge(FRAMEWORK_ID, "t", stale.status.uuid))
    rig.feed(events.ProcessEnded(container, 0))
    assert rig.states() == ["TASK_FINISHED"]
    assert rig.is_empty()


def test_a_reused_id_of_a_running_task_never_runs_twice_and_ends():
    rig = Rig()
    container = rig.run("t")
    assert rig.launch(task_info("t")) is None
    assert rig.signals() == ["TERM"]
    rig.feed(events.ProcessEnded(container, signal.SIGTERM))
    assert rig.outcomes() == [("TASK_KILLED", "REASON_TASK_INVALID")]


@pytest.mark.parametrize(
    ("capabilities", "mark_gone", "killed", "dropped"),
    [
        ((), True, "TASK_KILLED", "TASK_LOST"),
        (("PARTITION_AWARE",), False, "TASK_KILLED", "TASK_DROPPED"),
        (("PARTITION_AWARE",), True, "TASK_GONE_BY_OPERATOR", "TASK_DROPPED"),
    ],
)
def test_a_drain_caps_the_grace_and_drops_new_tasks(capabilities, mark_gone, killed, dropped):
    rig = Rig(*capabilities)
    container = rig.run("t", kill_policy={"grace_period": duration(3600)})
    rig.feed(messages.Drain(mesos.DrainConfig(grace(2).grace_period, mark_gone)))
    rig.wait(2)
    assert rig.signals() == ["TERM", "KILL"]
    rig.feed(events.ProcessEnded(container, signal.SIGKILL))
    assert rig.launch(task_info("late")) is None
    assert rig.outcomes() == [(state, "REASON_AGENT_DRAINING") for state in (killed, dropped)]
    rig.feed(messages.Reactivate())
    rig.run("again")


def test_a_framework_has_ended_only_when_its_processes_have():
    rig = Rig()
    container = rig.run("t")
    rig.feed(messages.ShutdownFramework(FRAMEWORK_ID), messages.ShutdownFramework("stranger"))
    assert rig.take(messages.FrameworkEnded) == [messages.FrameworkEnded("stranger")]
    assert rig.signals() == ["TERM"]
    rig.feed(events.LinkClosed(), events.LinkOpened(), events.ProcessEnded(container, 0))
    assert len(rig.take(messages.Register)[0].tasks) == 1
    rig.feed(REGISTERED)
    assert rig.effects == [messages.FrameworkEnded(FRAMEWORK_ID)]
    assert rig.is_empty()


@pytest.mark.parametrize(
    ("stop", "keeps_id", "unregisters"),
    [
        (events.Stop(), True, False),
        (events.Stop(for_good=True), False, True),
        (messages.Shutdown("it was marked gone"), False, False),
    ],
)
def test_a_stopping_agent_ends_its_tasks_within_the_shutdown_grace(stop, keeps_id, unregisters):
    rig = Rig()
    container = rig.run("t", kill_policy={"grace_period": duration(3600)})
    rig.feed(stop)
    rig.wait(5)
    assert (rig.signals(), rig.take(effects.Stopped)) == (["TERM", "KILL"], [])
    rig.feed(events.ProcessEnded(container, signal.SIGKILL))
    rig.commit()
    assert rig.states() == ["TASK_LOST"]
    assert len(rig.take(effects.Stopped)) == 1
    assert ("id" in rig.store, bool(rig.take(messages.Unregister))) == (keeps_id, unregisters)


def test_a_volume_outside_the_sandbox_fails_the_task_by_name():
    rig, wanted = Rig(), volume(reserved(scalar("disk", 10)), path="../data")
    assert rig.launch(task_info("t", extra=[wanted])) is None
    (status,) = rig.statuses()
    assert status.state == "TASK_FAILED"
    assert "a place in the sandbox" in status.message


def test_only_the_latest_ended_tasks_are_remembered():
    rig = Rig()
    for name in "abcde":
        rig.feed(events.ProcessEnded(rig.run(name), 0))
        rig.statuses()
    remembered = rig.core.completed_frameworks[FRAMEWORK_ID].completed_executors
    assert [container.info.executor_id.value for container in remembered] == ["c", "d", "e"]
