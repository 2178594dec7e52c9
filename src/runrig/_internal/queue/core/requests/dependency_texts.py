"""A job's dependencies in words: what it waits for, why it was skipped, and what to retry."""

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.queue.core.execution import dependencies
from runrig._internal.queue.core.execution.dependencies import Obstacle
from runrig._internal.queue.core.model import dependents
from runrig._internal.queue.core.model.index_set import IndexSet
from runrig._internal.queue.core.model.job import UNSUCCESSFUL, Job
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests import holders
from runrig._internal.queue.core.requests.lookup import Requester, Target


def waiting_reason(queue: QueueState, requester: Requester, target: Target) -> str | None:
    """Return `why`'s phrase for a waiting job or task, if its dependencies hold it back."""
    job, index = target
    if awaits := [each for each in job.progress.awaits if dependencies.is_unfinished(queue, each)]:
        need = dependencies.need_of(job.spec, awaits[0])
        job_id, task = dependents.split(awaits[0])
        if task is not None:
            more = f", and for {len(awaits) - 1:,} more" if awaits[1:] else ""
            name = holders.name_of(requester, queue.jobs[job_id])
            return f"waits for task {task} of {name} to {need}{more}."
        alike = [
            queue.jobs[each]
            for each in awaits
            if isinstance(each, int) and dependencies.need_of(job.spec, each) == need
        ]
        more = f", and for {len(awaits) - len(alike):,} more" if awaits[len(alike) :] else ""
        return f"waits for {holders.names(requester, alike)} to {need}{more}."
    if not (job.accepted and job.spec.after_each):
        return None
    if job.unheld(job.ready) if index is None else index in job.ready:
        return None
    task = next(iter(job.unheld(job.indexes["waiting"]))) if index is None else index
    followed = (queue.jobs[each] for each in job.spec.after_each)
    names = holders.names(requester, (j for j in followed if j.state_of(task) != "succeeded"))
    return f"waits for {f'task {task} of ' if job.spec.is_array else ''}{names} to succeed."


def check_retry(queue: QueueState, requester: Requester, target: Target) -> None:
    """Refuse a retry after which no task could run, and say what to retry in its place."""
    job, index = target
    if index is None:
        wanted = job.all_indexes(("waiting", *UNSUCCESSFUL))
    else:
        wanted = IndexSet((index, index + 1))
    if not wanted or dependencies.runnable(queue, job, wanted):
        return
    obstacle = dependencies.obstacle_to(queue, job, wanted.edges[0])
    assert obstacle
    if obstacle.job is None:
        text = f"runs after job {obstacle.job_id}, but that one is removed; submit both again"
    elif _needed_to_fail(job, obstacle) and obstacle.state == "succeeded":
        text = f"runs only if {obstacle.subject} fails, and that has succeeded"
    else:
        verb = "fail" if _needed_to_fail(job, obstacle) else "succeed"
        remedy = _remedy(queue, requester, obstacle)
        text = f"runs after {obstacle.subject}, which did not {verb}; {remedy}"
    raise Refusal(f"{target} {text}", ErrorCode.CONFLICT)


def _needed_to_fail(job: Job, obstacle: Obstacle) -> bool:
    reference = obstacle.job_id if obstacle.task is None else (obstacle.job_id, obstacle.task)
    return reference in job.spec.after_fail


def _remedy(queue: QueueState, requester: Requester, obstacle: Obstacle) -> str:
    """Return advice to retry the job with which a chain of skipped ones began."""
    first = obstacle
    while first.job and first.state == "skipped" and requester.sees_details(first.job.spec.user):
        index = first.job.indexes["skipped"].edges[0] if first.task is None else first.task
        if (earlier := dependencies.obstacle_to(queue, first.job, index)) is None:
            break
        first = earlier
    if first.job is None or first.state == "succeeded":
        return f"nor can it now, since {first.cause}"
    return f"retry {holders.name_of(requester, first.job)}"
