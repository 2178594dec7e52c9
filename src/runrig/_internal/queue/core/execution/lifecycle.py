"""Moving tasks between states, and what follows for their job and its dependents.

After any change to a job, call `advance`. It releases or skips the job as its dependencies end,
puts it in its scheduling class, and ends it with its last task.
"""

from collections import deque

from runrig._internal.base.logs import Logger
from runrig._internal.jobs.api import State
from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.queue.core.execution import history
from runrig._internal.queue.core.model import catalog
from runrig._internal.queue.core.model.index_set import IndexSet
from runrig._internal.queue.core.model.job import UNSUCCESSFUL, Job, Run
from runrig._internal.queue.core.model.records import Failure, StopReason
from runrig._internal.queue.core.model.state import QueueState
from runrig.wire import mesos
from runrig.wire.scheduler import Call

_log = Logger(__name__)


def set_state(queue: QueueState, job: Job, index: int, state: State) -> None:
    """Move one task to a state, which ends any back-off."""
    if (task := job.tasks.get(index)) is None:
        old = job.state_of(index)
        assert old
        job.move(index, old, state)
        queue.save_progress(job)
        return
    job.move(index, task.state, state)
    queue.ended_tasks += (task.state in UNFINISHED) - (state in UNFINISHED)
    task.state = state
    if task.backoff_until:
        task.backoff_until = None
        job.backing_off.discard(index)
        queue.timers.cancel((_end_backoff, (job, index)))
    queue.save_task(job, index, task)


def set_states(queue: QueueState, job: Job, old: tuple[State, ...], new: State) -> None:
    """Move all of a job's tasks that are in some states to another."""
    for index in [index for index, task in job.tasks.items() if task.state in old]:
        set_state(queue, job, index, new)
    job.indexes[new] = job.all_indexes((*old, new))
    job.indexes |= {state: IndexSet() for state in old}
    queue.save_progress(job)


def back_off(queue: QueueState, job: Job, index: int, until: float) -> None:
    """Keep a waiting task from starting until a time."""
    job.tasks[index].backoff_until = until
    job.backing_off.add(index)
    queue.timers.set((_end_backoff, (job, index)), until)


def _end_backoff(queue: QueueState, task: tuple[Job, int]) -> None:
    job, index = task
    job.backing_off.discard(index)
    job.tasks[index].backoff_until = None
    advance(queue, job)


def _watch_begin(queue: QueueState, job: Job, begin_at: float) -> None:
    if job.is_early and not job.ended:
        queue.timers.set((advance, job), begin_at)
    else:
        queue.timers.cancel((advance, job))


def advance(queue: QueueState, first: Job) -> None:
    """Bring a job, and all that depend on it, up to date after a change."""
    pending = deque([first])
    while pending:
        job = pending.popleft()
        if job.id not in queue.unfinished:
            continue
        if job.spec.begin_at is not None:
            job.is_early = queue.now < job.spec.begin_at
        if job.progress.awaits and job.accepted and not job.ended:
            pending += _look_at_awaited(queue, job)
        if job.spec.begin_at is not None:
            _watch_begin(queue, job, job.spec.begin_at)
        queue.exclusions.update(job)
        queue.pending.update(job, queue.now)
        queue.digest_lookups.update(job)
        if job.ended:
            _end(queue, job)
            pending += queue.dependents.get(job.id, ())


def _look_at_awaited(queue: QueueState, job: Job) -> list[Job]:
    """Drop the dependencies that are met, or skip the job for one that never will be.

    A service first cancels those that it replaces. Return those of them that have thereby ended.
    """
    replaced = []
    for awaited_id in list(job.progress.awaits):
        awaited = queue.jobs.get(awaited_id)
        if awaited and not awaited.ended:
            is_replaced = awaited_id in job.spec.replaces and not job.is_deferred
            if is_replaced and cancel(queue, awaited, None, None):
                replaced.append(awaited)
        elif obstacle := _obstacle(queue, job, awaited_id):
            job.progress.failure = Failure(None, obstacle)
            set_states(queue, job, ("waiting",), "skipped")
            break
        else:
            job.progress.awaits.remove(awaited_id)
            catalog.drop_dependency(queue, job, awaited_id)
            queue.save_progress(job)
    return [each for each in replaced if each.ended]


def _obstacle(queue: QueueState, job: Job, awaited_id: int) -> str | None:
    """Return what became of a job whose success this one needs, if it has ended without that."""
    if awaited_id not in job.spec.after:
        return None
    if (awaited := history.find_job(queue, awaited_id)) is None:
        succeeded = history.removed_state(queue, awaited_id) == "succeeded"
        return None if succeeded else f"job {awaited_id} is no longer on record"
    if awaited.state not in UNSUCCESSFUL:
        return None
    verb = "failed" if awaited.state == "failed" else f"was {awaited.state}"
    return f"job {awaited.id} ({awaited.spec.name}) {verb}"


def failed_dependency(queue: QueueState, job: Job) -> int | None:
    """Return the id of a job whose success this one needs, and that has ended without it."""
    return next((each for each in job.progress.awaits if _obstacle(queue, job, each)), None)


def revive_dependents(queue: QueueState, first: Job) -> list[Job]:
    """Requeue and return the jobs that were skipped for one which may now succeed.

    `advance` must follow for each.
    """
    revived, pending = [], deque(history.recall_dependents(queue, first))
    while pending:
        job = pending.popleft()
        if job.indexes["skipped"] and not failed_dependency(queue, job):
            catalog.unindex_by_state(queue, job)
            set_states(queue, job, ("skipped",), "waiting")
            job.progress.failure = job.progress.ended_at = None
            catalog.index_by_state(queue, job)
            revived.append(job)
            pending += history.recall_dependents(queue, job)
    return revived


def _end(queue: QueueState, job: Job) -> None:
    catalog.unindex_by_state(queue, job)
    catalog.index_by_state(queue, job)
    job.progress.ended_at = queue.now
    queue.save_progress(job)
    _log.info("Job {job_id} has ended: {}", job.state, job_id=job.id)


def cancel(queue: QueueState, job: Job, index: int | None, grace: float | None) -> bool:
    """Cancel one task, or all, and return whether any was waiting. `advance` must follow."""
    whole = index is None or bool(job.spec.shape.nodes)
    running = list(job.indexes["running"]) if index is None else job.group(index)
    for each in running:
        if job.state_of(each) == "running":
            stop(queue, Run(job, each, job.tasks[each].attempts[-1]), "cancelled", grace)
    if whole and job.indexes["waiting"]:
        set_states(queue, job, ("waiting",), "cancelled")
    elif index is not None and job.state_of(index) == "waiting":
        set_state(queue, job, index, "cancelled")
    else:
        return False
    return True


def stop(queue: QueueState, run: Run, reason: StopReason, grace: float | None = None) -> None:
    """Record why an attempt is to stop, and kill it once that is stored."""
    attempt = run.attempt
    if attempt.stop == reason and grace is None:
        return
    if attempt.stop is None or reason == "cancelled":
        attempt.stop = reason
        queue.save_task(run.job, run.rank, run.job.tasks[run.rank])
    if attempt.outcome is None:
        kill(queue, run.task_id, attempt.agent_id, grace)


def kill(queue: QueueState, task_id: str, agent_id: str, grace: float | None = None) -> None:
    """Send KILL, once all changes so far are stored."""
    policy = None if grace is None else mesos.KillPolicy(mesos.DurationInfo(round(grace * 1e9)))
    order = Call.Kill(mesos.TaskID(task_id), mesos.AgentID(agent_id), policy)
    queue.send_once_stored(Call(type="KILL", kill=order))
