"""Time limits that the agent enforces on custom executors, under a hand-driven clock."""

import signal

from runrig._internal.agent.core import events
from tests.agent.rig import Rig, executor_task, status
from tests.agent.test_recovery_core import DurableRig
from tests.support.builders import duration

OUT_OF_TIME = ("TASK_FAILED", "REASON_MAX_COMPLETION_TIME_REACHED")


def start(enforced=True):
    rig = Rig()
    task = executor_task("t", max_completion_time=duration(60), enforce_completion_time=enforced)
    container = rig.launch(task, new_executors=("worker",))
    rig.feed(events.ProcessStarted(container, 100))
    rig.call("SUBSCRIBE")
    rig.call("UPDATE", status=status("t", "TASK_RUNNING"))
    assert rig.states() == ["TASK_RUNNING"]
    assert rig.executor_events()[1].launch.task.enforce_completion_time is None
    return rig, container


def orders(rig):
    return [event.type for event in rig.executor_events() if event.type in ("KILL", "SHUTDOWN")]


def test_an_executor_that_ignores_the_limit_is_destroyed():
    rig, container = start()
    rig.wait(59)
    assert orders(rig) == []
    rig.wait(1)
    assert orders(rig) == ["KILL"]
    rig.wait(5)
    assert rig.signals() == ["KILL"]
    rig.feed(events.ProcessEnded(container, signal.SIGKILL))
    assert rig.outcomes() == [OUT_OF_TIME] and rig.is_empty()


def test_an_executor_without_a_task_ends_at_the_last_limit():
    rig, _ = start()
    rig.wait(30)
    rig.launch(executor_task("u", max_completion_time=duration(60), enforce_completion_time=True))
    for task in "tu":
        rig.call("UPDATE", status=status(task, "TASK_FINISHED"))
    rig.wait(59)
    assert orders(rig) == []
    rig.wait(1)
    assert orders(rig) == ["SHUTDOWN"]


def test_the_limit_outlasts_a_restart_of_the_agent():
    rig = DurableRig()
    task = executor_task("t", max_completion_time=duration(60), enforce_completion_time=True)
    container = rig.started(task, new_executors=("worker",))
    rig.call("SUBSCRIBE")
    rig.settle()
    rig.call("UPDATE", status=status("t", "TASK_RUNNING"))
    rig.settle()
    heir = rig.restarted(events.ProcessStarted(container, 100), after=40)
    heir.call("SUBSCRIBE")
    heir.wait(19)
    assert orders(heir) == []
    heir.wait(1)
    assert orders(heir) == ["KILL"]


def test_without_the_masters_word_the_limit_is_up_to_the_executor():
    rig, _ = start(enforced=None)
    rig.wait(600)
    assert orders(rig) == rig.signals() == []
