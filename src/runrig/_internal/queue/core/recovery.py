"""Building the queue's state from its stored records, of any format."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

import msgspec

from runrig._internal.base.errors import StartupError
from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.queue.core.execution import (
    attempts,
    history,
    lifecycle,
    notifications,
    outputs,
)
from runrig._internal.queue.core.model import catalog
from runrig._internal.queue.core.model.history_rows import JOB, HistoryReader
from runrig._internal.queue.core.model.job import Job, Run
from runrig._internal.queue.core.model.outbox import Notification
from runrig._internal.queue.core.model.records import (
    ArrayTotals,
    JobSpec,
    Meta,
    Progress,
    RemovedJob,
    Task,
)
from runrig._internal.queue.core.model.state import (
    META_KEY,
    QueueSettings,
    QueueState,
    progress_key,
    totals_key,
)

# Each start numbers its changes above those of all before it, which need not have been stored.
_CHANGES_PER_START = 2**32

_Record = TypeVar("_Record")


def recover(
    settings: QueueSettings, records: Mapping[str, bytes], now: float, reader: HistoryReader
) -> QueueState:
    """Return the state that the records describe. Raise StartupError if one is damaged."""
    queue = QueueState(settings, now, reader)
    if META_KEY in records:
        queue.meta = _decoded(records, META_KEY, Meta)
        queue.meta.starts += 1
        queue.changes = queue.meta.starts * _CHANGES_PER_START
        queue.save_meta()
    queue.meta.task_key = settings.task_key
    # After a restore, the history can be newer than the store.
    last_in_history = reader.last_job()
    queue.meta.next_job = max(queue.meta.next_job, last_in_history + 1)
    jobs, tasks = [], defaultdict[int, dict[int, Task]](dict)
    undelivered = []
    for key, value in records.items():
        match key.split("/"):
            case ["plan", job_id]:
                progress = _progress(records, int(job_id))
                jobs.append(Job(int(job_id), _decoded(records, key, JobSpec), progress, len(value)))
            case ["task", job_id, number]:
                tasks[int(job_id)][int(number)] = _decoded(records, key, Task)
            case ["holder", agent_id]:
                queue.holders.add(agent_id)
            case ["removed", job_id]:
                queue.removed[int(job_id)] = _decoded(records, key, RemovedJob)
            case ["notification", _]:
                undelivered.append(_decoded(records, key, Notification))
            case ["usage", _]:  # Of an earlier release. The master has carried it over.
                queue.journal.delete(key)
    notifications.restore(queue, undelivered)
    jobs.sort(key=lambda job: job.id)
    for job in jobs:
        job.accepted = True
        for index, task in sorted(tasks[job.id].items(), key=lambda item: item[1].change):
            _restore(queue, job, index, task)
        attempts.resume_gang(queue, job)
        _find_old_sandboxes(queue, job)
        if job.id <= last_in_history and reader.value(job.id, JOB):
            job.progress.in_history = True
        catalog.add(queue, job)
    queue.ended = dict(sorted(queue.ended.items(), key=lambda i: i[1].progress.ended_at or 0))
    for job in jobs:
        lifecycle.advance(queue, job)
    return queue


def _progress(records: Mapping[str, bytes], job_id: int) -> Progress:
    progress = _decoded(records, progress_key(job_id), Progress)
    if totals_key(job_id) in records:
        totals = _decoded(records, totals_key(job_id), ArrayTotals)
        progress.kept_bytes, progress.killed_processes = totals.kept_bytes, totals.killed_processes
    return progress


def _restore(queue: QueueState, job: Job, index: int, task: Task) -> None:
    """Put a stored task in its job. Its state overrides the job's index sets."""
    if (old := job.state_of(index)) is None:
        raise StartupError(f"the job queue's records are damaged: job {job.id} has no task {index}")
    job.move(index, old, task.state)
    job.tasks[index] = task
    history.note_attempts(queue, job, index)
    queue.ended_tasks += task.state not in UNFINISHED
    if (attempt := task.attempts[-1]).outcome is None:
        attempts.track(queue, Run(job, index, attempt))
    if (attempt.peak_memory or 0) > (job.progress.peak_memory or 0):
        job.progress.peak_memory = attempt.peak_memory
    if task.backoff_until:
        lifecycle.back_off(queue, job, index, task.backoff_until)


def _find_old_sandboxes(queue: QueueState, job: Job) -> None:
    """Work out which agents have the output of a job's attempts of format 1.

    That format kept no list of them, and dropped some of the records that said.
    """
    progress = job.progress
    if progress.framework_ids:
        return
    runs = [
        Run(job, index, attempt)
        for index, task in job.tasks.items()
        for attempt in task.attempts
        if not attempt.in_job_directory
    ]
    if runs or progress.forgotten_attempts:
        ids = {queue.meta.framework_id, *(run.attempt.framework_id for run in runs)}
        progress.framework_ids = sorted(ids)
        has_gaps = any(task.attempts[0].number > 1 for task in job.tasks.values())
        progress.many_holders = has_gaps or bool(progress.forgotten_attempts)
        queue.save_progress(job)
    for run in runs:
        outputs.note_holder(queue, run)


def _decoded(records: Mapping[str, bytes], key: str, record_type: type[_Record]) -> _Record:
    try:
        return msgspec.msgpack.decode(records.get(key, b""), type=record_type)
    except ValueError as error:
        raise StartupError(f"the job queue's record {key!r} is damaged: {error}") from None
