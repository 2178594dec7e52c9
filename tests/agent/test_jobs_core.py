"""The core's rules for the tasks of jobs: what an exit counts as, notices, and time limits."""

import signal

import pytest
from msgspec.structs import replace

from runrig._internal.agent.container_types import Limitation
from runrig._internal.agent.core import effects, events
from runrig._internal.net.link import messages
from runrig.wire import mesos
from tests.agent.job_rig import JobRig, exit_code, job_task
from tests.agent.rig import FRAMEWORK_ID, grace, task_info

FINISHED, FAILED = ("TASK_FINISHED", None), ("TASK_FAILED", None)
KILLED = ("TASK_KILLED", None)
PREEMPTED = ("TASK_KILLED", "REASON_CONTAINER_PREEMPTED")
DRAINED = ("TASK_KILLED", "REASON_AGENT_DRAINING")
OUT_OF_TIME = ("TASK_FAILED", "REASON_MAX_COMPLETION_TIME_REACHED")
GONE = ("TASK_GONE", "REASON_AGENT_DISCONNECTED")
NO_SANDBOX = mesos.JobOutput(has_sandbox=False)
USR1 = signal.SIGUSR1


def notice(seconds=None, is_drain=False):
    return messages.Notice(FRAMEWORK_ID, "1.0.1", seconds, is_drain)


def drain(max_grace=None):
    period = None if max_grace is None else grace(max_grace).grace_period
    return messages.Drain(mesos.DrainConfig(period))


KILL = messages.Kill(FRAMEWORK_ID, "1.0.1")
# How a task with a limit of 100 s is told to stop, by what signal, and what its exit counts as.
STOPS = {
    "preemption's notice": (notice(30), USR1, PREEMPTED),
    "drain's notice": (notice(30, is_drain=True), USR1, DRAINED),
    "drain": (drain(), USR1, DRAINED),
    "limit's notice": (70, USR1, OUT_OF_TIME),
    "limit": (100, signal.SIGTERM, OUT_OF_TIME),
    "preemption": (messages.Preempt(FRAMEWORK_ID, "1.0.1", "room", 5), signal.SIGTERM, PREEMPTED),
    "kill": (KILL, signal.SIGTERM, KILLED),
    "shutdown": (events.Stop(), signal.SIGTERM, GONE),
}


def stopped(name):
    rig, how = JobRig().running(limit=100, notice=USR1), STOPS[name][0]
    if isinstance(how, int):
        rig.pass_time(how)
    else:
        rig.tell(how)
    return rig


@pytest.mark.parametrize("name", STOPS)
@pytest.mark.parametrize("wait_status", [0, exit_code(1), signal.SIGSEGV, None])
def test_any_exit_counts_as_the_stop_behind_it(name, wait_status):
    assert stopped(name).end(wait_status) == STOPS[name][2]


@pytest.mark.parametrize("name", STOPS)
def test_a_task_that_says_it_is_done_keeps_its_own_outcome(name):
    number = STOPS[name][1]
    for wait_status in (0, number, exit_code(128 + number)):
        assert stopped(name).end(wait_status, is_done=True) == FINISHED
    for wait_status in (exit_code(1), signal.SIGSEGV):
        assert stopped(name).end(wait_status, is_done=True) == FAILED
    assert stopped(name).end(None, is_done=True) == STOPS[name][2]


@pytest.mark.parametrize("name", STOPS)
def test_what_a_task_was_told_survives_the_agents_restart(name):
    rig = stopped(name)
    again = rig.restarted(rig.ended(0), after=1000)
    assert again.last_outcome() == STOPS[name][2]


@pytest.mark.parametrize("name", STOPS)
def test_an_exit_before_the_signal_is_the_tasks_own(name):
    rig = stopped(name)
    assert rig.end(0, exited_at=rig.epoch + 0.5) == FINISHED


def test_only_our_own_signal_is_excused_by_the_done_file():
    assert JobRig().running().end(signal.SIGTERM, is_done=True) == FAILED
    assert stopped("limit").end(signal.SIGKILL, is_done=True) == FINISHED
    assert stopped("limit's notice").end(signal.SIGKILL, is_done=True) == FAILED


@pytest.mark.parametrize("reason", ["MEMORY", "DISK"])
def test_a_limitation_outweighs_a_stop(reason):
    limitation = Limitation(f"REASON_CONTAINER_LIMITATION_{reason}", "too much")
    outcome = stopped("preemption").end(0, limitation=limitation, is_done=True)
    assert outcome == ("TASK_FAILED", limitation.reason)


def test_a_signal_waits_for_the_store_and_counts_only_from_then():
    for message, effect in ((notice(30), effects.NotifyProcesses), (KILL, effects.SignalProcess)):
        rig = JobRig().running(notice=USR1)
        rig.feed(message)
        rig.wait(1)
        assert not rig.take(effect)
        assert rig.end(0) == FINISHED


def test_a_notice_that_a_crash_may_have_lost_counts_and_is_repeated():
    rig = JobRig().running(notice=USR1)
    rig.feed(notice(30))
    rig.commit()
    again = rig.restarted(rig.alive())
    assert again.notices() == [USR1]
    assert again.end(0) == PREEMPTED


def test_a_notice_that_was_sent_is_not_repeated_after_a_restart():
    rig = stopped("limit's notice")
    assert rig.restarted(rig.alive()).notices() == []


def test_a_signal_that_a_full_disk_kept_off_the_record_still_counts():
    rig = JobRig().running(notice=USR1)
    now = rig.epoch + rig.now
    assert rig.restarted(rig.ended(0, was_terminated=True)).last_outcome() == KILLED
    assert rig.restarted(rig.ended(0, noticed_at=now)).last_outcome() == KILLED


def test_a_notice_counts_only_for_a_task_that_asked_for_one():
    rig = JobRig().running()
    rig.tell(notice(30))
    assert (rig.notices(), rig.end(0)) == ([], FINISHED)


def test_a_notice_is_extended_lapses_and_comes_anew():
    rig = JobRig().running(notice=USR1)
    rig.tell(notice(10))
    rig.pass_time(8)
    rig.tell(notice(10), notice(1))
    assert rig.notices() == [USR1]
    rig.pass_time(9)
    while_it_stood = rig.epoch + rig.now
    rig.pass_time(2)
    assert rig.restarted(rig.ended(0)).last_outcome() == FINISHED
    rig.tell(notice(10))
    assert rig.notices() == [USR1]
    assert rig.restarted(rig.ended(0, exited_at=while_it_stood)).last_outcome() == PREEMPTED
    assert rig.restarted(rig.ended(0, exited_at=while_it_stood + 1.5)).last_outcome() == FINISHED


def test_a_drains_notice_lapses_a_minute_after_the_drain_is_called_off():
    rig = JobRig().running(notice=USR1)
    rig.tell(notice(86400, is_drain=True), messages.Reactivate())
    rig.pass_time(59)
    assert rig.restarted(rig.ended(0)).last_outcome() == DRAINED
    rig.pass_time(2)
    assert rig.restarted(rig.ended(0)).last_outcome() == FINISHED


def test_a_notice_that_is_sent_late_stands_from_then():
    rig = JobRig().running(notice=USR1)
    rig.tell(notice(10))
    assert [effect.seconds for effect in rig.take(effects.NotifyProcesses)] == [10]
    rig.pass_time(30)
    sent_at = rig.epoch + 9
    for exited_at, expected in ((sent_at + 9, PREEMPTED), (sent_at + 11, FINISHED)):
        end = rig.ended(0, noticed_at=sent_at, exited_at=exited_at)
        assert rig.restarted(end).last_outcome() == expected


def test_endless_notices_take_bounded_room():
    rig = JobRig().running(notice=USR1)
    for _ in range(100):
        rig.tell(notice(1))
        rig.pass_time(2)
    assert len(rig.notices()) == 100
    assert len(rig.store[f"container/{rig.container}"]) < 2000


@pytest.mark.parametrize(("delay", "expected"), [(1, [USR1]), (20, [])])
def test_a_notice_waits_for_the_start_unless_it_lapses(delay, expected):
    rig = JobRig().starting(notice=USR1)
    rig.tell(notice(10))
    rig.pass_time(delay)
    assert rig.notices() == []
    rig.tell(rig.alive())
    assert rig.notices() == expected


@pytest.mark.parametrize(("lead", "at"), [(None, 540), (300, 300), (1, 599)])
def test_the_limits_notice_comes_when_asked_whatever_came_before(lead, at):
    rig = JobRig().running(limit=600, notice=USR1, lead=lead)
    rig.tell(notice(5))
    rig.pass_time(at - rig.now - 0.5)
    assert rig.notices() == [USR1]
    rig.pass_time(0.6)
    assert (rig.notices(), rig.signals()) == ([USR1], [])


def test_at_the_limit_comes_sigterm_and_ten_seconds_later_sigkill():
    rig = stopped("limit")
    assert rig.signals() == ["TERM"]
    rig.pass_time(109.9 - rig.now)
    assert rig.signals() == []
    rig.pass_time(0.2)
    assert rig.signals() == ["KILL"]


def test_a_limit_that_passed_while_the_agent_was_down_keeps_its_grace():
    rig = JobRig().running(limit=100, notice=USR1)
    assert (
        rig.restarted(rig.ended(0, exited_at=rig.epoch + 150), after=500).last_outcome() == FINISHED
    )
    again = rig.restarted(rig.alive(), after=500)
    again.pass_time(1)
    assert (again.notices(), again.signals()) == ([], ["TERM"])
    again.pass_time(10)
    assert again.signals() == ["KILL"]


@pytest.mark.parametrize(
    ("lead", "max_grace", "term_at", "kill_at"),
    [(None, None, 10, 13), (3600, None, 60, 63), (3600, 300, 297, 300), (None, 4, 2, 4)],
)
def test_a_drain_leaves_time_to_act_on_its_notice(lead, max_grace, term_at, kill_at):
    rig = JobRig().running(notice=USR1, lead=lead)
    rig.tell(drain(max_grace))
    began = rig.now
    assert rig.notices() == [USR1]
    rig.pass_time(1)
    rig.tell(drain(max_grace))  # As after each registration.
    for name, at in (("TERM", term_at), ("KILL", kill_at)):
        rig.pass_time(began + at - 0.2 - rig.now)
        assert rig.signals() == []
        rig.pass_time(0.3)
        assert rig.signals() == [name]
    assert (rig.notices(), rig.end(signal.SIGKILL)) == ([], DRAINED)


def test_a_drain_that_has_warned_or_cannot_warn_kills_at_once():
    for rig in (stopped("drain's notice"), JobRig().running()):
        rig.tell(drain())
        assert rig.signals() == ["TERM"]


def test_a_drains_kill_survives_a_restart():
    rig = stopped("drain")
    again = rig.restarted(rig.alive(), after=20)
    assert again.signals() == ["TERM"]


def test_the_recovery_timeout_is_no_failure_of_the_task():
    expired = Limitation("REASON_AGENT_DISCONNECTED", "Its agent was down for too long")
    assert JobRig().running().end(0, limitation=expired) == GONE
    assert JobRig().running().end(0, limitation=expired, is_done=True) == FINISHED


def test_the_sandbox_is_the_jobs_whatever_the_agents_id():
    rig = JobRig().running()
    again = rig.restarted(rig.alive())
    for order in (rig.order, again.core.containers[rig.container].start_effect()):
        assert (order.sandbox.directory, order.job.key) == ("/work/jobs/1-ab/1.0.1", "1-ab")


def test_the_last_status_tells_the_end_also_after_a_restart():
    rig, output = JobRig().running(), mesos.JobOutput(True, 5, 5, 0)
    rig.feed(rig.ended(exit_code(3), killed_processes=2, output=output))
    rig.commit()
    again = rig.restarted()
    expected = mesos.JobTaskEnd(exit_code(3), killed_processes=2, output=output)
    assert again.first_register.tasks[0].statuses[-1].job_end == expected
    assert again.seen[-1].job_end == expected


def test_a_task_that_cannot_start_says_why_in_bounded_words():
    rig = JobRig().starting()
    cause = f"Cannot run {'x' * 100_000}: No such file"
    rig.tell(events.ProcessNotStarted(rig.container, cause, start_failure=127))
    last = rig.seen[-1]
    assert last.job_end == mesos.JobTaskEnd(start_failure=127, output=NO_SANDBOX)
    assert (last.state, len(last.message)) == ("TASK_FAILED", 4096)
    assert last.message.endswith("No such file")


def test_a_fetch_that_failed_for_the_clusters_reasons_is_dropped():
    rig = JobRig().starting()
    rig.tell(events.ProcessNotStarted(rig.container, "No leader", "REASON_AGENT_DISCONNECTED"))
    assert rig.last_outcome() == ("TASK_DROPPED", "REASON_AGENT_DISCONNECTED")


def test_a_problem_drops_only_the_tasks_of_jobs():
    rig = JobRig()
    rig.tell(events.ConditionChanged(messages.AgentCondition("its disk is full")))
    rig.tell(messages.LaunchTasks(rig.framework, (job_task(), task_info("other"))))
    (dropped,) = [status for status in rig.seen if status.job_end]
    assert (dropped.state, dropped.message) == ("TASK_DROPPED", "its disk is full")
    assert dropped.job_end.output == NO_SANDBOX
    assert [order.job for order in rig.take(effects.StartProcess)] == [None]


def test_a_condition_is_told_only_to_a_master_that_can_decode_it():
    rig = JobRig()
    rig.tell(events.ConditionChanged(messages.AgentCondition("its disk is full")))
    assert not rig.take(messages.AgentCondition)
    rig.hear()
    assert rig.take(messages.AgentCondition) == [messages.AgentCondition("its disk is full")]
    register = rig.connect()
    assert (register.runs_jobs, register.condition.problem) == (True, "its disk is full")
    rig.tell(events.ConditionChanged(messages.AgentCondition()))
    assert not rig.take(messages.AgentCondition)
    rig.hear()
    assert rig.take(messages.AgentCondition) == [messages.AgentCondition(None)]


def test_another_frameworks_task_keeps_mesoss_rules():
    rig = JobRig()
    rig.container = rig.started(replace(job_task(notice=USR1), job=None))
    rig.pass_time(1)
    rig.tell(notice(30))
    assert [effect.number for effect in rig.take(effects.SignalGroup)] == [USR1]
    assert (rig.end(0), rig.seen[-1].job_end) == (FINISHED, None)


def test_a_task_that_the_first_releases_queue_launched_ends_with_its_wait_status():
    rig = JobRig()
    rig.framework = replace(rig.framework, principal="runrig-queue")
    rig.container = rig.started(replace(job_task(), job=None))
    rig.end(exit_code(3))
    assert rig.seen[-1].job_end == mesos.JobTaskEnd(exit_code(3))


def test_an_agent_that_is_ending_its_tasks_first_asks_for_no_more():
    rig = JobRig()
    rig.hear()
    rig.started(job_task())
    rig.tell(events.Stop())
    rig.tell(events.ConditionChanged(messages.AgentCondition()))
    assert rig.take(messages.AgentCondition) == [messages.AgentCondition(outage="it is stopping")]
