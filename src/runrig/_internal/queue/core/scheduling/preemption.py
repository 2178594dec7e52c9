"""Answering the master's preemption notices with the tasks that lose least.

The master chooses the victims, and ends each when its grace has run out. Until then a victim may
finish, or the notice may lapse, so the queue never kills one early. But for a negotiable victim it
may kill a substitute at once: another task of the same user that frees the same room at less loss.
Which user pays is for the master alone to say, or one user's priorities would decide for another.
"""

from runrig._internal.queue.core.execution import lifecycle
from runrig._internal.queue.core.model.job import Run
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.resources import quantities
from runrig._internal.scheduling.shares import dominant_share
from runrig.wire.scheduler import Event, Victim


def on_notice(queue: QueueState, notice: Event.Preemption) -> None:
    """Act on a PREEMPTION event, which lists all of the queue's present victims."""
    _mark_format_1_victims(queue, notice)
    victims = (*notice.strict, *notice.negotiable)
    victim_ids = {victim.task_id.value for victim in victims if victim.task_id}
    substituted = queue.subscription.substituted
    substituted &= victim_ids
    for victim in notice.negotiable:
        run = _run_of(queue, victim)
        if not run or run.task_id in substituted:
            continue
        deadline = queue.now + (victim.seconds_left or 0)
        if substitute := _substitute_for(queue, run, victim_ids, deadline):
            substituted.add(run.task_id)
            lifecycle.stop(queue, substitute, "preempted")


def _mark_format_1_victims(queue: QueueState, notice: Event.Preemption) -> None:
    """Record which attempts of format 1 get their `--notice`. For others, the agent does."""
    for is_strict, victims in ((True, notice.strict), (False, notice.negotiable)):
        for run in filter(None, (_run_of(queue, victim) for victim in victims)):
            attempt = run.attempt
            if run.job.spec.notice and not (attempt.in_job_directory or attempt.requeue_reason):
                attempt.requeue_reason = "drained" if is_strict else "preempted"
                queue.save_task(run.job, run.rank, run.job.tasks[run.rank])


def _run_of(queue: QueueState, victim: Victim) -> Run | None:
    return queue.runs.get(victim.task_id.value) if victim.task_id else None


def _substitute_for(
    queue: QueueState, victim: Run, victim_ids: set[str], deadline: float
) -> Run | None:
    """Return a task that frees the same room as the victim, and whose end costs less."""
    spec, attempt = victim.job.spec, victim.attempt
    if spec.notice or attempt.stop or victim.due_at <= deadline:
        return None  # It is on its way out, and loses nothing that could be saved.
    if spec.shape.nodes > 1:
        return None
    candidates = [
        run
        for task_id, run in queue.runs_on[attempt.agent_id].items()
        if task_id not in victim_ids
        and not (run.attempt.stop or run.job.spec.notice)  # A kill would skip its checkpoint.
        and run.job.spec.requeues  # Or it would fail, in the place of one that runs again.
        and (run.attempt.role, run.job.spec.user) == (attempt.role, spec.user)
        and _urgency(run) <= _urgency(victim)
        and quantities.covers(run.attempt.quantities, attempt.quantities)
    ]
    cheapest = min([victim, *candidates], key=lambda run: _loss(queue, run))
    return None if cheapest is victim else cheapest


def _urgency(run: Run) -> tuple[int, int]:
    """Return its rank among its user's tasks: by an operator's priority, and then by their own."""
    priority, by_operator = run.priority
    return (priority, 0) if by_operator else (0, priority)


def _loss(queue: QueueState, run: Run) -> tuple[bool, float]:
    """Return what ending it would cost: size times age, and for a service more than any other.

    One that has long left its GPUs unused costs nothing.
    """
    if run.rank in run.job.idle_gpus:
        return False, 0.0
    spec, attempt = run.job.spec, run.attempt
    inventory = queue.inventory
    share = dominant_share(attempt.quantities, inventory.capacity, inventory.excluded_from_shares)
    return spec.service, share * spec.shape.width * (queue.now - attempt.launched_at)
