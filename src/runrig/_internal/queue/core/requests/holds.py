"""Holding jobs and releasing them. A held job starts no task, and its running ones go on.

A hold is its owner's, or else an operator's, which only an operator lifts. It stays with the job
when that ends, so that no `cancel` and `retry` gets round it.
"""

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs.api import Hold, Holding
from runrig._internal.queue.core.execution import history, lifecycle
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests import selection
from runrig._internal.queue.core.requests.control import answer_once_stored
from runrig._internal.queue.core.requests.lookup import Requester
from runrig._internal.queue.core.requests.submissions import JobsCallback


def hold(queue: QueueState, order: Holding, caller: Requester, answer: JobsCallback) -> None:
    """Hold jobs, and answer once that is stored."""
    jobs = _whole_jobs(queue, order, caller)
    if jobs and all(job.ended for job in jobs):
        raise Refusal(f"job {jobs[0].id} has already ended", ErrorCode.CONFLICT)
    for job in jobs:
        if job.progress.hold != "operator" and not job.ended:
            _set(queue, job, "owner" if caller.user == job.spec.user else "operator")
    answer_once_stored(queue, jobs, answer)


def release(queue: QueueState, order: Holding, caller: Requester, answer: JobsCallback) -> None:
    """Release jobs, and answer once that is stored.

    A named job that the caller may not release refuses them all. A selection passes such jobs over,
    and its answer has them first, still held, and then those that it has released.
    """
    jobs = _whole_jobs(queue, order, caller)
    held = [job for job in jobs if job.progress.hold]
    kept = [] if caller.is_operator else [j for j in held if j.progress.hold == "operator"]
    if kept and order.select is None:
        raise Refusal(
            f"job {kept[0].id} is held by an operator, and only an operator can release it",
            ErrorCode.FORBIDDEN,
        )
    released = [job for job in held if caller.is_operator or job.progress.hold == "owner"]
    for job in released:
        _set(queue, history.recall(queue, job), None)  # One that has ended may yet be retried.
    answer_once_stored(queue, jobs if order.select is None else kept + released, answer)


def _whole_jobs(queue: QueueState, order: Holding, caller: Requester) -> list[Job]:
    """Return the order's jobs. One task of an array is refused."""
    targets = selection.targets(queue, order.jobs, order.select, caller)
    for job, index in targets:
        if index is not None and job.spec.is_array:
            raise Refusal(f"a hold is on a whole job, so name {job.id} and not {job.id}.{index}")
    return list({job.id: job for job, _ in targets}.values())


def _set(queue: QueueState, job: Job, hold: Hold | None) -> None:
    if hold != job.progress.hold:
        job.progress.hold = hold
        queue.save_progress(job)
        lifecycle.advance(queue, job)
