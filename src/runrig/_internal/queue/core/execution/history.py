"""Moving ended jobs and tasks to the history, and reading them back.

Memory and the store hold the same records, of which ended ones are bounded. What is beyond a bound
is first written to the history, and leaves the store only once that is done, and only if it has not
changed meanwhile. So a record may be in both, and then the store's counts.
"""

import functools
from collections.abc import Callable, Iterator
from itertools import islice

import msgspec
from msgspec.structs import replace

from runrig._internal.base.logs import Logger
from runrig._internal.jobs import agent_api
from runrig._internal.jobs.api import State
from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.queue.core.model import catalog, dependents
from runrig._internal.queue.core.model import history_rows as rows
from runrig._internal.queue.core.model.history_rows import HistoryRow, JobSummary
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.records import Attempt, JobSpec, Progress, Task
from runrig._internal.queue.core.model.state import QueueState, removed_key, task_key

_ROWS_AT_ONCE = 2000
_BYTES_AT_ONCE = 16 * 2**20
_RETRY_SECONDS = 5.0
_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.decode
_log = Logger(__name__)


# Reading


def find_job(queue: QueueState, job_id: int) -> Job | None:
    """Return a job from memory, or a copy from the history. `recall` makes a copy changeable."""
    if job_id in queue.jobs or job_id in queue.removed:
        return queue.jobs.get(job_id)
    spec = queue.history.value(job_id, rows.SPEC)
    progress = queue.history.value(job_id, rows.PROGRESS)
    if not (spec and progress):
        return None
    job = Job(job_id, _decode(spec, type=JobSpec), _decode(progress, type=Progress), len(spec))
    job.accepted = True
    return job


def is_on_record(queue: QueueState, job_id: int) -> bool:
    if job_id in queue.jobs or job_id in queue.removed:
        return job_id in queue.jobs
    return queue.history.value(job_id, rows.JOB) is not None


def removed_state(queue: QueueState, job_id: int) -> State | None:
    """Return the state that a job was in when it was removed, or None if it has not been."""
    if job_id in queue.removed:
        return queue.removed[job_id].state
    value = queue.history.value(job_id, rows.REMOVED)
    return _decode(value) if value else None


def find_task(queue: QueueState, job: Job, index: int) -> Task | None:
    """Return a task from memory, or a copy from the history. `recall_task` makes it changeable."""
    if index in job.tasks or not job.progress.tasks_in_history:
        return job.tasks.get(index)
    if not (value := queue.history.value(job.id, rows.TASK, str(index))):
        return None
    task, state = _decode(value, type=Task), job.state_of(index)
    if state and state != task.state:  # A retry has changed only the job's ranges.
        task.state, task.failures = state, 0
    return task


def find_attempt(queue: QueueState, job: Job, index: int, number: int) -> Attempt | None:
    if (task := find_task(queue, job, index)) is None:
        return None
    if attempt := next((each for each in task.attempts if each.number == number), None):
        return attempt
    value = queue.history.value(job.id, rows.ATTEMPT, f"{index}.{number}")
    return _decode(value, type=Attempt) if value else None


def changed_tasks(queue: QueueState, job: Job, cursor: int) -> Iterator[tuple[int, int]]:
    """Yield the latest change and the index of each task that only the history has, in order."""
    while job.progress.tasks_in_history and (
        page := queue.history.changed_tasks(job.id, cursor, _ROWS_AT_ONCE)
    ):
        yield from ((change, index) for change, index in page if index not in job.tasks)
        cursor = page[-1][0]


def find_dependents(queue: QueueState, job_id: int) -> list[Job]:
    """Return the jobs that still depend on this one, from memory and as copies from the history."""
    absent = (each for each in queue.history.dependents(job_id) if each not in queue.jobs)
    copies = filter(None, (find_job(queue, each) for each in absent))
    return [*queue.dependents.all_of(job_id), *copies]


def outdated(queue: QueueState) -> list[int]:
    """Return the jobs that a search of the history must leave out."""
    return [*queue.overridden, *queue.removed]


# Bringing back


def recall(queue: QueueState, job: Job) -> Job:
    """Bring a job back into memory, if it is not there."""
    if job.id not in queue.jobs:
        catalog.add(queue, job)
        catalog.save_spec(queue, job)
        queue.save_progress(job)
    return queue.jobs[job.id]


def recall_task(queue: QueueState, job: Job, index: int) -> Task | None:
    """Bring a task back into memory, where its job must be."""
    if index not in job.tasks and (task := find_task(queue, job, index)):
        queue.ended_tasks += task.state not in UNFINISHED
        queue.save_task(job, index, task)
    return job.tasks.get(index)


def recall_attempt(queue: QueueState, job: Job, index: int, number: int) -> Attempt | None:
    """Bring an attempt, with its task, back into memory."""
    task, attempt = recall_task(queue, job, index), find_attempt(queue, job, index, number)
    if task and attempt and attempt not in task.attempts:
        task.attempts.append(attempt)
        task.attempts.sort(key=lambda each: each.number)
    return attempt


# Moving


def note_attempts(queue: QueueState, job: Job, index: int) -> None:
    """Mark a task that has more attempts than its record keeps."""
    if len(job.tasks[index].attempts) > queue.settings.bounds.attempts:
        queue.archiving.long_tasks[job, index] = None


def begin_archiving(queue: QueueState) -> None:
    """Have the shell write the next rows, if any are due."""
    archiving = queue.archiving
    if archiving.once_written is not None or (_try_again, None) in queue.timers:
        return
    batch = _Batch(queue)
    batch.add_removals()
    batch.add_old_attempts()
    batch.add_old_jobs()
    batch.add_ended_tasks()
    if batch.rows:
        archiving.once_written = batch.once_written

        def write() -> None:
            queue.effects.history_rows = batch.rows

        queue.journal.then(write)  # The store must first say that the history has these jobs.


def end_archiving(queue: QueueState, failure: str | None) -> None:
    """Drop from memory what the history now has, or after a failure try again later."""
    archiving = queue.archiving
    actions, archiving.once_written = archiving.once_written or [], None
    if failure and failure != archiving.failure:
        _log.error("Ended jobs stay in memory until the history can be written: {}", failure)
    archiving.failure = failure
    if failure:
        queue.timers.set((_try_again, None), queue.now + _RETRY_SECONDS)
        return
    for action in actions:
        action()


def _try_again(queue: QueueState, _: None) -> None:
    """Do nothing. The tick that runs this timer begins the next write."""


class _Batch:
    """Rows for one write, and what is to be dropped from memory once they are safe."""

    def __init__(self, queue: QueueState) -> None:
        self._queue, self._bounds = queue, queue.settings.bounds
        self.rows: list[HistoryRow] = []
        self.once_written: list[Callable[[], None]] = []
        self._bytes = 0
        self._jobs: set[Job] = set()  # Those whose tasks it has.
        self._tasks = 0

    @property
    def _is_full(self) -> bool:
        return len(self.rows) >= _ROWS_AT_ONCE or self._bytes >= _BYTES_AT_ONCE

    def add_removals(self) -> None:
        """Add the removed jobs with their orders to agents, and the orders that are done."""
        queue = self._queue
        done, queue.archiving.orders_done = queue.archiving.orders_done, []
        self.rows += [row._replace(version=row.version + 1, value=None) for row in done]
        for job_id, removed in queue.removed.items():
            if self._is_full:
                return
            self._add(job_id, rows.REMOVED, "", removed.state)
            order = agent_api.JobToDelete(removed.key, job_id, tuple(removed.framework_ids))
            for agent_id in removed.agents:
                self._add(job_id, rows.ORDER, agent_id, order)
            self.once_written.append(functools.partial(_drop_removal, queue, job_id))

    def add_old_attempts(self) -> None:
        queue = self._queue
        for job, index in list(islice(queue.archiving.long_tasks, _ROWS_AT_ONCE)):
            task = job.tasks.get(index) if queue.jobs.get(job.id) is job else None
            if not task or not (old := _old_attempts(job, task, self._bounds.attempts)):
                del queue.archiving.long_tasks[job, index]
                continue
            for attempt in old:
                self._add(job.id, rows.ATTEMPT, f"{index}.{attempt.number}", attempt)
            written = list(map(replace, old))
            self.once_written.append(functools.partial(_drop_attempts, queue, job, index, written))

    def add_old_jobs(self) -> None:
        """Add the jobs that ended first, while there are too many or their specs are too large.

        A job stays for as long as an unfinished one follows it, and does not count.
        """
        queue, bounds, followed = self._queue, self._bounds, self._queue.dependents.followed
        count, size = len(queue.ended) - len(followed), queue.spec_bytes
        if count <= bounds.ended_jobs and size <= bounds.spec_bytes / 2:
            return
        for job in (each for each in queue.ended.values() if each.id not in followed):
            is_enough = count <= _lowered(bounds.ended_jobs) and size <= bounds.spec_bytes / 2
            if is_enough or self._is_full or self._add_tasks(job, _ROWS_AT_ONCE) < len(job.tasks):
                return
            self._add_job(job)
            count, size = count - 1, size - job.size

    def add_ended_tasks(self) -> None:
        """Add tasks of the largest jobs, so that one user's array leaves others' records alone."""
        queue, bound = self._queue, self._bounds.ended_tasks
        if queue.ended_tasks - self._tasks <= bound or self._is_full:
            return
        for job in sorted(queue.jobs.values(), key=lambda job: -len(job.tasks)):
            excess = queue.ended_tasks - self._tasks - _lowered(bound)
            if excess <= 0 or self._is_full:
                return
            if job not in self._jobs:
                self._add_tasks(job, min(excess, _ROWS_AT_ONCE))

    def _add_tasks(self, job: Job, most: int) -> int:
        ended = ((index, task) for index, task in job.tasks.items() if task.state not in UNFINISHED)
        changes = {}
        for index, task in islice(ended, most):
            self.rows.append(HistoryRow(job.id, rows.TASK, str(index), task.change, _encode(task)))
            changes[index] = task.change
        if changes:
            self._jobs.add(job)
            self._tasks += len(changes)
            self.once_written.append(functools.partial(_drop_tasks, self._queue, job, changes))
        return len(changes)

    def _add_job(self, job: Job) -> None:
        queue, spec, progress = self._queue, job.spec, job.progress
        progress.in_history = True
        progress.tasks_in_history |= bool(job.tasks)
        queue.overridden.add(job.id)
        queue.save_progress(job)
        sources = () if job.state == "succeeded" else dependents.sources_of(spec)
        summary = JobSummary(
            *(spec.name, spec.user, spec.role, job.state),
            *(progress.ended_at or 0, progress.kept_bytes),
            awaits=dependents.ids_of(progress.awaits, sources),
        )
        self._add(job.id, rows.SPEC, "", spec)
        self._add(job.id, rows.PROGRESS, "", job.stored_progress())
        self._add(job.id, rows.JOB, "", summary)
        self.once_written.insert(0, functools.partial(_drop_job, queue, job, job.revision))

    def _add(self, job_id: int, kind: int, item: str, record: object) -> None:
        value = _encode(record)
        self.rows.append(HistoryRow(job_id, kind, item, self._queue.next_change(), value))
        self._bytes += len(value)


def _lowered(bound: int) -> int:
    """Return how far below a bound to go. Records move in batches, since each costs a sync."""
    return bound - bound // 50


def _old_attempts(job: Job, task: Task, kept: int) -> list[Attempt]:
    """Return the attempts that can leave a task's record. Successes stay, since they count."""
    counted = job.counted_attempt(task)
    return [
        attempt
        for attempt in task.attempts[:-kept]
        if attempt is not counted and not _is_part_of_success(job, attempt)
    ]


def _is_part_of_success(job: Job, attempt: Attempt) -> bool:
    """With `until_rank`, that is also true of the other ranks' attempts, however they ended."""
    has_succeeded = attempt.outcome == "succeeded" and not job.spec.service
    return has_succeeded or attempt.number == job.progress.gang_attempt


def _drop_removal(queue: QueueState, job_id: int) -> None:
    del queue.removed[job_id]
    queue.deletions.is_due = True
    queue.journal.delete(removed_key(job_id))


def _drop_attempts(queue: QueueState, job: Job, index: int, written: list[Attempt]) -> None:
    if queue.jobs.get(job.id) is job and (task := job.tasks.get(index)):
        task.attempts = [
            attempt
            for attempt in task.attempts
            if attempt not in written or _is_part_of_success(job, attempt)
        ]
        queue.save_task(job, index, task)


def _drop_tasks(queue: QueueState, job: Job, changes: dict[int, int]) -> None:
    """Forget the tasks that have not changed since. Their states stay, in the job's index sets."""
    if queue.jobs.get(job.id) is not job:
        return
    for index, change in changes.items():
        if (task := job.tasks.get(index)) and task.change == change:
            del job.tasks[index]
            queue.ended_tasks -= 1
            queue.journal.delete(task_key(job.id, index))
    job.progress.tasks_in_history = True
    queue.save_progress(job)


def _drop_job(queue: QueueState, job: Job, revision: int) -> None:
    is_followed = job.id in queue.dependents.followed
    if queue.jobs.get(job.id) is job and job.revision == revision and not is_followed:
        catalog.remove(queue, job)
