"""Cancelling and retrying jobs."""

from collections import deque

from runrig._errors import Refusal
from runrig.jobs._api import Cancellation, Retry
from runrig.jobs._queue.core import attempts, feasibility, history, lifecycle, lookup
from runrig.jobs._queue.core.job import UNSUCCESSFUL, Job
from runrig.jobs._queue.core.lookup import Caller, Target
from runrig.jobs._queue.core.planning import with_options
from runrig.jobs._queue.core.state import Queue
from runrig.jobs._queue.core.submissions import Answer, check_key, check_roles

_LONGEST_GRACE_SECONDS = 86400


def cancel(queue: Queue, order: Cancellation, caller: Caller, answer: Answer) -> None:
    if not 0 <= (order.grace_seconds or 0) <= _LONGEST_GRACE_SECONDS:
        raise Refusal(f"grace_seconds must be from 0 to {_LONGEST_GRACE_SECONDS}")
    targets = [_changeable(queue, reference, caller) for reference in order.jobs]
    for job, index in targets:
        lifecycle.cancel(queue, job, index, order.grace_seconds)
    for job, _ in targets:  # Only now, or one that is named would be skipped for another.
        lifecycle.advance(queue, job)
    _answer_once_stored(queue, [job for job, _ in targets], answer)


def retry(queue: Queue, order: Retry, caller: Caller, answer: Answer) -> None:
    job, index = _changeable(queue, order.job, caller)
    check_key(order.key)
    plan = with_options(job.plan, order.options)
    if (order.key and order.key == job.progress.retry_key) or job.state == "succeeded":
        return _answer_once_stored(queue, [job], answer)
    if obstacle := _failed_dependency(queue, job):
        raise Refusal(
            f"job {job.id} runs after job {obstacle.id}, which did not succeed; retry that one", 409
        )
    if (plan.shape, plan.role) != (job.plan.shape, job.plan.role):
        plan = feasibility.checked(queue.inventory, plan, force=order.force)
    check_roles(queue, {plan.role})
    history.unfile(queue, job)
    if plan != job.plan:
        job.plan = plan
        history.save_plan(queue, job)
    job.progress.retry_key = order.key
    _requeue(queue, job, None if plan.shape.nodes else index)
    jobs = [job, *_revive_dependents(queue, job)]
    for each in jobs:
        lifecycle.advance(queue, each)
    return _answer_once_stored(queue, jobs, answer)


def _changeable(queue: Queue, reference: str, caller: Caller) -> Target:
    target = lookup.find_own(queue, reference, caller)
    if not target.job.accepted:
        raise lookup.unknown(reference)
    return target


def _requeue(queue: Queue, job: Job, index: int | None) -> None:
    """The job must have been unfiled."""
    progress = job.progress
    progress.first_attempt = progress.forgotten_attempts + 1
    for each, task in job.tasks.items():
        if task.state in UNSUCCESSFUL and index in (None, each):
            task.failures = 0
    if index is None:
        lifecycle.set_states(queue, job, UNSUCCESSFUL, "waiting")
    elif job.state_of(index) in UNSUCCESSFUL:
        lifecycle.set_state(queue, job, index, "waiting")
    if failed := [each for each, task in job.tasks.items() if task.state == "failed"]:
        progress.failure = attempts.first_failure(job, failed)
    elif not (job.indexes["failed"] or job.indexes["skipped"]):
        progress.failure = None
    if not job.ended:
        progress.ended_at = None
    history.file(queue, job)
    queue.save_progress(job)


def _revive_dependents(queue: Queue, first: Job) -> list[Job]:
    revived, pending = [], deque(first.dependents)
    while pending:
        job = pending.popleft()
        if job.indexes["skipped"] and not _failed_dependency(queue, job):
            history.unfile(queue, job)
            lifecycle.set_states(queue, job, ("skipped",), "waiting")
            job.progress.failure = job.progress.ended_at = None
            history.file(queue, job)
            revived.append(job)
            pending += job.dependents
    return revived


def _failed_dependency(queue: Queue, job: Job) -> Job | None:
    awaited = (queue.jobs.get(each) for each in job.progress.awaits if each in job.plan.after)
    return next((each for each in awaited if each and each.state in UNSUCCESSFUL), None)


def _answer_once_stored(queue: Queue, jobs: list[Job], answer: Answer) -> None:
    def stored(failure: str | None) -> None:
        text = f"the store failed, so the change waits until it can be stored: {failure}"
        answer(Refusal(text, 507) if failure else jobs)

    queue.journal.answer(stored)
