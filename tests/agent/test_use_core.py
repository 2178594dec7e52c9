"""From measurements to tasks' use, and the end of a task for its idle GPUs, on the agent's core."""

import signal

import pytest

from runrig._internal.agent.container_types import GpuMeasurement, Measurement
from runrig._internal.agent.core import events
from runrig._internal.agent.isolators.gpus.activity import GpuActivity
from runrig._internal.agent.isolators.gpus.nvml import GpuStatus
from runrig._internal.net.link import messages
from tests.agent.job_rig import JobRig
from tests.agent.rig import FRAMEWORK_ID, Rig, executor_task, status
from tests.support.builders import scalars

MIB = 2**20
TASK = FRAMEWORK_ID, "1.0.1"
TWO_GPUS = {"extra": scalars(gpus=2)}
IDLE = ("TASK_FAILED", "REASON_CONTAINER_LIMITATION")


def ask_for_reports(rig, interval=2):
    rig.feed(messages.LeaseRenewal(rig.now, 1e6, use_interval=interval))
    return rig


def measure(rig, container, after=2, cpu=0.0, mem=10, busy=0, gpu_mem=0):
    """Return each task's use in the report that follows, if one does."""
    rig.wait(after)
    gpus = GpuMeasurement(busy, None if gpu_mem is None else gpu_mem * MIB)
    rig.feed(events.ContainersMeasured({container: Measurement(cpu, mem * MIB, gpus)}, rig.now))
    return [task.use for report in rig.take(messages.UseReport) for task in report.tasks]


def gpu_job(**fields):
    return ask_for_reports(JobRig().running(**TWO_GPUS, **fields))


def test_a_task_has_its_latest_figures_and_at_its_end_its_totals():
    rig = gpu_job()
    measure(rig, rig.container, after=9, cpu=5, mem=100, busy=100, gpu_mem=900)
    (use,) = measure(rig, rig.container, after=10, cpu=25, mem=50, busy=50, gpu_mem=300)
    assert (use.cpus, use.mem, use.gpu_utilization, use.gpu_mem) == (2, 50, 50, 300)
    rig.end(0, cpu_seconds=26.5)
    use = rig.seen[-1].use
    assert (use.cpus, use.cpu_seconds, use.mem_seconds) == (None, 26.5, 1500)
    assert (use.gpu_seconds, use.measured_gpu_seconds, use.peak_gpu_mem) == (30, 40, 900)


def test_a_task_too_short_to_be_measured_still_has_its_cpu_time():
    rig = JobRig().running()
    rig.end(0, cpu_seconds=0.25)
    assert (rig.seen[-1].use.cpu_seconds, rig.seen[-1].use.gpu_seconds) == (0.25, None)


def test_only_the_master_is_sent_the_use_of_a_frameworks_task():
    rig = Rig()
    rig.feed(events.ProcessEnded(rig.run("one"), 0, cpu_seconds=0.25))
    (update,) = rig.take(messages.StatusUpdate)
    (record,) = rig.connect().tasks  # As /state and GET_TASKS have it, on both servers.
    assert update.status.use.cpu_seconds == 0.25
    assert (record.statuses[-1].state, record.statuses[-1].use) == ("TASK_FINISHED", None)


def test_a_new_master_is_told_of_the_time_before_a_tasks_first_status():
    rig = JobRig().starting()
    launched_at = rig.epoch + rig.now
    rig.pass_time(600)
    assert [(each.began_at, each.ended_at) for each in rig.connect().held_spans] == [
        (launched_at, None)
    ]
    rig.tell(rig.alive())
    rig.pass_time(1)
    register = rig.connect()
    (span,), (task,) = register.held_spans, register.tasks
    assert (span.began_at, span.ended_at) == (launched_at, task.statuses[0].timestamp)


def test_reports_come_as_often_as_the_master_asks_and_never_unasked():
    rig = JobRig().running()
    assert measure(rig, rig.container) == []
    ask_for_reports(rig, 10)
    assert [len(measure(rig, rig.container)) for _ in range(7)] == [1, 0, 0, 0, 0, 1, 0]
    (reported,) = rig.connect().reported_use
    assert reported.use.mem_seconds == 10 * 15
    assert measure(rig, rig.container, after=20) == []


@pytest.mark.parametrize("doubt", [{"busy": 0.1}, {"busy": None}, {"after": 500}])
def test_any_use_or_doubt_begins_the_idle_time_afresh(doubt):
    rig = gpu_job()
    assert measure(rig, rig.container, after=59, gpu_mem=5000)[0].gpu_idle_seconds == 60
    assert measure(rig, rig.container, **doubt)[0].gpu_idle_seconds is None
    assert measure(rig, rig.container)[0].gpu_idle_seconds == 2


def test_a_paused_task_and_one_without_gpus_are_not_idle():
    rig = gpu_job()
    rig.tell(events.ProcessPaused(rig.container, rig.epoch + rig.now))
    assert measure(rig, rig.container)[0].gpu_idle_seconds is None
    rig = ask_for_reports(JobRig().running())
    (use,) = measure(rig, rig.container)
    assert (use.gpu_idle_seconds, use.gpu_utilization, use.gpu_mem) == (None, None, None)


def test_totals_outlast_the_agents_restart_and_the_time_between_is_not_guessed():
    rig = gpu_job()
    for cpu in (10, 20):
        measure(rig, rig.container, after=60, cpu=cpu, busy=100)
    rig.flush()
    again = ask_for_reports(rig.restarted(rig.alive(), after=1000))
    (use,) = measure(again, rig.container, cpu=500)
    assert (use.cpus, use.cpu_seconds, use.gpu_seconds) == (None, 500, 2 * 121)
    assert not use.gpu_idle_seconds
    assert measure(again, rig.container, cpu=501)[0].cpus == 0.5


def test_a_custom_executors_use_is_divided_by_what_its_tasks_hold():
    rig = ask_for_reports(Rig())
    container = rig.run_executor()
    rig.launch(executor_task("second", cpus=1.5, **TWO_GPUS))
    rig.call("UPDATE", status=status("second", "TASK_RUNNING"))
    first, second = measure(rig, container, cpu=8, mem=10, busy=40, gpu_mem=100)
    assert (first.cpus, first.mem, first.gpu_mem) == (1, 5, None)
    assert (second.cpus, second.mem, second.gpu_mem, second.gpu_utilization) == (3, 5, 100, 40)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_job_that_exits_with_0_when_told_of_its_idle_gpus_has_failed(is_killed):
    rig = gpu_job(notice=signal.SIGUSR1)
    rig.tell(messages.IdleGpuNotice(*TASK, 60))
    assert rig.notices() == [signal.SIGUSR1]
    if is_killed:
        rig.pass_time(100)
        rig.tell(messages.EndIdleTask(*TASK, 10))
        assert rig.signals() == ["TERM"]
    assert rig.end(0) == IDLE
    assert [each.name for each in rig.seen[-1].limitation.resources] == ["gpus"]


def test_a_custom_executor_that_ignores_the_kill_is_destroyed():
    rig = Rig()
    container = rig.run_executor()
    rig.feed(messages.EndIdleTask(FRAMEWORK_ID, "first", 10))
    rig.wait(10)
    assert rig.signals() == ["KILL"]
    rig.feed(events.ProcessEnded(container, signal.SIGKILL))
    assert rig.outcomes() == [IDLE]


def test_gpus_are_averaged_over_their_readings_and_unknown_if_any_is():
    activity = GpuActivity()
    for now, busy in enumerate([100, 0, 60, 0]):
        readings = {"a": busy, "b": 0, "mute": None}.items()
        activity.record([GpuStatus(0, n, utilization=u, memory_used=5) for n, u in readings], now)
    assert activity.measure(["a", "b"], since=0, now=3) == (10, 10)
    assert activity.measure(["a"], since=3, now=4) == (0, 5)
    assert activity.measure(["a", "mute"], since=0, now=3) == (None, 10)
    assert activity.measure(["a", "unlisted"], since=0, now=3) == (None, None)
    assert activity.measure(["b"], since=0, now=60) == (None, None)
