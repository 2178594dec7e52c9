"""Acting on the status updates of tasks, and reconciling after each subscription.

A terminal status is acknowledged only once its outcome is stored, so its agent repeats it after any
crash. A status may also be late: it is about an attempt that has ended on record, usually as lost.
Its task then goes on, or its success stands, or it is killed. docs/queue.md has the table.
"""

from runrig._internal.queue.core.execution import (
    agent_health,
    attempts,
    history,
    launch_failures,
    lifecycle,
    outcomes,
    outputs,
)
from runrig._internal.queue.core.model.job import Run
from runrig._internal.queue.core.model.state import QueueState
from runrig.wire import mesos
from runrig.wire.scheduler import Call

_RECONCILE_SECONDS = 5.0
_REFUSED_SECONDS = 1.0
_TASKS_PER_RECONCILE = 10_000
_ALIVE = ("TASK_STAGING", "TASK_STARTING", "TASK_RUNNING", "TASK_KILLING")
_OUT_OF_TOUCH = ("TASK_UNREACHABLE", "TASK_UNKNOWN", "TASK_LOST")
# From the loss of an agent until its tasks may be replaced. By then its lease has run out, and its
# supervisor has paused them.
PAUSE_SECONDS = 5.0


def on_status(queue: QueueState, status: mesos.TaskStatus) -> None:
    """Record a status and acknowledge it. A live task that the queue does not want is killed."""
    task_id, alive = status.task_id.value, status.state in _ALIVE
    if run := queue.runs.get(task_id) or _on_late(queue, status):
        if status.container_status and status.container_status.container_id:
            run.attempt.container_id = status.container_status.container_id.value
        if alive:
            _on_alive(queue, run, status)
        elif not _on_end(queue, run, status):
            return
    elif alive and status.agent_id:
        lifecycle.kill(queue, task_id, status.agent_id.value)
    if status.uuid and status.agent_id:
        resume = bool(status.paused and run and not run.attempt.stop) or None
        body = Call.Acknowledge(status.agent_id, status.task_id, status.uuid, resume=resume)
        call = Call(type="ACKNOWLEDGE", acknowledge=body)
        if alive and not status.paused:
            queue.effects.calls.append(call)
        else:
            queue.send_once_stored(call)


def _on_alive(queue: QueueState, run: Run, status: mesos.TaskStatus) -> None:
    """Note that the attempt is live. Nothing is stored, since reconciliation tells it again."""
    job, index, attempt = run
    if run.task_id in queue.subscription.unreconciled or status.paused:
        queue.subscription.unreconciled.pop(run.task_id, None)
        if attempt.stop:
            lifecycle.kill(queue, run.task_id, attempt.agent_id)
    if status.state == "TASK_KILLING":
        attempt.is_ending = True
    if status.state == "TASK_RUNNING":
        if attempt.started_at is None:
            attempt.started_at = (
                _time_of(queue, run, status) if status.uuid else attempt.launched_at
            )
        agent_health.note_start(queue, run)
        if status.healthy is not None:
            attempt.healthy = status.healthy
        queue.publish(job, index, job.tasks[index])


def _on_end(queue: QueueState, run: Run, status: mesos.TaskStatus) -> bool:
    """End the attempt. Return False if the status is kept until its cause is known."""
    if _lacks_cause(status):
        return True
    result = launch_failures.attribute(queue, run, status, outcomes.result_of(status, run.attempt))
    if result is None:
        return False
    if status.state in ("TASK_ERROR", "TASK_DROPPED"):  # Its launch may have lowered no request.
        queue.subscription.demand = None
        run.attempt.never_ran = run.attempt.started_at is None
    if outcomes.is_refused_at_limit(status):
        # The master counts something that the queue does not, such as a stray task that is being
        # killed. Without a pause, the next offer for another user would meet the same end.
        queue.limits.refused.add(refused := (run.attempt.role, run.job.spec.user))
        queue.timers.set((_end_refusal, refused), queue.now + _REFUSED_SECONDS)
    if status.reason == "REASON_TASK_UNAUTHORIZED" and status.job_end:
        run.attempt.was_refused = True
    if status.state in _OUT_OF_TOUCH:
        # An agent that this master never heard from has its lease from the one before.
        lease_ends = max(queue.now, queue.started_at + queue.settings.lease_seconds)
        run.attempt.paused_by = lease_ends + PAUSE_SECONDS
    outputs.note_output(queue, run, status.job_end)
    run.attempt.use = status.use or run.attempt.use
    if run.attempt.started_at is None and result.outcome in ("succeeded", "exited", "signalled"):
        run.attempt.started_at = run.attempt.launched_at
    attempts.end(queue, run, result, _time_of(queue, run, status), status.peak_memory_bytes)
    return True


def _end_refusal(queue: QueueState, refused: tuple[str, str]) -> None:
    queue.limits.refused.discard(refused)
    queue.pending.changed = True


def _lacks_cause(status: mesos.TaskStatus) -> bool:
    """Return whether it is the master's summary of an end, with the agent's own still to come."""
    is_bare = status.reason == "REASON_RECONCILIATION" and status.job_end is None
    return is_bare and status.state in ("TASK_FAILED", "TASK_KILLED")


def _time_of(queue: QueueState, run: Run, status: mesos.TaskStatus) -> float:
    """Return the status's time, within what is possible. The queue may have been away since."""
    earliest = run.attempt.started_at or run.attempt.launched_at
    return max(earliest, min(status.timestamp or queue.now, queue.now))


def _on_late(queue: QueueState, status: mesos.TaskStatus) -> Run | None:
    """Take news of an attempt that has ended on record. Return it if it is to run on after all."""
    if (found := _recorded(queue, status)) is None:
        return None
    if status.state in _ALIVE:
        if not _can_go_on(queue, found):
            return None
        attempts.resume_lost(queue, run := _recalled(queue, found))
        return run
    attempt, result = found.attempt, outcomes.result_of(status, found.attempt)
    if result.outcome == "succeeded":
        is_news = attempt.outcome != "succeeded"
    else:  # A task that is not requeued has failed as lost, but it may have a cause of its own.
        is_own = result.outcome not in outcomes.SPEND_NO_RETRY and not _lacks_cause(status)
        is_news = attempt.outcome == "lost" and is_own and not found.job.spec.requeues
    if is_news or (status.job_end and status.job_end.output and attempt.kept_bytes is None):
        run = _recalled(queue, found)
        outputs.note_output(queue, run, status.job_end)
        run.attempt.use = status.use or run.attempt.use
        if is_news:
            attempts.end_late(queue, run, result, status.peak_memory_bytes)
        queue.save_task(run.job, run.rank, run.job.tasks[run.rank])
    return None


def _recorded(queue: QueueState, status: mesos.TaskStatus) -> Run | None:
    """Return the attempt that the status is about, from memory or as a copy from the history."""
    parts = status.task_id.value.split(".")
    if len(parts) != 3 or not all(part.isdecimal() and len(part) < 19 for part in parts):
        return None
    job_id, index, number = map(int, parts)
    job = history.find_job(queue, job_id)
    attempt = job and history.find_attempt(queue, job, index, number)
    is_ours = attempt and status.agent_id == mesos.AgentID(attempt.agent_id)
    return Run(job, index, attempt) if job and attempt and is_ours else None


def _recalled(queue: QueueState, run: Run) -> Run:
    """Bring an attempt back from the history, so that it can be changed."""
    job = history.recall(queue, run.job)
    attempt = history.recall_attempt(queue, job, run.rank, run.attempt.number)
    assert attempt
    return Run(job, run.rank, attempt)


def _can_go_on(queue: QueueState, run: Run) -> bool:
    """Return whether it was lost with its agent, and nothing has taken its place."""
    job, index, attempt = run
    task = history.find_task(queue, job, index)
    if not task or job.spec.shape.nodes > 1 or attempt.stop or attempt.outcome != "lost":
        return False
    is_last = task.attempts[-1].number == attempt.number
    return is_last and task.state in ("waiting", "failed") and attempt.kept_bytes is None


def reconcile_all(queue: QueueState) -> None:
    """Ask for the state of every running task, and of any that only the master knows."""
    queue.subscription.unreconciled = dict.fromkeys(queue.runs)
    queue.send_once_stored(Call(type="RECONCILE", reconcile=Call.Reconcile()))
    _reconcile_remaining(queue)


def _reconcile_remaining(queue: QueueState, _: None = None) -> None:
    """Ask about the tasks that have not been heard of, again and again until all have."""
    if not (queue.subscription.is_active and queue.subscription.unreconciled):
        return
    tasks = [
        Call.Reconcile.Task(
            mesos.TaskID(task_id), mesos.AgentID(queue.runs[task_id].attempt.agent_id)
        )
        for task_id in queue.subscription.unreconciled
    ]
    for start in range(0, len(tasks), _TASKS_PER_RECONCILE):
        body = Call.Reconcile(tuple(tasks[start : start + _TASKS_PER_RECONCILE]))
        queue.send_once_stored(Call(type="RECONCILE", reconcile=body))
    queue.timers.set((_reconcile_remaining, None), queue.now + _RECONCILE_SECONDS)
