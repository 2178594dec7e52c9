"""The fault simulator's checker fails when a rule for changing jobs is broken on purpose."""

import logging

import pytest
from msgspec.structs import replace

from runrig._internal.agent.core.executors.job import JobExecutor
from runrig._internal.queue.core import recovery
from runrig._internal.queue.core.execution import attempts, outcomes
from runrig._internal.queue.core.requests import holds, updates
from runrig._internal.simulation.faults import run as runs


@pytest.fixture(autouse=True)
def _only_jobs_and_many_changes(monkeypatch):
    monkeypatch.setattr(runs, "_JOBS_PER_FRAMEWORK", 0)
    monkeypatch.setattr(runs, "_OPERATOR_CALLS", 0)
    monkeypatch.setattr(runs, "_JOB_CHANGES", 100)
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def recover_as(patch, change):
    def recover(*arguments, real=recovery.Job):
        change(job := real(*arguments))
        return job

    patch.setattr(recovery, "Job", recover)


def add_time_at_each_repeat(patch):
    patch.setattr(updates, "_is_repeat", lambda *_: False)


def confirm_a_limit_and_keep_the_old_timer(patch):
    def amend(executor, amendment, real=JobExecutor.amend):
        executor._watch_time = lambda: None
        real(executor, amendment)

    patch.setattr(JobExecutor, "amend", amend)


def forget_holds_in_a_crash(patch):
    recover_as(patch, lambda job: setattr(job.progress, "hold", None))


def let_an_owner_lift_any_hold(patch):
    def release(queue, order, caller, answer, real=holds.release):
        real(queue, order, caller._replace(is_operator=True), answer)

    patch.setattr(holds, "release", release)


def forget_to_wait_after_a_crash(patch):
    def start_now(job):
        job.spec, job.is_early = replace(job.spec, begin_at=None), False

    recover_as(patch, start_now)


def spend_a_retry_on_a_requeue(patch):
    free = tuple(each for each in outcomes.SPEND_NO_RETRY if each != "requeued")
    patch.setattr(attempts.outcomes, "SPEND_NO_RETRY", free)


BUGS = {
    add_time_at_each_repeat: "its updates make",
    confirm_a_limit_and_keep_the_old_timer: "stopped before the time limit",
    forget_holds_in_a_crash: "while its job is held",
    let_an_owner_lift_any_hold: "while its job is held",
    forget_to_wait_after_a_crash: "while its job is early",
    spend_a_retry_on_a_requeue: "failures",
}


@pytest.mark.parametrize("plant", BUGS)
def test_the_checker_catches_a_broken_rule(monkeypatch, plant):
    plant(monkeypatch)
    assert any(BUGS[plant] in (runs.run(seed).violation or "") for seed in range(200))
