"""Bringing a running attempt's new time limit or priority to its agent.

An amendment is stored with its attempt, and is sent again and again until the agent confirms that
it has checkpointed it. It gives the whole of the new terms and not a difference, so a repeat does
no harm, and it outlasts a crash of the queue, the master or the agent.
"""

from msgspec.structs import replace

from runrig._internal.queue.core.model.job import Run
from runrig._internal.queue.core.model.records import Amendment, Attempt
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.spec.task_info import wire_duration
from runrig.wire import mesos
from runrig.wire.scheduler import Call, TaskAmendment

_REPEAT_SECONDS = 2.0
_TASKS_PER_CALL = 1000


def amend(
    queue: QueueState, run: Run, seconds: float | None, priority: int, by_operator: bool
) -> None:
    """Give an attempt a time limit and a priority. One that is lost has them if it returns."""
    job, index, attempt = run
    revision = 1 + (attempt.amendment.revision if attempt.amendment else 0)
    attempt.seconds, attempt.amendment = seconds, Amendment(revision, priority, by_operator)
    queue.save_task(job, index, job.tasks[index])
    queue.pending.changed = True
    if attempt.outcome is None:
        deliver(queue, run)


def deliver(queue: QueueState, run: Run) -> None:
    """Begin to send a live attempt's amendment, if its agent has yet to confirm one."""
    if run.attempt.is_unconfirmed:
        queue.amending[run.task_id] = run
        hurry(queue)


def hurry(queue: QueueState) -> None:
    """Send the unconfirmed amendments in the next tick, as when an agent has returned."""
    if queue.amending:
        queue.timers.set((_send, None), queue.now)


def on_confirmed(queue: QueueState, in_force: TaskAmendment) -> None:
    """Take an agent's answer. If it was already stopping the task, that has the old time limit."""
    run = queue.runs.get(in_force.task_id.value)
    amendment = run.attempt.amendment if run else None
    if not (run and amendment) or amendment.answer or amendment.revision != in_force.revision:
        return
    queue.amending.pop(run.task_id, None)
    attempt, limit = run.attempt, in_force.max_completion_time
    is_late = limit != wire_duration(attempt.seconds)
    if is_late:
        attempt.seconds, attempt.is_ending = limit.nanoseconds / 1e9 if limit else None, True
    attempt.amendment = replace(amendment, answer="too_late" if is_late else "taken")
    queue.save_task(run.job, run.rank, run.job.tasks[run.rank])


def came_too_late(attempt: Attempt) -> bool:
    """Return whether an attempt's latest time limit did not reach it before it was stopped."""
    if attempt.is_unconfirmed:
        return attempt.outcome == "time_limit"
    return bool(attempt.amendment and attempt.amendment.answer == "too_late")


def _send(queue: QueueState, _: None) -> None:
    queue.amending = {key: run for key, run in queue.amending.items() if key in queue.runs}
    if not queue.amending:
        return
    queue.timers.set((_send, None), queue.now + _REPEAT_SECONDS)
    if not queue.subscription.is_active or queue.journal.failure:
        return
    tasks = [_on_the_wire(run) for run in queue.amending.values()]
    for start in range(0, len(tasks), _TASKS_PER_CALL):
        body = Call.Amend(tuple(tasks[start : start + _TASKS_PER_CALL]))
        queue.send_once_stored(Call(type="AMEND", amend=body))


def _on_the_wire(run: Run) -> TaskAmendment:
    amendment = run.attempt.amendment
    assert amendment
    return TaskAmendment(
        mesos.TaskID(run.task_id),
        amendment.revision,
        wire_duration(run.attempt.seconds),
        amendment.priority,
        amendment.priority_by_operator,
    )
