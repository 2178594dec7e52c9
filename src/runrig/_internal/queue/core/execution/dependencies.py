"""What a job's dependencies allow, as things stand. Nothing here changes a job.

There are two kinds. A job as a whole *awaits* the jobs and tasks that `after`, `after_any`,
`after_fail` and `results_of` name, and each leaves `Progress.awaits` for good once it is met. With
`after_each` it *follows* a job: each of its tasks waits for that job's task of the same index. That
is not stored, but worked out from the two jobs' index sets, so it needs no record for each task.

A task is skipped for as long as it has an `Obstacle`. `lifecycle.py` acts on all this.
"""

from typing import Literal, NamedTuple

from runrig._internal.jobs.api import State
from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.queue.core.execution import history
from runrig._internal.queue.core.model import dependents
from runrig._internal.queue.core.model.index_set import IndexSet, union
from runrig._internal.queue.core.model.job import UNSUCCESSFUL, Job
from runrig._internal.queue.core.model.records import JobSpec, Reference
from runrig._internal.queue.core.model.state import QueueState

Need = Literal["succeed", "fail", "end"]


class Obstacle(NamedTuple):
    """A job or a task that has ended otherwise than another needs, or that has been removed."""

    job_id: int
    task: int | None
    job: Job | None = None  # None, as is its state, if it is no longer on record.
    state: State | None = None

    @property
    def subject(self) -> str:
        if self.task is None:
            return f"job {self.job_id}"
        return f"task {self.job_id}.{self.task}"

    @property
    def cause(self) -> str:
        if self.job is None:
            return f"job {self.job_id} is no longer on record"
        verb = self.state if self.state in ("succeeded", "failed") else f"was {self.state}"
        return f"{self.subject} ({self.job.spec.name}) {verb}"


def awaited_by(spec: JobSpec) -> list[Reference]:
    """Return what a new job awaits."""
    named = (*spec.after, *spec.results_of, *spec.after_any, *spec.after_fail, *spec.replaces)
    return list(dict.fromkeys(named))


def need_of(spec: JobSpec, reference: Reference) -> Need:
    """Return what an awaited job or task must do. `results_of` alone asks for success."""
    if reference in spec.after:
        return "succeed"
    if reference in spec.after_fail:
        return "fail"
    is_source = reference in spec.results_of and reference not in spec.after_any
    return "succeed" if is_source else "end"


# The job as a whole


def is_unfinished(queue: QueueState, reference: Reference) -> bool:
    job_id, index = dependents.split(reference)
    job = queue.jobs.get(job_id)
    return job is not None and _state(job, index) in UNFINISHED


def obstacle_in(queue: QueueState, job: Job, reference: Reference) -> Obstacle | None:
    """Return an awaited job or task as an obstacle, if it is one."""
    if is_unfinished(queue, reference) or (need := need_of(job.spec, reference)) == "end":
        return None
    job_id, index = dependents.split(reference)
    wanted = "succeeded" if need == "succeed" else "failed"
    if awaited := history.find_job(queue, job_id):
        state = _state(awaited, index)
        return None if state == wanted else Obstacle(job_id, index, awaited, state)
    # Of a removed job only the state of the whole is known, and only success is every task's.
    is_known = index is None or wanted == "succeeded"
    is_met = is_known and history.removed_state(queue, job_id) == wanted
    return None if is_met else Obstacle(job_id, index)


def obstacle_to_all(queue: QueueState, job: Job) -> Obstacle | None:
    """Return what keeps every task of a job from running, if anything does."""
    for job_id in dependents.sources_of(job.spec):
        if not history.is_on_record(queue, job_id):
            return Obstacle(job_id, None)
    return next(filter(None, (obstacle_in(queue, job, each) for each in job.progress.awaits)), None)


def _state(job: Job, index: int | None) -> State | None:
    return job.state if index is None else job.state_of(index)


# Task by task


def followed_states(queue: QueueState, job: Job, index: int) -> set[State | None]:
    """Return the states of the tasks that a task of an unfinished job follows."""
    return {queue.jobs[each].state_of(index) for each in job.spec.after_each}


def cleared(queue: QueueState, job: Job) -> IndexSet:
    """Return an unfinished follower's waiting tasks that follow only tasks which have succeeded."""
    found = job.indexes["waiting"]
    for each in job.spec.after_each:
        found &= queue.jobs[each].indexes["succeeded"]
    return found


def obstructed(queue: QueueState, job: Job, among: IndexSet) -> IndexSet:
    """Return those of these tasks that follow a task which has ended without success."""
    followed = filter(None, (history.find_job(queue, each) for each in job.spec.after_each))
    ends = (each.indexes[state] for each in followed for state in UNSUCCESSFUL)
    return among & union(span for indexes in ends for span in indexes.spans())


def runnable(queue: QueueState, job: Job, among: IndexSet) -> IndexSet:
    """Return those of these tasks that have no obstacle of either kind."""
    if not among or obstacle_to_all(queue, job):
        return IndexSet()
    return among - obstructed(queue, job, among)


def obstacle_to(queue: QueueState, job: Job, index: int) -> Obstacle | None:
    """Return what keeps one task from running, if anything does."""
    if obstacle := obstacle_to_all(queue, job):
        return obstacle
    return _among_followed([history.find_job(queue, each) for each in job.spec.after_each], index)


def retryable_readers(queue: QueueState, job_id: int) -> list[Job]:
    """Return the jobs that ended without success, and would read this one's results in a retry."""
    return [
        job
        for job in history.find_dependents(queue, job_id)
        if job.state in UNSUCCESSFUL and job_id in dependents.sources_of(job.spec)
    ]


def skip_cause(queue: QueueState, job: Job, index: int) -> str | None:
    """Return why a task was skipped, if that was for a task that it follows.

    It says less where it would have to read the history, since a listing asks for many tasks.
    """
    followed = job.spec.after_each
    if obstacle := _among_followed([queue.jobs.get(each) for each in followed], index):
        return obstacle.cause
    if job.progress.awaits and job.progress.failure:
        return None
    absent = [f"{each}.{index}" for each in followed if each not in queue.jobs]
    return f"task {' or '.join(absent)} did not succeed" if absent else None


def _among_followed(followed: list[Job | None], index: int) -> Obstacle | None:
    for job in filter(None, followed):
        if (state := job.state_of(index)) in UNSUCCESSFUL:
            return Obstacle(job.id, index if job.spec.is_array else None, job, state)
    return None
