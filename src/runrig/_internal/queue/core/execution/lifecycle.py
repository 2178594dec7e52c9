"""Moving tasks between states, and what follows for their job and its dependents.

After any change to a job, call `advance`. It puts the job in its scheduling class, ends it with its
last task, and releases or skips what waits for it, as `dependencies.py` says. After a change to
tasks that had ended, call `reopen`.
"""

from collections import deque
from collections.abc import Iterator

from runrig._internal.base.logs import Logger
from runrig._internal.jobs.api import State
from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.queue.core.execution import dependencies, history, notifications
from runrig._internal.queue.core.model import catalog
from runrig._internal.queue.core.model.index_set import IndexSet, union
from runrig._internal.queue.core.model.job import UNSUCCESSFUL, Job, Run
from runrig._internal.queue.core.model.records import Failure, Reference, StopReason
from runrig._internal.queue.core.model.state import QueueState
from runrig.wire import mesos
from runrig.wire.scheduler import Call

_log = Logger(__name__)


def set_state(queue: QueueState, job: Job, index: int, state: State) -> None:
    """Move one task to a state, which ends any back-off."""
    if state not in UNFINISHED:
        _note_end(queue, job, index)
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


def set_states(
    queue: QueueState, job: Job, old: tuple[State, ...], new: State, among: IndexSet | None = None
) -> None:
    """Move a job's tasks that are in some states to another: all of them, or those `among`."""
    moving = job.all_indexes(old) if among is None else job.all_indexes(old) & among
    for index in [i for i, task in job.tasks.items() if task.state in old and i in moving]:
        set_state(queue, job, index, new)
    job.indexes |= {state: job.indexes[state] - moving for state in old}
    job.indexes[new] = union([*job.indexes[new].spans(), *moving.spans()])
    job.needs_review |= bool(job.spec.after_each)
    _note_end(queue, job, None)
    queue.save_progress(job)


def _note_end(queue: QueueState, job: Job, index: int | None) -> None:
    """Have `advance` tell the job's dependents that a task has ended, or with None that any may."""
    if job.id in queue.dependents.by_job:
        job.untold.append(index)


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
        if job.needs_review and job.accepted:
            _review(queue, job)
        if job.spec.begin_at is not None:
            job.is_early = queue.now < job.spec.begin_at
        if job.spec.replaces and job.accepted and not (job.ended or job.is_deferred):
            pending += _cancel_replaced(queue, job)
        if job.untold:
            pending += _tell_of_tasks(queue, job)
        if job.id in queue.unfinished:
            if job.spec.begin_at is not None:
                _watch_begin(queue, job, job.spec.begin_at)
            queue.exclusions.update(job)
            queue.pending.update(job, queue.now)
            queue.digest_lookups.update(job)
            if job.ended:
                _end(queue, job)
                pending += _tell_awaiting(queue, job.id)
        if job.spec.notify:  # Even if it had ended: a late success changes how.
            notifications.note(queue, job)


def _cancel_replaced(queue: QueueState, job: Job) -> list[Job]:
    """Cancel the services that a new one replaces, and return those that this has changed."""
    awaited = (each for each in job.spec.replaces if each in job.progress.awaits)
    services = filter(None, map(queue.unfinished.get, awaited))
    return [service for service in services if cancel(queue, service, None, None)]


def _review(queue: QueueState, job: Job) -> None:
    """Look at all of a job's dependencies afresh."""
    for reference in list(job.progress.awaits):
        _look_at(queue, job, reference)
    if job.spec.after_each:
        job.ready_to_follow = _review_followed(queue, job)
    job.needs_review = False


def _review_followed(queue: QueueState, job: Job) -> IndexSet:
    """Skip the tasks that follow one which did not succeed, and return those that may start."""
    if job.ended:
        return IndexSet()
    for job_id in job.spec.after_each:
        if (followed := history.find_job(queue, job_id)) is None:
            _skip_all(queue, job, dependencies.Obstacle(job_id, None))
            return IndexSet()
        history.recall(queue, followed)
    if obstructed := dependencies.obstructed(queue, job, job.indexes["waiting"]):
        set_states(queue, job, ("waiting",), "skipped", obstructed)
    return dependencies.cleared(queue, job)


def _look_at(queue: QueueState, job: Job, reference: Reference) -> None:
    """Drop what a job awaits if that is met, or skip the job if it has ended otherwise."""
    if job.ended or dependencies.is_unfinished(queue, reference):
        return
    if obstacle := dependencies.obstacle_in(queue, job, reference):
        _skip_all(queue, job, obstacle)
    else:
        queue.dependents.drop(job, reference)
        queue.save_progress(job)


def _skip_all(queue: QueueState, job: Job, obstacle: dependencies.Obstacle) -> None:
    job.progress.failure = Failure(None, obstacle.cause)
    set_states(queue, job, ("waiting",), "skipped")


def _tell_awaiting(queue: QueueState, reference: Reference) -> list[Job]:
    """Tell those who await a job or a task that it may have ended, and return them."""
    jobs = [job for job in queue.dependents.awaiting(reference) if job.accepted]
    for job in jobs:
        _look_at(queue, job, reference)
    return jobs


def _tell_of_tasks(queue: QueueState, job: Job) -> Iterator[Job]:
    """Tell a job's dependents of the tasks that have ended, and yield those that it concerns."""
    untold, job.untold = job.untold, []
    indexes = [index for index in untold if index is not None]
    any_may_have = len(indexes) < len(untold)
    for index in queue.dependents.awaited_tasks(job.id) if any_may_have else indexes:
        yield from _tell_awaiting(queue, (job.id, index))
    for follower in queue.dependents.followers(job.id):
        follower.needs_review |= any_may_have
        for index in () if follower.needs_review else indexes:
            _follow(queue, follower, index)
        yield follower


def _follow(queue: QueueState, job: Job, index: int) -> None:
    """Release or skip one task, now that one which it follows has ended."""
    if index not in job.indexes["waiting"]:
        return
    states = dependencies.followed_states(queue, job, index)
    if states == {"succeeded"}:
        job.ready.add(index, index + 1)
    elif not states.isdisjoint(UNSUCCESSFUL):
        # The ranges, which may be many, are not stored for this: a restart works it out again.
        job.move(index, "waiting", "skipped")
        queue.changed.add(job)
        _note_end(queue, job, index)


def reopen(queue: QueueState, job: Job) -> list[Job]:
    """Bring a job up to date after a change to tasks that had ended. It must be unindexed.

    Return the dependents, near and far, in which this has revived skipped tasks.
    """
    _review(queue, job)  # First, since what it skips again must revive nothing.
    _index_again(queue, job)
    revived: dict[Job, None] = {}
    pending = deque(history.find_dependents(queue, job.id))
    while pending:
        found = pending.popleft()
        later = queue.jobs.get(found.id, found)  # Another path may have recalled it since.
        if free := dependencies.runnable(queue, later, later.indexes["skipped"]):
            catalog.unindex_by_state(queue, history.recall(queue, later))
            set_states(queue, later, ("skipped",), "waiting", free)
            later.needs_review = True
            _index_again(queue, later)
            revived[later] = None
            pending += history.find_dependents(queue, later.id)
        elif later.state == "skipped":
            _restate_cause(queue, later)
    _note_end(queue, job, None)
    for each in (job, *revived):
        advance(queue, each)
    for each in _tell_awaiting(queue, job.id):  # A late success leaves it ended.
        advance(queue, each)
    return list(revived)


def _restate_cause(queue: QueueState, job: Job) -> None:
    """Have a job that stays skipped name what is in its way now, which may be something else."""
    obstacle = dependencies.obstacle_to_all(queue, job)
    failure = Failure(None, obstacle.cause) if obstacle else None
    if failure != job.progress.failure:
        history.recall(queue, job).progress.failure = failure
        queue.save_progress(job)


def _index_again(queue: QueueState, job: Job) -> None:
    """Enter a job that may have been reopened among the unfinished or the ended."""
    progress = job.progress
    if not (job.indexes["failed"] or (job.ended and job.indexes["skipped"] and progress.awaits)):
        progress.failure = None
    progress.ended_at = (progress.ended_at or queue.now) if job.ended else None
    catalog.index_by_state(queue, job)
    queue.save_progress(job)


def _end(queue: QueueState, job: Job) -> None:
    catalog.unindex_by_state(queue, job)
    catalog.index_by_state(queue, job)
    job.progress.ended_at = queue.now
    queue.save_progress(job)
    _log.info("Job {job_id} has ended: {}", job.state, job_id=job.id)


def cancel(queue: QueueState, job: Job, index: int | None, grace: float | None) -> bool:
    """Cancel one task, or all, and return whether any had yet to run. `advance` must follow."""
    whole = index is None or bool(job.spec.shape.nodes)
    running = list(job.indexes["running"]) if index is None else job.group(index)
    for each in running:
        if job.state_of(each) == "running":
            stop(queue, Run(job, each, job.tasks[each].attempts[-1]), "cancelled", grace)
    # Skipped tasks too, or a retry of an earlier stage would start them.
    to_come: tuple[State, ...] = () if job.ended else ("waiting", "skipped")
    if whole and any(job.indexes[state] for state in to_come):
        set_states(queue, job, to_come, "cancelled")
    elif index is not None and job.state_of(index) in to_come:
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
