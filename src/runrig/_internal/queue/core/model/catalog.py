"""Entering jobs in the queue's tables, and taking them out again."""

from collections import Counter
from typing import TypeVar

import msgspec

from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.state import (
    QueueState,
    progress_key,
    spec_key,
    tally_key,
    task_key,
)

_Key = TypeVar("_Key")
LIVE = ("waiting", "running")


def add(queue: QueueState, job: Job) -> None:
    plan = job.spec
    queue.jobs[job.id] = job
    queue.by_name.setdefault(plan.name, {})[job.id] = job
    queue.spec_bytes += job.size
    if plan.key:
        queue.by_key.setdefault((plan.user, plan.key), []).append(job)
    if job.progress.in_history:
        queue.overridden.add(job.id)
    for awaited in job.progress.awaits:
        queue.dependents.setdefault(awaited, {})[job] = None
    file(queue, job)


def unlink(queue: QueueState, job: Job, awaited: int) -> None:
    del queue.dependents[awaited][job]
    if not queue.dependents[awaited]:
        del queue.dependents[awaited]


def file(queue: QueueState, job: Job) -> None:
    """Among the ended jobs or the unfinished, as it now is."""
    if job.ended:
        queue.ended[job.id] = job
    else:
        queue.unfinished[job.id] = job
        queue.roles[job.spec.role] += 1


def unfile(queue: QueueState, job: Job) -> None:
    queue.ended.pop(job.id, None)
    if queue.unfinished.pop(job.id, None):
        release(queue.roles, job.spec.role)


def release(counts: Counter[_Key], key: _Key) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


def save_spec(queue: QueueState, job: Job) -> None:
    encoded = msgspec.Raw(msgspec.msgpack.encode(job.spec))
    queue.spec_bytes += len(encoded) - job.size
    job.size = len(encoded)
    queue.journal.put(spec_key(job.id), lambda: encoded)


def remove(queue: QueueState, job: Job) -> None:
    """From memory and from the store."""
    plan = job.spec
    unfile(queue, job)
    del queue.jobs[job.id], queue.by_name[plan.name][job.id]
    if not queue.by_name[plan.name]:
        del queue.by_name[plan.name]
    if plan.key:
        queue.by_key[plan.user, plan.key].remove(job)
        if not queue.by_key[plan.user, plan.key]:
            del queue.by_key[plan.user, plan.key]
    for awaited in job.progress.awaits:
        unlink(queue, job, awaited)
    queue.overridden.discard(job.id)
    queue.spec_bytes -= job.size
    queue.ended_tasks -= len(job.tasks)
    for index in job.tasks:
        queue.journal.delete(task_key(job.id, index))
    queue.journal.delete(spec_key(job.id))
    queue.journal.delete(progress_key(job.id))
    if plan.is_array:
        queue.journal.delete(tally_key(job.id))
