"""Changing jobs that the queue already has: cancelling and retrying them."""

from msgspec.structs import replace

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs.api import Cancellation, Retry
from runrig._internal.jobs.options.structs import Options
from runrig._internal.queue.core.execution import attempts, history, lifecycle
from runrig._internal.queue.core.model import catalog
from runrig._internal.queue.core.model.index_set import IndexSet
from runrig._internal.queue.core.model.job import UNSUCCESSFUL, Job
from runrig._internal.queue.core.model.records import JobSpec
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests import admission, dependency_texts, selection
from runrig._internal.queue.core.requests.lookup import Requester, Target
from runrig._internal.queue.core.requests.submissions import (
    JobsCallback,
    adopt,
    check_key,
    check_roles,
)
from runrig._internal.queue.core.scheduling import feasibility
from runrig._internal.queue.core.spec.building import BadOption, with_options

_LONGEST_GRACE_SECONDS = 86400


def cancel(queue: QueueState, order: Cancellation, caller: Requester, answer: JobsCallback) -> None:
    """Cancel jobs or tasks, and answer once that is stored. One unknown name refuses them all."""
    if not 0 <= (order.grace_seconds or 0) <= _LONGEST_GRACE_SECONDS:
        raise Refusal(f"grace_seconds must be from 0 to {_LONGEST_GRACE_SECONDS}")
    targets = selection.targets(queue, order.jobs, order.select, caller)
    for job, index in targets:
        lifecycle.cancel(queue, job, index, order.grace_seconds)
    for job, _ in targets:  # Only now, or one that is named would be skipped for another.
        lifecycle.advance(queue, job)
    answer_once_stored(queue, [job for job, _ in targets], answer)


def retry(queue: QueueState, order: Retry, caller: Requester, answer: JobsCallback) -> None:
    """Requeue what did not succeed, with any new options, and answer once that is stored.

    The answer has the job, and then the dependents that were skipped for it and now wait again.
    """
    ((job, index),) = selection.targets(queue, [order.job], None, caller)
    check_key(order.key)
    spec = with_options(job.spec, order.options, queue.now)
    asked = None if order.options.priority is None else spec.priority
    _, by_operator = rank_after(job.spec.priority, job.spec.priority_by_operator, asked, caller)
    spec = replace(spec, priority_by_operator=by_operator)
    if order.options.role is not None or not caller.is_operator:
        spec = replace(spec, by_operator=caller.is_operator)  # It is they who must be admitted.
    if order.key and order.key == job.progress.retry_key:
        return answer_once_stored(queue, [job], answer)
    index = None if spec.shape.nodes else index
    if not _has_tasks_to_start(job, index):
        if order.options != Options():
            raise _cannot_apply(job, index)
        return answer_once_stored(queue, [job], answer)
    dependency_texts.check_retry(queue, caller, Target(job, index))
    if spec.stdin:
        raise Refusal(
            f"job {job.id} has read its submitter's input; run it again instead", ErrorCode.CONFLICT
        )
    spec = admitted(queue, job, spec, force=order.force)
    job = history.recall(queue, job)
    with attempts.reopened(queue, job) as revived:
        if spec != job.spec:
            catalog.set_spec(queue, job, spec)
        if job.ended:  # Only an operator's holds outlast the job's end.
            job.progress.hold = None if job.progress.hold == "owner" else job.progress.hold
            job.set_task_holds("owner", IndexSet())
        if order.options.image:  # Even the same tag is resolved anew.
            job.progress.image_digest = job.progress.image_cached_on = None
        job.progress.retry_key = order.key
        _wait_again(queue, job, index)
    for each in (job, *revived):
        adopt(queue, each, caller)
    return answer_once_stored(queue, [job, *revived], answer)


def admitted(queue: QueueState, job: Job, spec: JobSpec, *, force: bool) -> JobSpec:
    """Return a job's new spec as it is to be stored, or refuse it as a submission would be."""
    if spec.role != job.spec.role:
        admission.check_defined(queue, spec.role)
    admission.check_allowed(queue, spec)
    if (spec.shape, spec.role) != (job.spec.shape, job.spec.role):
        spec = feasibility.checked_spec(queue.inventory, spec, force=force)
    check_roles(queue, spec.user, {spec.role})
    return spec


def rank_after(
    priority: int, by_operator: bool, asked: int | None, caller: Requester
) -> tuple[int, bool]:
    """Return the priority after the caller's change, and whether it is then an operator's.

    An owner could enlarge or rerun a job for ever under a high rank that an operator gave it, so
    that becomes their own. A rank below 0 is not theirs to shed.
    """
    if caller.is_operator:
        return (priority, by_operator) if asked is None else (asked, True)
    if not (by_operator and priority < 0):
        return priority if asked is None else asked, False
    if asked not in (None, priority):
        text = f"an operator has lowered its priority to {priority}, and only one can change that"
        raise BadOption("priority", text, ErrorCode.FORBIDDEN)
    return priority, True


def _has_tasks_to_start(job: Job, index: int | None) -> bool:
    states = ("waiting", *UNSUCCESSFUL)
    if index is None:
        return any(job.indexes[state] for state in states)
    return job.state_of(index) in states


def _cannot_apply(job: Job, index: int | None) -> Refusal:
    """Return the refusal of new options that no task would run with."""
    if (job.state if index is None else job.state_of(index)) == "running":
        text = "is running, and a running task keeps its options; cancel it first, or see `update`"
    else:
        text = "has succeeded, so nothing would run with these options; submit it again"
    return Refusal(f"{Target(job, index)} {text}", ErrorCode.CONFLICT)


def _wait_again(queue: QueueState, job: Job, index: int | None) -> None:
    """Make the unsuccessful tasks, or only task `index`, wait again with all their retries."""
    job.progress.first_attempt = job.progress.forgotten_attempts + 1
    again = {
        each: task
        for each, task in job.tasks.items()
        if task.state in UNSUCCESSFUL and index in (None, each)
    }
    if index is None:
        lifecycle.set_states(queue, job, UNSUCCESSFUL, "waiting")
    elif job.state_of(index) in UNSUCCESSFUL:
        lifecycle.set_state(queue, job, index, "waiting")
    for each, task in again.items():
        task.failures = 0
        if (paused_by := task.attempts[-1].paused_by or 0) > queue.now:
            lifecycle.back_off(queue, job, each, paused_by)


def answer_once_stored(queue: QueueState, jobs: list[Job], answer: JobsCallback) -> None:
    """Answer with these jobs once the changes so far are stored, or the store has failed."""

    def stored(failure: str | None) -> None:
        text = f"the store failed, so the change waits until it can be stored: {failure}"
        answer(Refusal(text, ErrorCode.STORAGE_FAILED) if failure else jobs)

    queue.journal.answer(stored)
