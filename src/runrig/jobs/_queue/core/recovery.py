"""Starting from the stored records."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

import msgspec

from runrig._errors import StartupError
from runrig.jobs._queue.core import attempts, history, lifecycle
from runrig.jobs._queue.core.job import Job, Run
from runrig.jobs._queue.core.records import Meta, Plan, Progress, Task, Use
from runrig.jobs._queue.core.state import META_KEY, Queue, Settings, progress_key

# Each start numbers its changes above those of all before it, which need not have been stored.
_CHANGES_PER_START = 2**32

_Record = TypeVar("_Record")


def recover(settings: Settings, records: Mapping[str, bytes], now: float) -> Queue:
    queue = Queue(settings, now)
    if META_KEY in records:
        queue.meta = _decoded(records, META_KEY, Meta)
        queue.meta.starts += 1
        queue.changes = queue.meta.starts * _CHANGES_PER_START
        queue.save_meta()
    jobs, tasks = [], defaultdict[int, dict[int, Task]](dict)
    for key, value in records.items():
        match key.split("/"):
            case ["plan", job_id]:
                progress = _decoded(records, progress_key(int(job_id)), Progress)
                jobs.append(Job(int(job_id), _decoded(records, key, Plan), progress, len(value)))
            case ["task", job_id, number]:
                tasks[int(job_id)][int(number)] = _decoded(records, key, Task)
            case ["usage", hour]:
                queue.usage.load(int(hour), _decoded(records, key, list[Use]))
    jobs.sort(key=lambda job: job.id)
    for job in jobs:
        job.accepted = True
        for index, task in sorted(tasks[job.id].items(), key=lambda item: item[1].change):
            _restore(queue, job, index, task)
        history.remember(queue, job)
    queue.ended = dict(sorted(queue.ended.items(), key=lambda i: i[1].progress.ended_at or 0))
    for job in jobs:
        history.link(queue, job)
    for job in jobs:
        lifecycle.advance(queue, job)
    return queue


def _restore(queue: Queue, job: Job, index: int, task: Task) -> None:
    if (old := job.state_of(index)) is None:
        raise StartupError(f"the job queue's records are damaged: job {job.id} has no task {index}")
    job.move(index, old, task.state)
    job.tasks[index] = task
    queue.ended_tasks += task.state not in history.LIVE
    if (attempt := task.attempts[-1]).outcome is None:
        attempts.track(queue, Run(job, index, attempt))
    if (attempt.peak_memory or 0) > (job.progress.peak_memory or 0):
        job.progress.peak_memory = attempt.peak_memory
    if task.rests_until:
        lifecycle.rest(queue, job, index, task.rests_until)


def _decoded(records: Mapping[str, bytes], key: str, record_type: type[_Record]) -> _Record:
    try:
        return msgspec.msgpack.decode(records.get(key, b""), type=record_type)
    except ValueError as error:
        raise StartupError(f"the job queue's record {key!r} is damaged: {error}") from None
