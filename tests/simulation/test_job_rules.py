"""The fault simulator's checker fails when a rule for the tasks of jobs is broken on purpose."""

import logging

import pytest
from msgspec.structs import replace

from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.core.effects import ResumeProcess
from runrig._internal.agent.core.executors import job as job_executor
from runrig._internal.agent.core.executors.notices import classify_exit
from runrig._internal.agent.core.lease import Lease
from runrig._internal.net.link import messages
from runrig._internal.queue.core.execution import attempts, status_updates
from runrig._internal.simulation.faults import run as runs
from runrig._internal.simulation.faults.injector import FaultInjector


@pytest.fixture(autouse=True)
def _jobs_and_long_faults(monkeypatch):
    """Such a run is several times as quick, and meets these rules far more often."""

    def weighted(injector, *arguments, real=FaultInjector.__init__):
        real(injector, *arguments)
        for kind, (weight, inject) in injector.kinds.items():
            injector.kinds[kind] = (weight * (6 if kind.endswith("for long") else 1), inject)

    monkeypatch.setattr(FaultInjector, "__init__", weighted)
    monkeypatch.setattr(runs, "_JOBS_PER_FRAMEWORK", 0)
    monkeypatch.setattr(runs, "_OPERATOR_CALLS", 10)
    monkeypatch.setattr(runs, "_QUEUED_JOBS", 20)
    monkeypatch.setattr(runs, "_JOB_CHANGES", 0)
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def judge_as_if(patch, change):
    def judge(outcome, exited_at, kill, notices, number):
        outcome, kill, notices = change(outcome, kill, notices)
        return classify_exit(outcome, exited_at, kill, notices, number)

    patch.setattr(job_executor, "classify_exit", judge)


def believe_an_exit_after_a_notice(patch):
    judge_as_if(patch, lambda outcome, kill, _: (replace(outcome, noticed_at=None), kill, []))


def believe_an_exit_after_sigterm(patch):
    judge_as_if(patch, lambda end, _, notices: (replace(end, was_terminated=False), None, notices))


def take_every_task_for_done(patch):
    judge_as_if(patch, lambda outcome, *rest: (replace(outcome, is_done=True), *rest))


def overlook_the_done_file(patch):
    judge_as_if(patch, lambda outcome, *rest: (replace(outcome, is_done=False), *rest))


def grant_a_lease_for_ever(patch):
    patch.setattr(Lease, "_until", lambda lease, terms: lease._renewed_at + 10**6)


def renew_as_under_a_lone_master(patch):
    patch.setattr(Lease, "_is_lone", lambda *_: True)


def never_renew_unheard(patch):
    patch.setattr(Lease, "_seek_renewal", lambda _: None)


def resume_unasked(patch):
    def resume(agent, event, real=Agent._on_event):
        real(agent, event)
        if isinstance(event, messages.LeaseRenewal):
            for container_id in agent.containers:
                agent.context.emit(ResumeProcess(container_id))

    patch.setattr(Agent, "_on_event", resume)


def replace_before_the_pause(patch):
    patch.setattr(status_updates, "PAUSE_SECONDS", -100.0)


def ignore_a_late_success(patch):
    patch.setattr(attempts, "end_late", lambda *_: None)


def never_take_a_paused_task_back(patch):
    patch.setattr(status_updates, "_can_go_on", lambda *_: False)


def requeue_every_job(patch):
    def requeue(job, group, ended, real=attempts._next_state):
        is_lost = any(attempt.outcome == "lost" for attempt in ended)
        return ("waiting", 0) if is_lost else real(job, group, ended)

    patch.setattr(attempts, "_next_state", requeue)


BUGS = {
    believe_an_exit_after_a_notice: "been told to stop",
    believe_an_exit_after_sigterm: "been told to stop",
    take_every_task_for_done: "been told to stop",
    overlook_the_done_file: "the terminal status of task",
    grant_a_lease_for_ever: "run at once",
    renew_as_under_a_lone_master: "run at once",
    resume_unasked: "run at once",
    replace_before_the_pause: "run at once",
    never_renew_unheard: "was paused in an outage",
    ignore_a_late_success: "the queue knows that it has succeeded",
    never_take_a_paused_task_back: "though nothing has replaced it",
    requeue_every_job: "with --no-requeue",
}


@pytest.mark.parametrize("plant", BUGS)
def test_the_checker_catches_a_broken_rule(monkeypatch, plant):
    plant(monkeypatch)
    assert any(BUGS[plant] in (runs.run(seed).violation or "") for seed in range(200))


def test_clean_runs_warn_pause_and_resume_tasks():
    story = []
    assert [runs.run(seed, story.append).violation for seed in range(5)] == [None] * 5
    for words in (" warns ", " pauses ", " resumes ", ", done", "MAX_COMPLETION_TIME"):
        assert any(words in line for line in story), words
