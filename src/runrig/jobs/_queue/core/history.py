"""Remembering jobs, and forgetting the oldest."""

from collections import Counter
from typing import TypeVar

import msgspec

from runrig.jobs._queue.core.job import Job
from runrig.jobs._queue.core.state import Queue, plan_key, progress_key, task_key

_Key = TypeVar("_Key")
LIVE = ("waiting", "running")


def remember(queue: Queue, job: Job) -> None:
    plan = job.plan
    queue.jobs[job.id] = job
    queue.by_name.setdefault(plan.name, {})[job.id] = job
    queue.plan_bytes += job.size
    if plan.key:
        queue.by_key.setdefault((plan.user, plan.key), []).append(job)
    file(queue, job)


def link(queue: Queue, job: Job) -> None:
    """To the jobs that it awaits, once those are remembered."""
    for awaited in job.progress.awaits:
        if awaited in queue.jobs:
            queue.jobs[awaited].dependents[job] = None


def file(queue: Queue, job: Job) -> None:
    """Among the ended jobs or the unfinished, as it now is."""
    if job.ended:
        queue.ended[job.id] = job
    else:
        queue.unfinished[job.id] = job
        queue.roles[job.plan.role] += 1


def unfile(queue: Queue, job: Job) -> None:
    queue.ended.pop(job.id, None)
    if queue.unfinished.pop(job.id, None):
        release(queue.roles, job.plan.role)


def release(counts: Counter[_Key], key: _Key) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


def save_plan(queue: Queue, job: Job) -> None:
    encoded = msgspec.Raw(msgspec.msgpack.encode(job.plan))
    queue.plan_bytes += len(encoded) - job.size
    job.size = len(encoded)
    queue.journal.put(plan_key(job.id), lambda: encoded)


def forget(queue: Queue, job: Job) -> None:
    plan = job.plan
    unfile(queue, job)
    del queue.jobs[job.id], queue.by_name[plan.name][job.id]
    if not queue.by_name[plan.name]:
        del queue.by_name[plan.name]
    if plan.key:
        queue.by_key[plan.user, plan.key].remove(job)
        if not queue.by_key[plan.user, plan.key]:
            del queue.by_key[plan.user, plan.key]
    for awaited in job.progress.awaits:
        if awaited in queue.jobs:
            queue.jobs[awaited].dependents.pop(job, None)
    queue.plan_bytes -= job.size
    queue.ended_tasks -= len(job.tasks)
    for index in job.tasks:
        queue.journal.delete(task_key(job.id, index))
    queue.journal.delete(plan_key(job.id))
    queue.journal.delete(progress_key(job.id))


def trim(queue: Queue) -> None:
    bounds = queue.settings.bounds
    queue.lanes.forget_idle_users()
    while len(queue.ended) > bounds.ended_jobs or (
        len(queue.ended) > 1 and queue.plan_bytes > bounds.plan_bytes / 2
    ):
        forget(queue, next(iter(queue.ended.values())))
    if queue.ended_tasks > bounds.ended_tasks:
        keep = bounds.ended_tasks * 49 // 50  # In batches, since each job's ranges are rewritten.
        for failures_too in (False, True):
            for job in (*queue.ended.values(), *queue.unfinished.values()):
                if queue.ended_tasks > keep:
                    _drop_details(queue, job, queue.ended_tasks - keep, failures_too)


def _drop_details(queue: Queue, job: Job, most: int, failures_too: bool) -> None:
    """The tasks' states stay, in the job's ranges."""
    dropped = [
        index
        for index, task in job.tasks.items()
        if task.state == "succeeded" or (failures_too and task.state not in LIVE)
    ][:most]
    for index in dropped:
        attempts = job.tasks.pop(index).attempts[-1].number
        job.progress.forgotten_attempts = max(job.progress.forgotten_attempts, attempts)
        queue.journal.delete(task_key(job.id, index))
    if dropped:
        queue.ended_tasks -= len(dropped)
        queue.save_progress(job)
