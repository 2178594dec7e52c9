"""The beginning and the end of an attempt, and what then becomes of its task.

Tasks start, fail and retry in groups: a gang is one group, and any other task is a group by itself.
When one attempt of a group fails, the others are stopped. Once all have ended, `_next_state`
decides between success, failure and another attempt. With `until_rank`, one rank's end stops the
others however it came, and its success is the gang's.

An attempt that was given up as lost may be heard of again. Then `resume_lost` or `end_late`
corrects the record, even of a job that has ended.
"""

import contextlib
import itertools
from collections.abc import Iterator

from runrig._internal.base.backoff import backoff_delay
from runrig._internal.jobs.api import State
from runrig._internal.queue.core.execution import (
    agent_health,
    amendments,
    history,
    lifecycle,
    outcomes,
    use,
)
from runrig._internal.queue.core.model import catalog
from runrig._internal.queue.core.model.job import Job, Run
from runrig._internal.queue.core.model.records import Attempt, Failure, Task
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.resources import quantities

FIRST_BACKOFF_SECONDS = 1.0
LONGEST_BACKOFF_SECONDS = 60.0
_STEADY_SECONDS = 60.0  # A service that ran this long begins its back-off afresh.
# Workers often fail because `until_rank` is on its way out. It has this long to end by itself.
LAST_WORD_SECONDS = 5.0
_PROCESS_FAILURES = ("exited", "signalled")


def next_number(queue: QueueState, job: Job, group: range) -> int:
    """Return the number of the group's next attempt."""
    tasks = [history.recall_task(queue, job, index) for index in group]
    known = (task.attempts[-1].number + 1 for task in tasks if task)
    return max(known, default=job.progress.first_attempt)


def begin(queue: QueueState, run: Run) -> None:
    """Record a new attempt, whose task is running from now on."""
    job = run.job
    task = job.tasks.setdefault(run.rank, Task("waiting", []))
    task.attempts.append(run.attempt)
    history.note_attempts(queue, job, run.rank)
    lifecycle.set_state(queue, job, run.rank, "running")
    track(queue, run)
    if job.progress.started_at is None:
        job.progress.started_at = queue.now
        queue.save_progress(job)


def track(queue: QueueState, run: Run) -> None:
    """Enter an attempt that has not ended in the tables of what is running."""
    attempt, task_id = run.attempt, run.task_id
    queue.runs[task_id] = queue.runs_on.setdefault(attempt.agent_id, {})[task_id] = run
    queue.roles[attempt.role] += 1
    if run.job.spec.service:
        queue.inventory.note_service(attempt.agent_id, attempt.quantities, is_running=True)
        queue.pending.changed = True
    queue.limits.add(run)
    if queue.pending.families:
        queue.pending.on_run_changed(run, queue.now)
    if attempt.amendment:
        amendments.deliver(queue, run)
    if attempt.ports:
        queue.ports.update(attempt.ports)
    quantities.add(queue.pending.shares[attempt.role, run.job.spec.user].held, attempt.quantities)


def _untrack(queue: QueueState, run: Run) -> None:
    attempt, task_id = run.attempt, run.task_id
    del queue.runs[task_id], queue.runs_on[attempt.agent_id][task_id]
    if not queue.runs_on[attempt.agent_id]:
        del queue.runs_on[attempt.agent_id]
    queue.subscription.unreconciled.pop(task_id, None)
    use.forget(run)
    catalog.decrement(queue.roles, attempt.role)
    if run.job.spec.service:
        queue.inventory.note_service(attempt.agent_id, attempt.quantities, is_running=False)
    queue.limits.remove(run)
    queue.pending.latest_end_at = queue.now
    if queue.pending.families:
        queue.pending.on_run_changed(run, queue.now)
    for port in attempt.ports:
        catalog.decrement(queue.ports, port)
    share = queue.pending.shares[attempt.role, run.job.spec.user]
    quantities.subtract(share.held, attempt.quantities)
    queue.pending.changed = True


def end(
    queue: QueueState, run: Run, result: outcomes.AttemptResult, at: float, peak: int | None
) -> None:
    """Record how an attempt ended, at what time and with what peak of memory, and act on it."""
    job, index, attempt = run
    attempt.outcome, attempt.exit_code, attempt.cause = result
    attempt.ended_at, attempt.peak_memory = at, peak
    if peak and peak > (job.progress.peak_memory or 0):
        job.progress.peak_memory = peak
    _untrack(queue, run)
    queue.save_task(job, index, job.tasks[index])
    if not attempt.port_was_taken:
        agent_health.note_end(queue, run)
    group = job.group(index)
    if all(job.tasks[rank].attempts[-1].outcome for rank in group):
        _finish_group(queue, job, group)
    else:
        _follow_end_of_rank(queue, run)


def resume_gang(queue: QueueState, job: Job) -> None:
    """Set the timer again that a restart has lost, if a rank has failed ahead of `until_rank`."""
    if job.spec.until_rank is not None and job.indexes["running"]:
        last = (task.attempts[-1] for task in job.tasks.values())
        if any(attempt.outcome in _PROCESS_FAILURES for attempt in last):
            _stop_gang_soon(queue, job)


def _follow_end_of_rank(queue: QueueState, run: Run) -> None:
    """Stop the rest of a gang, if this rank's end calls for that."""
    job, rank, attempt = run
    until_rank = job.spec.until_rank
    if until_rank not in (None, rank) and attempt.outcome in _PROCESS_FAILURES:
        _stop_gang_soon(queue, job)
    elif attempt.outcome not in ("succeeded", "gang_ended", "cancelled") or (
        (job.spec.service or rank == until_rank) and not attempt.stop
    ):
        _stop_gang(queue, job)


def _stop_gang_soon(queue: QueueState, job: Job) -> None:
    if (_stop_gang, job) not in queue.timers:
        queue.timers.set((_stop_gang, job), queue.now + LAST_WORD_SECONDS)


def _stop_gang(queue: QueueState, job: Job) -> None:
    for rank in job.group(0):
        if (attempt := job.tasks[rank].attempts[-1]).outcome is None:
            lifecycle.stop(queue, Run(job, rank, attempt), "gang_ended")


def _finish_group(queue: QueueState, job: Job, group: range) -> None:
    """Move a group's tasks to their next state, now that all its attempts have ended."""
    attempts = [job.tasks[rank].attempts[-1] for rank in group]
    if job.spec.until_rank is not None:
        queue.timers.cancel((_stop_gang, job))
    state, pause = _next_state(job, group, attempts)
    until = max(queue.now + pause, *(attempt.paused_by or 0 for attempt in attempts))
    for rank in group:
        lifecycle.set_state(queue, job, rank, state)
        if state == "waiting" and until > queue.now:
            lifecycle.back_off(queue, job, rank, until)
    if state == "waiting" and not job.spec.service:
        failed = job.tasks[_first_to_fail(job, group)].attempts[-1]
        if failed.outcome not in outcomes.SPEND_NO_RETRY:
            agent_health.retry_elsewhere(queue, job, failed.agent_id)
    if state == "failed" and job.progress.failure is None:
        job.progress.failure = first_failure(job, group)
        queue.save_progress(job)
    lifecycle.advance(queue, job)


def _next_state(job: Job, group: range, attempts: list[Attempt]) -> tuple[State, float]:
    """Return the group's next state and its seconds of back-off, and count any failure."""
    spec = job.spec
    if _has_succeeded(job, group):
        return "succeeded", 0
    if any(attempt.stop == "cancelled" for attempt in attempts):
        return "cancelled", 0
    # Another attempt would only hold the GPUs idle again, and a service would do so for ever.
    if any(attempt.was_refused or attempt.outcome == "idle_gpus" for attempt in attempts):
        return "failed", 0
    if no_fault := {attempt.outcome for attempt in attempts}.intersection(outcomes.SPEND_NO_RETRY):
        if spec.requeues or all(attempt.never_ran for attempt in attempts):
            return "waiting", _pause_after_drops(job, group)
        if no_fault != {"machine_fault"} or spec.stdin:  # Otherwise it may still have a retry.
            return "failed", 0
    lasted = (attempts[0].ended_at or 0) - attempts[0].launched_at
    failures = 1 if spec.service and lasted >= _STEADY_SECONDS else job.tasks[group[0]].failures + 1
    for rank in group:
        job.tasks[rank].failures = failures
    if spec.service:
        return "waiting", backoff_delay(failures, FIRST_BACKOFF_SECONDS, LONGEST_BACKOFF_SECONDS)
    return "waiting" if failures <= spec.retries else "failed", 0


def _pause_after_drops(job: Job, group: range) -> float:
    """Return the back-off of a group whose launches keep finding ports taken or inputs away.

    That may last, and meanwhile other tasks should have the room.
    """
    attempts = [attempt for rank in group for attempt in job.tasks[rank].attempts]
    refused = {
        attempt.number
        for attempt in attempts
        if attempt.port_was_taken
        or (job.spec.has_inputs and attempt.never_ran and attempt.outcome == "lost")
    }
    latest = range(attempts[-1].number, 0, -1)
    repeats = len(list(itertools.takewhile(refused.__contains__, latest))) - 1
    if repeats < 1:
        return 0
    return backoff_delay(repeats, FIRST_BACKOFF_SECONDS, LONGEST_BACKOFF_SECONDS)


def _has_succeeded(job: Job, group: range) -> bool:
    """Return whether the group has succeeded in one attempt, which need not be the last."""
    if job.spec.service:
        return False
    deciding = group if job.spec.until_rank is None else [job.spec.until_rank]
    numbers = [
        {attempt.number for attempt in job.tasks[rank].attempts if attempt.outcome == "succeeded"}
        for rank in deciding
    ]
    common = set.intersection(*numbers)
    if common and job.spec.shape.nodes:
        job.progress.gang_attempt = max(common)  # Stored as the job ends.
    return bool(common)


def _first_to_fail(job: Job, indexes: range | list[int]) -> int:
    """Return the task that failed first. In a gang, that rank took the others with it.

    A failure of `until_rank` counts as the first, whenever it came.
    """

    def order(index: int) -> tuple[bool, bool, float]:
        attempt = job.tasks[index].attempts[-1]
        is_blameless = attempt.outcome in ("succeeded", "gang_ended")
        return is_blameless, index != job.spec.until_rank, attempt.ended_at or 0

    return min(indexes, key=order)


def first_failure(job: Job, indexes: range | list[int]) -> Failure:
    """Return the job's failure, from the first of these failed tasks."""
    attempt = job.tasks[index := _first_to_fail(job, indexes)].attempts[-1]
    noun = "rank" if job.spec.shape.nodes else "task" if job.spec.is_array else None
    return Failure(attempt.exit_code, f"{noun} {index}: {attempt.cause}" if noun else attempt.cause)


@contextlib.contextmanager
def reopened(queue: QueueState, job: Job) -> Iterator[list[Job]]:
    """Let the body change tasks that have ended, and then bring the job up to date.

    Afterwards the list has the skipped dependents that this has revived.
    """
    revived: list[Job] = []
    catalog.unindex_by_state(queue, job)
    yield revived
    if failed := [index for index, task in job.tasks.items() if task.state == "failed"]:
        job.progress.failure = first_failure(job, failed)
    revived += lifecycle.reopen(queue, job)


def resume_lost(queue: QueueState, run: Run) -> None:
    """Let an attempt run on that was given up as lost, and that nothing has replaced."""
    job, index, attempt = run
    # Its use has been charged up to its supposed end.
    attempt.launched_at = attempt.ended_at or attempt.launched_at
    attempt.outcome = attempt.exit_code = attempt.cause = None
    attempt.ended_at = attempt.paused_by = None
    if job.spec.requeues:  # The master's word that it runs may be older than its end.
        attempt.requeue_reason = "lost"
    with reopened(queue, job) if job.state_of(index) == "failed" else contextlib.nullcontext():
        lifecycle.set_state(queue, job, index, "running")
        track(queue, run)
    lifecycle.advance(queue, job)


def end_late(queue: QueueState, run: Run, result: outcomes.AttemptResult, peak: int | None) -> None:
    """Record the real end of an attempt that was given up, now that its agent has returned.

    A success stands: any replacement is stopped, and a task that had ended is changed.
    """
    job, index, attempt = run
    attempt.outcome, attempt.exit_code, attempt.cause = result
    attempt.started_at = attempt.started_at or attempt.launched_at
    attempt.peak_memory = peak
    job.progress.peak_memory = max(job.progress.peak_memory or 0, peak or 0) or None
    group, state = job.group(index), job.state_of(index)
    tasks = [history.recall_task(queue, job, rank) for rank in group]
    has_succeeded = all(tasks) and _has_succeeded(job, group)
    if has_succeeded and job.spec.until_rank is not None:  # The others' attempts now count too.
        for rank in group:
            history.recall_attempt(queue, job, rank, job.progress.gang_attempt or attempt.number)
        queue.save_progress(job)
    if has_succeeded and state == "running":
        for rank in group:
            if (last := job.tasks[rank].attempts[-1]).outcome is None:
                lifecycle.stop(queue, Run(job, rank, last), "superseded")
    elif has_succeeded and state == "waiting":
        _finish_group(queue, job, group)
    elif has_succeeded or state == "failed":
        with reopened(queue, job):
            if has_succeeded:
                for rank in group:
                    lifecycle.set_state(queue, job, rank, "succeeded")
