"""Finding the job or task that someone named."""

import re
from typing import NamedTuple

from runrig._internal.auth.acls import Users
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.queue.core.execution import history
from runrig._internal.queue.core.model.history_rows import HistoryFilter
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.state import QueueState

_NUMBER = re.compile(r"[0-9]{1,18}")


class Requester(NamedTuple):
    """The user who sent a request, and what the master says of their rights."""

    user: str | None
    is_operator: bool = False
    hidden: Users = Users()  # Whose jobs the ACLs keep from this one altogether.
    private: Users = Users()  # Of whose jobs this one sees at most the outline.
    task: str | None = None  # The id of the attempt from within which they say that they call.

    def sees_details(self, owner: str) -> bool:
        return owner not in self.private and owner not in self.hidden


class Target(NamedTuple):
    """A whole job, or one of its tasks."""

    job: Job
    task: int | None = None

    def __str__(self) -> str:
        return f"job {self.job.id}" if self.task is None else f"task {self.job.id}.{self.task}"


def find(queue: QueueState, reference: str, requester: Requester) -> Target:
    """Return what `JOB` or `JOB.INDEX` names, or refuse.

    JOB is an id, or the name of one of the requester's own jobs. Only for an operator who has none
    of that name does it mean another's.
    """
    if job := _job(queue, reference, requester):
        return Target(job)
    whole, index = split_index(reference)
    if index is None or not (job := _job(queue, whole, requester)):
        raise _absence(queue, reference, whole, requester)
    if job.state_of(index) is None:
        edges = job.all_indexes().edges
        raise Refusal(
            f"job {job.id} has no task {index}; its indexes are from {edges[0]} to {edges[-1] - 1}",
            ErrorCode.NOT_FOUND,
        )
    return Target(job, index)


def split_index(reference: str) -> tuple[str, int | None]:
    """Return JOB and INDEX of `JOB.INDEX`, or else all of it and None."""
    whole, dot, index = reference.rpartition(".")
    return (whole, int(index)) if dot and _NUMBER.fullmatch(index) else (reference, None)


def find_own(queue: QueueState, reference: str, requester: Requester) -> Target:
    """As `find`, but refuse a job that the requester may not change."""
    target = find(queue, reference, requester)
    if not (requester.is_operator or requester.user == target.job.spec.user):
        owner = target.job.spec.user
        raise Refusal(
            f"job {target.job.id} belongs to {owner!r}; only they or an operator can change it",
            ErrorCode.FORBIDDEN,
        )
    return target


def find_in_full(queue: QueueState, reference: str, requester: Requester) -> Target:
    """As `find`, but refuse a job of which the requester sees only the outline."""
    target = find(queue, reference, requester)
    if not requester.sees_details(owner := target.job.spec.user):
        raise Refusal(
            f"job {target.job.id} belongs to {owner!r}, and you may only see it in the queue",
            ErrorCode.FORBIDDEN,
        )
    return target


def unknown(reference: str) -> Refusal:
    """Return the refusal for a job that does not exist, or is hidden."""
    return Refusal(f"there is no job {reference[:200]!r}", ErrorCode.NOT_FOUND)


def was_removed(queue: QueueState, reference: str) -> bool:
    return bool(_NUMBER.fullmatch(reference) and history.removed_state(queue, int(reference)))


def prefer_unfinished(
    queue: QueueState, target: Target, reference: str
) -> tuple[Target, list[Job]]:
    """For a job that was found by name, return its owner's newest unfinished one, and the rest."""
    spec, index = target.job.spec, target.task
    if spec.name != (reference if index is None else reference.rpartition(".")[0]):
        return target, []
    jobs = [
        job
        for job in queue.by_name.get(spec.name, {}).values()
        if job.spec.user == spec.user
        and job.accepted
        and not job.ended
        and (index is None or job.state_of(index))
    ]
    jobs.sort(key=lambda job: -job.id)
    return Target(jobs[0], index) if jobs else target, jobs[1:]


def has_name(queue: QueueState, name: str, requester: Requester) -> bool:
    return _job(queue, name, requester) is not None


def hidden_in_history(queue: QueueState, requester: Requester) -> list[str]:
    """Return the users whose jobs a search of the history must leave out."""
    hidden = requester.hidden
    return [user for user in queue.history.users() if user in hidden] if hidden else []


def _absence(queue: QueueState, reference: str, whole: str, requester: Requester) -> Refusal:
    """Return the refusal of a reference that names nothing. `whole` is it without an index."""
    for each in (reference, whole):
        if was_removed(queue, each):
            return Refusal(f"there is no job {each} any more: it was removed", ErrorCode.NOT_FOUND)
        named = reversed(queue.by_name.get(each, {}).values())
        if job := next((job for job in named if job.spec.user not in requester.hidden), None):
            return Refusal(
                f"there is no job {reference[:200]!r} of yours; another user's job goes by its id,"
                f" such as {job.id}, of {job.spec.user!r}",
                ErrorCode.NOT_FOUND,
            )
    return unknown(reference)


def _job(queue: QueueState, reference: str, requester: Requester) -> Job | None:
    """Return the job with that id, or else the newest that the name can mean."""
    if _NUMBER.fullmatch(reference):
        job = history.find_job(queue, int(reference))
        return job if job and job.spec.user not in requester.hidden else None
    own = _newest(queue, reference, requester.user, requester) if requester.user else None
    return own or (_newest(queue, reference, None, requester) if requester.is_operator else None)


def _newest(queue: QueueState, name: str, owner: str | None, requester: Requester) -> Job | None:
    """Return the newest job of that name that is not hidden: `owner`'s, or with None anyone's."""
    if owner is not None and owner in requester.hidden:
        return None
    hidden = hidden_in_history(queue, requester) if owner is None else ()
    wanted = HistoryFilter(name, owner, hidden=hidden, excluded=history.outdated(queue))
    ids = queue.history.job_ids(wanted, 1, newest_first=True)
    ids += (
        job.id
        for job in queue.by_name.get(name, {}).values()
        if owner in (None, job.spec.user) and job.spec.user not in requester.hidden
    )
    return history.find_job(queue, max(ids)) if ids else None
