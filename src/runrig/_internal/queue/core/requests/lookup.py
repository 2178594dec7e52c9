"""Finding the job or task that someone named."""

import re
from typing import NamedTuple

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.queue.core.execution import history
from runrig._internal.queue.core.model.history_rows import HistoryFilter
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.state import QueueState

_NUMBER = re.compile(r"[0-9]{1,18}")


class Requester(NamedTuple):
    user: str | None
    is_operator: bool = False
    hidden: frozenset[str] = frozenset()  # Users whose jobs the ACLs keep from this one.


class Target(NamedTuple):
    job: Job
    task: int | None = None


def find(queue: QueueState, reference: str, caller: Requester) -> Target:
    if job := _job(queue, reference, caller):
        return Target(job)
    whole, _, index = reference.rpartition(".")
    if not (_NUMBER.fullmatch(index) and (job := _job(queue, whole, caller))):
        raise _absence(queue, reference, whole)
    if job.state_of(int(index)) is None:
        edges = job.all_indexes().edges
        raise Refusal(
            f"job {job.id} has no task {index}; its indexes are from {edges[0]} to {edges[-1] - 1}",
            ErrorCode.NOT_FOUND,
        )
    return Target(job, int(index))


def find_own(queue: QueueState, reference: str, caller: Requester) -> Target:
    target = find(queue, reference, caller)
    if not (caller.is_operator or caller.user == target.job.spec.user):
        owner = target.job.spec.user
        raise Refusal(
            f"job {target.job.id} belongs to {owner!r}; only they or an operator can change it",
            ErrorCode.FORBIDDEN,
        )
    return target


def unknown(reference: str) -> Refusal:
    return Refusal(f"there is no job {reference[:200]!r}", ErrorCode.NOT_FOUND)


def was_removed(queue: QueueState, reference: str) -> bool:
    return bool(_NUMBER.fullmatch(reference) and history.removed_state(queue, int(reference)))


def prefer_unfinished(
    queue: QueueState, target: Target, reference: str
) -> tuple[Target, list[Job]]:
    """For a job that was found by name: its owner's newest unfinished one, and their others."""
    plan, index = target.job.spec, target.task
    if plan.name != (reference if index is None else reference.rpartition(".")[0]):
        return target, []
    jobs = [
        job
        for job in queue.by_name.get(plan.name, {}).values()
        if job.spec.user == plan.user
        and job.accepted
        and not job.ended
        and (index is None or job.state_of(index))
    ]
    jobs.sort(key=lambda job: -job.id)
    return Target(jobs[0], index) if jobs else target, jobs[1:]


def has_name(queue: QueueState, name: str) -> bool:
    return _job(queue, name, Requester(None)) is not None


def _absence(queue: QueueState, reference: str, whole: str) -> Refusal:
    for each in (reference, whole):
        if was_removed(queue, each):
            return Refusal(f"there is no job {each} any more: it was removed", ErrorCode.NOT_FOUND)
    return unknown(reference)


def _job(queue: QueueState, reference: str, caller: Requester) -> Job | None:
    if _NUMBER.fullmatch(reference):
        job = history.find_job(queue, int(reference))
        return job if job and job.spec.user not in caller.hidden else None
    named = queue.by_name.get(reference, {}).values()
    for user in (caller.user, None):  # The caller's own come first.
        wanted = HistoryFilter(
            reference, user, hidden=caller.hidden, excluded=history.outdated(queue)
        )
        ids = queue.history.job_ids(wanted, 1, newest_first=True)
        ids += (
            job.id
            for job in named
            if user in (None, job.spec.user) and job.spec.user not in caller.hidden
        )
        if ids:
            return history.find_job(queue, max(ids))
    return None
