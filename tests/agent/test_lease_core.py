"""When the core renews its lease, and what it does with a task that was paused."""

import signal

import pytest

from runrig._internal.agent.core import effects, events
from runrig._internal.net.link import messages
from tests.agent.job_rig import LEASE_SECONDS, LONE, SEVERAL, JobRig
from tests.agent.rig import FRAMEWORK_ID


def renewals(rig):
    return [effect.until for effect in rig.take(effects.RenewLease)]


def cut_off(masters):
    rig = JobRig()
    rig.hear(masters)
    rig.feed(events.LinkClosed())
    assert renewals(rig) == [LEASE_SECONDS]
    return rig


def go_on(rig, seconds, leadership):
    for _ in range(seconds):
        rig.pass_time(1)
        for _ in rig.take(effects.AskMasters):
            rig.feed(events.MastersAnswered(leadership))


def pause(rig, seconds_ago=0):
    rig.tell(events.ProcessPaused(rig.container, rig.epoch + rig.now - seconds_ago))


def resume(rig):
    rig.resumes = True
    rig.connect()
    rig.hear()
    assert rig.take(effects.ResumeProcess) == [effects.ResumeProcess(rig.container)]


def test_a_lease_counts_from_the_question_and_never_goes_back():
    rig = JobRig()
    rig.pass_time(10)
    rig.hear(age=2)
    rig.hear(age=9)
    assert renewals(rig) == [8 + LEASE_SECONDS] * 2


def test_an_agent_asks_for_word_when_pings_are_too_rare():
    rig = JobRig()
    rig.hear(SEVERAL)
    rig.pass_time(LEASE_SECONDS / 3 + 1)
    assert rig.take(messages.Pong) == [messages.Pong(pytest.approx(LEASE_SECONDS / 3))]


@pytest.mark.parametrize(
    ("masters", "leadership", "is_renewed"),
    [
        (LONE, "unknown", True),
        (SEVERAL, "vacant", True),
        (SEVERAL, "unknown", False),
        (SEVERAL, "led", False),
    ],
)
def test_it_renews_unheard_only_where_nobody_can_replace_its_tasks(masters, leadership, is_renewed):
    rig = cut_off(masters)
    go_on(rig, 300, leadership)
    assert (rig.core.lease.is_valid, bool(renewals(rig))) == (is_renewed, is_renewed)


def test_a_list_of_masters_is_several_even_if_only_one_is_in_the_election():
    rig = JobRig(listed_masters=2)
    rig.hear(LONE)
    go_on(rig, 100, "unknown")
    assert renewals(rig) == [LEASE_SECONDS]


@pytest.mark.parametrize("masters", [LONE, SEVERAL])
def test_a_lease_that_ran_out_while_the_agent_was_frozen_is_not_revived(masters):
    rig = cut_off(masters)
    rig.now += LEASE_SECONDS
    rig.feed(events.Tick())
    go_on(rig, 100, "vacant")
    assert renewals(rig) == []


@pytest.mark.parametrize(
    ("masters", "leadership", "is_renewed"),
    [
        (LONE, "unknown", True),
        (LONE, "led", False),
        (SEVERAL, "vacant", True),
        (SEVERAL, "unknown", False),
    ],
)
def test_a_restarted_agent_remembers_its_masters_and_asks_first(masters, leadership, is_renewed):
    again = cut_off(masters).restarted()
    (question,) = again.take(effects.AskMasters)
    assert (question.masters, renewals(again)) == (masters, [])
    again.feed(events.MastersAnswered(leadership))
    assert bool(renewals(again)) == is_renewed


def test_a_paused_task_says_so_until_it_is_resumed():
    rig = JobRig().running()
    rig.hear()
    pause(rig)
    rig.pass_time(5)
    assert [status.paused for status in rig.seen] == [None, True, True, True]
    assert not rig.take(effects.ResumeProcess)
    resume(rig)
    rig.pass_time(10)
    assert [status.paused for status in rig.seen[4:]] == [True, None]
    assert rig.end(0) == ("TASK_FINISHED", None)


def test_leave_to_resume_is_not_kept_for_a_later_lease():
    rig = JobRig().running()
    rig.hear(SEVERAL, age=LEASE_SECONDS)
    rig.resumes = True
    pause(rig)
    rig.resumes = False
    rig.hear(SEVERAL)
    rig.pass_time(10)
    assert not rig.take(effects.ResumeProcess)


def test_a_resume_that_a_crash_has_lost_is_asked_for_again():
    rig = JobRig().running(limit=100)
    pause(rig)
    since = rig.epoch + rig.now
    rig.pass_time(50)
    resume(rig)
    again = rig.restarted(rig.alive(), after=10)
    again.tell(events.ProcessPaused(rig.container, since))
    assert again.seen[-1].paused
    resume(again)
    again.pass_time(98.5)
    assert again.signals() == []
    again.pass_time(1)
    assert again.signals() == ["TERM"]


@pytest.mark.parametrize("has_started", [False, True])
def test_a_task_that_is_paused_before_it_has_said_that_it_runs(has_started):
    rig = JobRig().starting(limit=10)
    if has_started:
        rig.tell(rig.alive())
    pause(rig)
    rig.pass_time(100)
    assert (rig.seen[-1].state, rig.seen[-1].paused, rig.signals()) == ("TASK_RUNNING", True, [])
    resume(rig)
    rig.tell(rig.alive())
    rig.pass_time(10.1)
    assert rig.signals() == ["TERM"]


def test_a_paused_task_is_killed_at_once_and_never_resumed():
    rig = JobRig().running()
    rig.hear()
    rig.feed(events.ProcessPaused(rig.container, rig.epoch + rig.now))
    rig.resumes = True
    rig.tell(messages.Kill(FRAMEWORK_ID, "1.0.1"))
    assert (rig.signals(), rig.take(effects.ResumeProcess)) == (["KILL"], [])
    assert rig.end(signal.SIGKILL) == ("TASK_KILLED", None)


@pytest.mark.parametrize("is_restarted", [False, True])
def test_time_paused_does_not_count_against_the_limit(is_restarted):
    rig = JobRig().running(limit=100)
    if is_restarted:
        rig = rig.restarted(rig.alive(), after=1039)
    else:
        rig.now += 1039
        rig.tell(events.Tick())  # A thawed agent's alarm rings before it reads of the pause.
    pause(rig, seconds_ago=1000)
    resume(rig)
    rig.pass_time(59.5)
    assert rig.signals() == []
    rig.pass_time(1)
    assert rig.signals() == ["TERM"]


def test_a_notice_does_not_lapse_while_its_task_is_paused():
    rig = JobRig().running(notice=signal.SIGUSR1)
    rig.tell(messages.Notice(FRAMEWORK_ID, "1.0.1", 10))
    pause(rig)
    rig.pass_time(100)
    resume(rig)
    rig.pass_time(5)
    assert rig.end(0) == ("TASK_KILLED", "REASON_CONTAINER_PREEMPTED")


def test_a_paused_service_is_not_killed_as_unhealthy():
    check = {"type": "TCP", "tcp": {"port": 80}, "delay_seconds": 0, "grace_period_seconds": 0}
    rig = JobRig().running(health_check=check | {"interval_seconds": 1, "timeout_seconds": 5})
    pause(rig)
    for _ in range(30):
        for probe in rig.take(effects.ProbeNetwork):
            rig.tell(events.ProbeAnswered(probe.effect_id, None, "no answer"))
        rig.pass_time(1)
    assert rig.signals() == []
    assert False not in [status.healthy for status in rig.seen]
