"""Answering the master's ask for room with what loses least."""

from runrig._internal.queue.core.execution import lifecycle
from runrig._internal.queue.core.model.job import Run
from runrig._internal.queue.core.model.state import QueueState
from runrig.wire.scheduler import Event, Victim


def on_ask(queue: QueueState, ask: Event.Preemption) -> None:
    """A victim keeps its whole grace, in which it may finish or the ask may lapse."""
    for strict, victims in ((True, ask.strict), (False, ask.negotiable)):
        for run in (_run_of(queue, victim) for victim in victims):
            # The agent keeps track of notices, but not for an attempt of format 1.
            is_ours_to_judge = run and not (
                run.attempt.in_job_directory or run.attempt.requeue_reason
            )
            if run and is_ours_to_judge and run.job.spec.notice:
                run.attempt.requeue_reason = "drained" if strict else "preempted"
                queue.save_task(run.job, run.rank, run.job.tasks[run.rank])
    asked = {victim.task_id.value for victim in (*ask.strict, *ask.negotiable) if victim.task_id}
    queue.connection.stood_in_for &= asked
    for victim in ask.negotiable:
        run = _run_of(queue, victim)
        if not run or run.task_id in queue.connection.stood_in_for:
            continue
        if stand_in := _stand_in(queue, run, asked, queue.now + (victim.seconds_left or 0)):
            queue.connection.stood_in_for.add(run.task_id)
            lifecycle.stop(queue, stand_in, "preempted")


def _run_of(queue: QueueState, victim: Victim) -> Run | None:
    return queue.runs.get(victim.task_id.value) if victim.task_id else None


def _stand_in(queue: QueueState, victim: Run, asked: set[str], deadline: float) -> Run | None:
    """A task that frees the same room, and whose end costs less."""
    plan, attempt = victim.job.spec, victim.attempt
    if plan.notice or attempt.stop or victim.due_at <= deadline:
        return None  # It is on its way out, and loses nothing that could be saved.
    candidates = [
        run
        for task_id, run in queue.runs_on[attempt.agent_id].items()
        if task_id not in asked
        and not (run.attempt.stop or run.job.spec.notice)  # A kill would skip its checkpoint.
        and run.job.spec.requeues  # Or it would fail, in the place of another's task.
        and run.attempt.role == attempt.role
        and run.job.spec.priority <= plan.priority
        and run.attempt.amounts.covers(attempt.amounts)
    ]
    cheapest = min([victim, *candidates], key=lambda run: _loss(queue, run))
    return None if cheapest is victim or plan.shape.nodes > 1 else cheapest


def _loss(queue: QueueState, run: Run) -> tuple[bool, float]:
    """A service's outage is worse than any work that can be done again."""
    plan, attempt = run.job.spec, run.attempt
    size = attempt.amounts.share_of(queue.inventory.capacity) * plan.shape.width
    return plan.service, size * (queue.now - attempt.launched_at)
