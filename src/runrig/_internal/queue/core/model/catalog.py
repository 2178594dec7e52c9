"""Entering jobs in the queue's tables, and taking them out again."""

from collections import Counter
from typing import TypeVar

import msgspec

from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.records import JobSpec
from runrig._internal.queue.core.model.state import (
    QueueState,
    progress_key,
    spec_key,
    task_key,
    totals_key,
)

_Key = TypeVar("_Key")


def add(queue: QueueState, job: Job) -> None:
    """Enter a job in all tables. It stores nothing."""
    spec = job.spec
    queue.jobs[job.id] = job
    queue.by_name.setdefault(spec.name, {})[job.id] = job
    queue.spec_bytes += job.size
    if spec.key:
        queue.by_key.setdefault((spec.user, spec.key), []).append(job)
    if job.progress.in_history:
        queue.overridden.add(job.id)
    queue.dependents.add(job)
    index_by_state(queue, job)


def index_by_state(queue: QueueState, job: Job) -> None:
    """Enter the job among the ended jobs or the unfinished, as it now is."""
    if job.ended:
        queue.ended[job.id] = job
    else:
        queue.unfinished[job.id] = job
        queue.roles[job.spec.role] += 1
        queue.role_rules.apply(job)
        for followed in job.spec.after_each:
            queue.dependents.followed[followed] += 1


def unindex_by_state(queue: QueueState, job: Job) -> None:
    """Undo `index_by_state`, ahead of a change that may end or reopen the job."""
    queue.ended.pop(job.id, None)
    if queue.unfinished.pop(job.id, None):
        decrement(queue.roles, job.spec.role)
        for followed in job.spec.after_each:
            decrement(queue.dependents.followed, followed)


def decrement(counts: Counter[_Key], key: _Key) -> None:
    """Lower a count, and drop it at zero."""
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


def respecify(queue: QueueState, job: Job, spec: JobSpec) -> None:
    """Give an indexed job another spec, and store that."""
    if spec != job.spec:
        unindex_by_state(queue, job)
        set_spec(queue, job, spec)
        index_by_state(queue, job)


def set_spec(queue: QueueState, job: Job, spec: JobSpec) -> None:
    """Give a job another spec, and store that. The job must be unindexed."""
    if spec.name != job.spec.name:
        _drop_name(queue, job)
        queue.by_name.setdefault(spec.name, {})[job.id] = job
    job.spec = spec
    save_spec(queue, job)


def _drop_name(queue: QueueState, job: Job) -> None:
    del queue.by_name[job.spec.name][job.id]
    if not queue.by_name[job.spec.name]:
        del queue.by_name[job.spec.name]


def save_spec(queue: QueueState, job: Job) -> None:
    """Store the job's spec, and count its size."""
    encoded = msgspec.Raw(msgspec.msgpack.encode(job.spec))
    queue.spec_bytes += len(encoded) - job.size
    job.size = len(encoded)
    queue.journal.put(spec_key(job.id), lambda: encoded)


def remove(queue: QueueState, job: Job) -> None:
    """Take a job out of memory and out of the store."""
    spec = job.spec
    unindex_by_state(queue, job)
    del queue.jobs[job.id]
    _drop_name(queue, job)
    if spec.key:
        queue.by_key[spec.user, spec.key].remove(job)
        if not queue.by_key[spec.user, spec.key]:
            del queue.by_key[spec.user, spec.key]
    queue.dependents.remove(job)
    queue.overridden.discard(job.id)
    queue.spec_bytes -= job.size
    queue.ended_tasks -= len(job.tasks)
    for index in job.tasks:
        queue.journal.delete(task_key(job.id, index))
    queue.journal.delete(spec_key(job.id))
    queue.journal.delete(progress_key(job.id))
    if spec.is_array:
        queue.journal.delete(totals_key(job.id))
