"""The fault simulator's checker fails when a rule for pipelines is broken on purpose."""

import logging

import pytest

from runrig._internal.queue.core import audit
from runrig._internal.queue.core.execution import dependencies
from runrig._internal.queue.core.model.index_set import IndexSet
from runrig._internal.simulation.faults import run as runs


@pytest.fixture(autouse=True)
def _only_the_pipeline(monkeypatch):
    """The queue's own recount is off, or it would be the first to catch each of these."""
    monkeypatch.setattr(audit, "check", lambda _: None)
    for name in ("_JOBS_PER_FRAMEWORK", "_OPERATOR_CALLS", "_QUEUED_JOBS"):
        monkeypatch.setattr(runs, name, 0)
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def release_every_task_at_once(patch):
    patch.setattr(dependencies, "cleared", lambda _, job: job.all_indexes(("waiting",)))


def skip_whatever_the_end(patch):
    patch.setattr(dependencies, "followed_states", lambda *_: {"failed"})


def overlook_a_failure(patch):
    patch.setattr(dependencies, "followed_states", lambda *_: {"running"})


def never_revive(patch):
    def runnable(queue, job, among, real=dependencies.runnable):
        return IndexSet() if among is job.indexes["skipped"] else real(queue, job, among)

    patch.setattr(dependencies, "runnable", runnable)


BUGS = {
    release_every_task_at_once: "ran before",
    skip_whatever_the_end: "is skipped for no cause",
    overlook_a_failure: "waits in vain",
    never_revive: "is skipped for no cause",
}


@pytest.mark.parametrize("plant", BUGS)
def test_the_checker_catches_a_broken_rule(monkeypatch, plant):
    plant(monkeypatch)
    assert any(BUGS[plant] in (runs.run(seed).violation or "") for seed in range(100))
