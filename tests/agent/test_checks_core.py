"""When probes run and what their answers mean, under a hand-driven clock."""

import pytest

from runrig._internal.agent.core import effects, events
from runrig._internal.agent.core.executors.checks import DOUBT_SECONDS, MAX_WAITING_RESULTS
from runrig._internal.net.link import messages
from tests.agent.rig import FRAMEWORK_ID, Rig

HTTP = {"type": "HTTP", "http": {"port": 80}}
COMMAND = {"type": "COMMAND", "command": {"value": "probe"}}
AT_ONCE = {"delay_seconds": 0, "interval_seconds": 1, "grace_period_seconds": 0}


@pytest.fixture
def rig():
    return Rig()


def answer(rig, code, failure=None, after=0):
    rig.wait(after)
    (probe,) = rig.take(effects.ProbeNetwork)
    rig.feed(events.ProbeAnswered(probe.effect_id, code, failure))
    return probe


def health(rig):
    return [status.healthy for status in rig.statuses()]


def test_the_defaults_are_those_of_mesos(rig):
    container = rig.run("task", health_check=HTTP)
    rig.wait(14.9)
    assert not rig.take(effects.ProbeNetwork)
    probe = answer(rig, 500, after=0.1)
    assert (probe.url, probe.timeout) == ("http://127.0.0.1:80/", 20)
    answer(rig, None, "Connection refused", after=10)
    assert not rig.signals()
    answer(rig, None, after=10)
    causes = [status.message.partition(": ")[2] for status in rig.statuses()]
    assert causes == ["HTTP status 500", "Connection refused", "no answer in 20 s"]
    assert rig.signals() == ["TERM"]
    rig.feed(events.ProcessEnded(container, 15))
    assert [(s.state, s.healthy) for s in rig.statuses()] == [("TASK_KILLED", False)]
    assert rig.is_empty()


def test_a_success_ends_the_grace_and_starts_the_count_afresh(rig):
    rig.run("task", health_check=HTTP | AT_ONCE | {"grace_period_seconds": 99})
    for code in (500, 500, 500, 200, 399, 400, 400, 204, 199, 500):
        answer(rig, code, after=1)
    assert health(rig) == [True, False, False, True, False, False]
    assert not rig.signals()


def test_a_check_reports_only_changes_and_each_status_has_both_results(rig):
    check = {"type": "TCP", "tcp": {"port": 81}, "delay_seconds": 0.5, "interval_seconds": 1}
    rig.run("task", health_check=HTTP | AT_ONCE | {"interval_seconds": 99}, check=check)
    answer(rig, 200)
    for reply in [(None, "refused"), (None, "refused"), (0,), (0,), (None,)]:
        answer(rig, *reply, after=1)
    found = [(status.healthy, status.check_status.tcp.succeeded) for status in rig.statuses()]
    assert found == [(True, None), (True, False), (True, True), (True, None)]


def test_a_command_has_the_tasks_variables_and_is_killed_when_it_is_late(rig):
    def with_variables(**values):
        variables = [{"name": name, "value": value} for name, value in values.items()]
        return {"value": "run", "environment": {"variables": variables}}

    probe = COMMAND | AT_ONCE | {"command": with_variables(B="probe")}
    rig.run("task", command=with_variables(A="task", B="task"), health_check=probe)
    (start,) = rig.take(effects.StartProcess)
    assert (start.kind, start.environment["A"], start.environment["B"]) == (
        "inside",
        "task",
        "probe",
    )
    rig.wait(100)
    assert rig.take(effects.SignalProcess) == [effects.SignalProcess(start.container_id, True)]
    assert not rig.take(effects.StartProcess)
    rig.feed(events.ProcessEnded(start.container_id, 9))
    assert health(rig) == [False]


def test_a_killed_task_is_no_longer_probed_and_leaves_nothing(rig):
    container = rig.run("task", health_check=COMMAND | AT_ONCE, check=HTTP | {"delay_seconds": 0})
    (start,) = rig.take(effects.StartProcess)
    rig.feed(messages.Kill(FRAMEWORK_ID, "task"))
    answer(rig, 200)
    rig.feed(events.ProcessEnded(start.container_id, 9), events.ProcessEnded(container, 15))
    assert [(s.state, s.healthy) for s in rig.statuses()] == [("TASK_KILLED", None)]
    assert rig.is_empty()


@pytest.mark.parametrize("task_ends", [True, False])
def test_a_killed_probe_counts_unless_it_went_with_its_task(rig, task_ends):
    container = rig.run("task", health_check=COMMAND | AT_ONCE | {"consecutive_failures": 1})
    (start,) = rig.take(effects.StartProcess)
    rig.feed(events.ProcessStarted(container, 100), events.ProcessEnded(start.container_id, 9))
    assert not rig.take(effects.StartProcess)
    if task_ends:
        rig.feed(events.ProcessEnded(container, 0))
    rig.wait(DOUBT_SECONDS)
    expected = ("TASK_FINISHED", None) if task_ends else ("TASK_RUNNING", False)
    assert [(status.state, status.healthy) for status in rig.statuses()] == [expected]


def test_results_that_nobody_acknowledges_are_bounded_and_the_latest_arrives_later(rig):
    rig.run("task", health_check=HTTP | AT_ONCE | {"consecutive_failures": 9999})
    for code in [500] * 2 * MAX_WAITING_RESULTS + [200]:
        answer(rig, code, after=1)
    assert health(rig) == [False] * MAX_WAITING_RESULTS
    answer(rig, 200, after=1)
    assert health(rig) == [True]
