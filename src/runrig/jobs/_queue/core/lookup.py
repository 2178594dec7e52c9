"""Finding the job or task that someone named."""

import re
from typing import NamedTuple

from runrig._errors import Refusal
from runrig.jobs._queue.core.job import Job
from runrig.jobs._queue.core.state import Queue

_NUMBER = re.compile(r"[0-9]{1,18}")


class Caller(NamedTuple):
    user: str | None
    is_operator: bool = False
    hidden: frozenset[str] = frozenset()  # Users whose jobs the ACLs keep from this one.


class Target(NamedTuple):
    job: Job
    task: int | None = None


def find(queue: Queue, reference: str, caller: Caller) -> Target:
    if job := _job(queue, reference, caller):
        return Target(job)
    whole, _, index = reference.rpartition(".")
    if not (_NUMBER.fullmatch(index) and (job := _job(queue, whole, caller))):
        raise unknown(reference)
    if job.state_of(int(index)) is None:
        edges = job.all_indexes().edges
        raise Refusal(
            f"job {job.id} has no task {index}; its indexes are from {edges[0]} to {edges[-1] - 1}",
            404,
        )
    return Target(job, int(index))


def find_own(queue: Queue, reference: str, caller: Caller) -> Target:
    target = find(queue, reference, caller)
    if not (caller.is_operator or caller.user == target.job.plan.user):
        owner = target.job.plan.user
        raise Refusal(
            f"job {target.job.id} belongs to {owner!r}; only they or an operator can change it", 403
        )
    return target


def unknown(reference: str) -> Refusal:
    return Refusal(f"there is no job {reference[:200]!r}", 404)


def _job(queue: Queue, reference: str, caller: Caller) -> Job | None:
    if _NUMBER.fullmatch(reference):
        found = [job] if (job := queue.jobs.get(int(reference))) else []
    else:
        found = list(queue.by_name.get(reference, {}).values())
    visible = (job for job in found if job.plan.user not in caller.hidden)
    return max(visible, key=lambda job: (job.plan.user == caller.user, job.id), default=None)
