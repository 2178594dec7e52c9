"""Whether a longer time limit would take room that backfill holds for another job."""

from collections.abc import Iterator, Sequence

from runrig._internal.queue.core.model.job import Job, Run
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.scheduling import backfill
from runrig._internal.queue.core.scheduling.limit_checks import LimitChecks


def delayed_by(queue: QueueState, limits: Sequence[tuple[Run, float]]) -> Job | None:
    """Return a job whose held room would come later, if these attempts had these time limits.

    A job's own waiting tasks do not count. Nor does room that no time limit will free, since
    backfill lends that to any task that has one.
    """
    due_times = {
        run.task_id: (run.attempt.started_at or run.attempt.launched_at) + seconds
        for run, seconds in limits
    }
    extended = {run.job for run, _ in limits}
    for reservation in _reservations(queue):
        others = (job for job in reservation.job_class.jobs if job not in extended)
        if (job := next(others, None)) and reservation.is_delayed_by(due_times):
            return job
    return None


def _reservations(queue: QueueState) -> Iterator[backfill.BackfillReservation]:
    """Yield all that a pass over offers would make now, in every role."""
    for role in queue.pending.by_role:
        reservations = backfill.Reservations(queue)
        checks = LimitChecks(queue) if queue.limits else None
        for job_class in queue.pending.in_order(role, queue.inventory):
            if not (checks and checks.holds_back(job_class)):
                reservations.note_passed(job_class)
        yield from reservations.all()
        yield from checks.all_reservations() if checks else ()
