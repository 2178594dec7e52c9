"""A job's task is given a new time limit or priority while it runs."""

import signal

from runrig._internal.agent.core import effects, events
from runrig._internal.net.link import messages
from runrig.wire import mesos
from runrig.wire.scheduler import TaskAmendment
from tests.agent.job_rig import JobRig
from tests.agent.rig import FRAMEWORK_ID
from tests.agent.test_jobs_core import FINISHED, OUT_OF_TIME, USR1


def amend(limit, priority=0):
    duration = mesos.DurationInfo(int(limit * 1e9))
    terms = TaskAmendment(mesos.TaskID("1.0.1"), 1, duration, priority, bool(priority))
    return messages.Amend(FRAMEWORK_ID, terms)


def confirmed(rig):
    answers = rig.take(messages.TaskAmended)
    return [each.in_force.max_completion_time.nanoseconds / 1e9 for each in answers]


def until(rig, time):
    rig.pass_time(time - rig.now)
    return rig.notices(), rig.signals()


def test_the_limit_and_its_notice_move_both_ways():
    for limit in (50, 300):
        rig = JobRig().running(limit=100, notice=USR1, lead=20)
        rig.tell(amend(limit), amend(limit))
        assert until(rig, limit - 20.5) == ([], [])
        assert until(rig, limit - 0.5) == ([USR1], [])
        assert until(rig, limit + 0.5) == ([], ["TERM"])


def test_a_task_without_a_limit_gets_one_which_may_have_passed():
    rig = JobRig().running()
    rig.pass_time(100)
    rig.tell(amend(10))
    assert until(rig, 102) == ([], ["TERM"])
    assert rig.end(signal.SIGTERM) == OUT_OF_TIME


def test_it_is_confirmed_only_once_on_disk_and_outlasts_a_restart():
    rig = JobRig().running(limit=100)
    rig.feed(amend(300, priority=7))
    assert confirmed(rig) == []
    rig.settle()
    assert confirmed(rig) == [300]
    again = rig.restarted(rig.alive(), after=200)
    (priority,) = again.first_register.task_priorities
    assert (priority.priority, priority.by_operator) == (7, True)
    assert until(again, 95) == ([], [])
    assert until(again, 100) == ([], ["TERM"])


def test_a_task_that_is_being_stopped_keeps_its_limit_and_says_so():
    rig = JobRig().running(limit=100)
    rig.pass_time(100)
    assert rig.seen[-1].state == "TASK_KILLING"
    rig.tell(amend(300))
    assert confirmed(rig) == [100]
    assert rig.end(0) == OUT_OF_TIME


def test_a_notice_that_was_given_stands_until_the_old_limit_and_then_comes_again():
    def warned_and_extended():
        rig = JobRig().running(limit=100, notice=USR1, lead=20)
        rig.pass_time(80)
        (notice,) = rig.take(effects.NotifyProcesses)
        assert 19 < notice.seconds <= 20  # No process that starts after the old limit is sent it.
        rig.tell(amend(300))
        return rig

    assert warned_and_extended().end(0) == OUT_OF_TIME
    rig = warned_and_extended()
    until(rig, 150)
    assert rig.end(0, noticed_at=rig.epoch + 80) == FINISHED
    assert until(warned_and_extended(), 290) == ([USR1], [])


def test_a_limit_that_passed_while_the_agent_was_down_waits_briefly_for_the_master():
    for is_extended in (True, False):
        rig = JobRig().running(limit=100)
        again = rig.restarted(rig.alive(), after=150)
        again.tell(events.LinkClosed())
        assert until(again, 2) == ([], [])
        if is_extended:
            again.connect()
            again.tell(amend(300))
        assert until(again, 4) == ([], [] if is_extended else ["TERM"])
