"""Status updates, and asking for them after a break."""

from runrig.jobs._queue.core import attempts, lifecycle, outcomes
from runrig.jobs._queue.core.job import Run
from runrig.jobs._queue.core.state import Queue
from runrig.wire import mesos
from runrig.wire.scheduler import Call

_RECONCILE_SECONDS = 5.0
_TASKS_PER_RECONCILE = 10_000
_ALIVE = ("TASK_STAGING", "TASK_STARTING", "TASK_RUNNING", "TASK_KILLING")


def on_status(queue: Queue, status: mesos.TaskStatus) -> None:
    task_id, alive = status.task_id.value, status.state in _ALIVE
    if run := queue.runs.get(task_id) or _returned(queue, status):
        if status.container_status and status.container_status.container_id:
            run.attempt.container_id = status.container_status.container_id.value
        if alive:
            _on_alive(queue, run, status)
        else:
            _on_end(queue, run, status)
    elif alive and status.agent_id:
        lifecycle.kill(queue, task_id, status.agent_id.value)
    if status.uuid and status.agent_id:
        body = Call.Acknowledge(status.agent_id, status.task_id, status.uuid)
        call = Call(type="ACKNOWLEDGE", acknowledge=body)
        if alive:
            queue.effects.calls.append(call)
        else:
            queue.send_once_stored(call)


def _on_alive(queue: Queue, run: Run, status: mesos.TaskStatus) -> None:
    """Nothing here is stored, since reconciliation tells it again."""
    job, index, attempt = run
    if run.task_id in queue.connection.unheard:
        del queue.connection.unheard[run.task_id]
        if attempt.stop:
            lifecycle.kill(queue, run.task_id, attempt.agent_id)
    if status.state == "TASK_RUNNING":
        if attempt.started_at is None:
            attempt.started_at = (
                _time_of(queue, run, status) if status.uuid else attempt.launched_at
            )
        if status.healthy is not None:
            attempt.healthy = status.healthy
        queue.publish(job, index, job.tasks[index])


def _on_end(queue: Queue, run: Run, status: mesos.TaskStatus) -> None:
    if status.reason == "REASON_RECONCILIATION" and status.state in ("TASK_FAILED", "TASK_KILLED"):
        return  # The agent's own update, which has the cause, is still to come.
    if status.state in ("TASK_ERROR", "TASK_DROPPED"):  # Its launch may have lowered no request.
        queue.connection.demand = None
    ending = outcomes.ending(status, run.attempt)
    if run.attempt.started_at is None and ending.outcome in ("succeeded", "exited", "signalled"):
        run.attempt.started_at = run.attempt.launched_at
    attempts.end(queue, run, ending, _time_of(queue, run, status), status.peak_memory_bytes)


def _time_of(queue: Queue, run: Run, status: mesos.TaskStatus) -> float:
    """The agent's time, since the queue may have been away, but only as far as it can be right."""
    earliest = run.attempt.started_at or run.attempt.launched_at
    return max(earliest, min(status.timestamp or queue.now, queue.now))


def _returned(queue: Queue, status: mesos.TaskStatus) -> Run | None:
    """An attempt that was lost with its agent, if its task still waits for the next."""
    parts = status.task_id.value.split(".")
    if len(parts) != 3 or not all(map(str.isdecimal, parts)):
        return None
    job_id, index, number = map(int, parts)
    job = queue.jobs.get(job_id)
    if not job or job.plan.shape.nodes or not (task := job.tasks.get(index)):
        return None
    run = Run(job, index, task.attempts[-1])
    if (task.state, run.attempt.number, run.attempt.outcome) != ("waiting", number, "lost"):
        return None
    if run.attempt.stop or status.state not in (*_ALIVE, "TASK_FINISHED"):
        return None
    attempts.take_back(queue, run)
    return run


def reconcile_all(queue: Queue) -> None:
    """Also of tasks that only the master knows, which are then killed."""
    queue.connection.unheard = dict.fromkeys(queue.runs)
    queue.send_once_stored(Call(type="RECONCILE", reconcile=Call.Reconcile()))
    _reconcile_unheard(queue)


def _reconcile_unheard(queue: Queue, _: None = None) -> None:
    if not (queue.connection.up and queue.connection.unheard):
        return
    tasks = [
        Call.Reconcile.Task(
            mesos.TaskID(task_id), mesos.AgentID(queue.runs[task_id].attempt.agent_id)
        )
        for task_id in queue.connection.unheard
    ]
    for start in range(0, len(tasks), _TASKS_PER_RECONCILE):
        body = Call.Reconcile(tuple(tasks[start : start + _TASKS_PER_RECONCILE]))
        queue.send_once_stored(Call(type="RECONCILE", reconcile=body))
    queue.timers.set((_reconcile_unheard, None), queue.now + _RECONCILE_SECONDS)
