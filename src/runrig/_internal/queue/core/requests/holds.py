"""Holding jobs, or single tasks of arrays, and releasing them.

What is held does not start, and what runs goes on. A hold is its owner's, or else an operator's,
which only an operator lifts. It stays with the job when that ends, so that no `cancel` and `retry`
gets round it.
"""

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs.api import Hold, Holding
from runrig._internal.queue.core.execution import history, lifecycle
from runrig._internal.queue.core.model.index_set import IndexSet, union
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests import selection, views
from runrig._internal.queue.core.requests.control import answer_once_stored
from runrig._internal.queue.core.requests.lookup import Requester, Target
from runrig._internal.queue.core.requests.submissions import JobsCallback, adopt


def hold(queue: QueueState, order: Holding, caller: Requester, answer: JobsCallback) -> None:
    """Hold jobs or tasks, and answer once that is stored."""
    targets = _targets(queue, order, caller)
    unfinished = [target for target in targets if not views.has_ended(target)]
    if targets and not unfinished:
        raise Refusal(f"{targets[0]} has already ended", ErrorCode.CONFLICT)
    for job, tasks in _by_job(unfinished).items():
        hold: Hold = "owner" if caller.user == job.spec.user else "operator"
        if tasks is not None:
            _hold_singly(job, hold, tasks)
        elif job.progress.hold != "operator":
            job.progress.hold = hold
        _save(queue, job)
    answer_once_stored(queue, list(_by_job(targets)), answer)


def release(queue: QueueState, order: Holding, caller: Requester, answer: JobsCallback) -> None:
    """Release jobs, with their tasks, or single tasks, and answer once that is stored.

    One that is named, and of which the caller may release nothing, refuses them all. A selection
    passes such jobs over, and its answer has them first, and then those that it has released.
    """
    targets = _targets(queue, order, caller)
    kept = [] if caller.is_operator else list(filter(_is_for_an_operator, targets))
    if kept and order.select is None:
        raise Refusal(
            f"{kept[0]} is held by an operator, and only an operator can release it",
            ErrorCode.FORBIDDEN,
        )
    named, passed_over = _by_job(targets), _by_job(kept)
    released = [j for j in named if (j.progress.hold or j.task_holds) and j not in passed_over]
    for job in released:
        _lift(history.recall(queue, job), named[job], caller)  # An ended one may yet be retried.
        _save(queue, job)
        adopt(queue, job, caller)
    shown = [*named] if order.select is None else [*passed_over, *released]
    answer_once_stored(queue, shown, answer)


def _targets(queue: QueueState, order: Holding, caller: Requester) -> list[Target]:
    """Return the order's jobs and tasks. Only in an array is a task less than its whole job."""
    found = selection.targets(queue, order.jobs, order.select, caller)
    jobs = {job.id: job for job, _ in found}  # Each look-up in the history gives another copy.
    return [Target(jobs[job.id], index if job.spec.is_array else None) for job, index in found]


def _by_job(targets: list[Target]) -> dict[Job, IndexSet | None]:
    """Return each job with its tasks among these, or with None if it is there as a whole."""
    whole = {job for job, index in targets if index is None}
    spans: dict[Job, list[range]] = {}
    for job, index in targets:
        spans.setdefault(job, []).extend(() if index is None else [job.group(index)])
    return {job: None if job in whole else union(each) for job, each in spans.items()}


def _is_for_an_operator(target: Target) -> bool:
    """Return whether it is held, and would be just as much after its owner's release."""
    job, index = target
    if index is not None:
        return job.hold_on(index) == "operator"
    if job.progress.hold:
        return job.progress.hold == "operator"
    return "owner" not in job.task_holds and bool(job.held)


def _hold_singly(job: Job, hold: Hold, tasks: IndexSet) -> None:
    before = job.task_holds.get(hold, IndexSet())
    job.set_task_holds(hold, union([*before.spans(), *tasks.spans()]))


def _lift(job: Job, tasks: IndexSet | None, caller: Requester) -> None:
    """Lift the holds that the caller may, from some tasks or with None from the whole job."""
    if job.progress.hold and tasks is not None:  # The other tasks stay held.
        _hold_singly(job, job.progress.hold, job.all_indexes())
    job.progress.hold = None
    for hold, held in job.task_holds.items():
        if caller.is_operator or hold == "owner":
            job.set_task_holds(hold, IndexSet() if tasks is None else held - tasks)


def _save(queue: QueueState, job: Job) -> None:
    queue.save_progress(job)
    lifecycle.advance(queue, job)
