"""Telling a job's owner that it has started, failed or ended, at least once.

A notification enters the outbox in the same commit as the change that it reports, and is whole in
itself, so it outlives a crash and its job's removal. It is sent once that commit is done, and
deleted once each receiver has taken it. `queue/receivers.py` does the sending.
"""

from itertools import islice

import msgspec

from runrig._internal.base.backoff import backoff_delay
from runrig._internal.base.logs import Logger
from runrig._internal.jobs.api import State
from runrig._internal.queue.core.execution import dependencies, history, outcomes
from runrig._internal.queue.core.model.job import STATES, Job
from runrig._internal.queue.core.model.messages import Delivered
from runrig._internal.queue.core.model.outbox import Delivery, Notification, Receiver
from runrig._internal.queue.core.model.records import JobSpec
from runrig._internal.queue.core.model.state import QueueState, notification_key
from runrig._internal.queue.core.spec import sweeps
from runrig._internal.queue.core.spec.building import BadOption

MOST_AT_ONCE = 16  # For each receiver.
GIVE_UP_SECONDS = 3 * 86400.0

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 600.0
_REST_SECONDS = 1.0  # A failed try keeps its place for so long, or a broken receiver is flooded.
_SMALL_PART = 0.001  # Of the outbox. A user who holds less is not shut out by others.
_MOST_FAILED_TASKS = 10
_MOST_ITEM_CHARACTERS = 200
_log = Logger(__name__)


def check_possible(queue: QueueState, spec: JobSpec) -> None:
    """Refuse a newly given `notify` if this master has no way to send anything."""
    if spec.notify and not queue.settings.receivers:
        raise BadOption(
            "notify",
            "notify: this master sends no notifications;"
            " its operator must start it with --notify_command or --notify_url",
        )


def note(queue: QueueState, job: Job) -> None:
    """Post what is news about a job that has `notify`. It is called after each of its changes."""
    progress = job.progress
    state: State | None = None
    if job.ended:
        state = job.state
    elif job.indexes["running"] or progress.announced == "running":
        state = "running"
    if state == progress.announced:
        return
    progress.announced = state
    queue.save_progress(job)
    if state and (asked := [each for each in _occasions(queue, job) if each in job.spec.notify]):
        _post(queue, job, asked[0])


def _occasions(queue: QueueState, job: Job) -> tuple[str, ...]:
    """Return the occasions that the job's new state is, the most telling first."""
    if not job.ended:
        return ("start",)
    is_bad_news = job.state == "failed"
    if job.state == "skipped":  # One that was to run after a failure is skipped if all went well.
        obstacle = _obstacle(queue, job)
        is_bad_news = not (obstacle and obstacle.state == "succeeded")
    return ("fail", "end") if is_bad_news else ("end",)


def _obstacle(queue: QueueState, job: Job) -> dependencies.Obstacle | None:
    """Return what its first skipped task, if it has one, was skipped for."""
    skipped = job.indexes["skipped"]
    return dependencies.obstacle_to(queue, job, skipped.edges[0]) if skipped else None


def _post(queue: QueueState, job: Job, occasion: str) -> None:
    outbox, user, most = queue.outbox, job.spec.user, queue.settings.bounds.notifications
    count = len(outbox.notifications)
    if count >= most and (outbox.counts[user] > most * _SMALL_PART or count >= 2 * most):
        _log.error("Job {job_id}'s notification is dropped: {} others wait", count, job_id=job.id)
        return
    event_id = f"{job.key}-{queue.next_change():x}"
    event = msgspec.json.encode({"event_id": event_id, **_event(queue, job, occasion)})
    notification = Notification(event_id, job.id, user, queue.now, event + b"\n")
    queue.journal.put(notification_key(event_id), lambda: notification)
    _keep(queue, notification)
    queue.journal.then(lambda: _line_up(queue, notification))


def _event(queue: QueueState, job: Job, occasion: str) -> dict[str, object]:
    """Return what a receiver is told. It has no command or variable, where secrets would be."""
    spec, progress = job.spec, job.progress
    trouble = progress.failure or _obstacle(queue, job)
    return {
        "event": occasion,
        "cluster": queue.settings.cluster,
        "job": str(job.id),
        "name": spec.name,
        "user": spec.user,
        "role": spec.role,
        "state": job.state,
        "exit_code": outcomes.exit_code_of(job),
        "cause": trouble and trouble.cause,
        "tasks": sum(map(len, job.indexes.values())),
        "counts": {state: len(job.indexes[state]) for state in STATES},
        "failed_tasks": [
            _failed_task(queue, job, index)
            for index in islice(job.indexes["failed"], _MOST_FAILED_TASKS)
        ],
        "at": queue.now,
        "submitted_at": spec.submitted_at,
        "started_at": progress.started_at,
        "ended_at": progress.ended_at,
    }


def _failed_task(queue: QueueState, job: Job, index: int) -> dict[str, object]:
    task, item = history.find_task(queue, job, index), sweeps.item_of(job.spec, index)
    last = task.attempts[-1] if task else None
    return {
        "index": index,
        "item": item and item[:_MOST_ITEM_CHARACTERS],
        "exit_code": last and last.exit_code,
        "cause": last and last.cause,
        "host": last and last.host,
    }


def restore(queue: QueueState, notifications: list[Notification]) -> None:
    """Send again all that an earlier queue did not see delivered."""
    for notification in sorted(notifications, key=lambda each: each.at):
        _keep(queue, notification)
        _line_up(queue, notification)


def _keep(queue: QueueState, notification: Notification) -> None:
    queue.outbox.notifications[notification.id] = notification
    queue.outbox.counts[notification.user] += 1


def _line_up(queue: QueueState, notification: Notification) -> None:
    if not queue.outbox.turns:
        _log.warning(
            "Job {job_id}'s notification waits for a master with --notify_command or --notify_url",
            job_id=notification.job_id,
        )
    elif not _forget_if_settled(queue, notification):
        for receiver in queue.outbox.turns:
            if receiver not in notification.settled:
                _make_ready(queue, Delivery(receiver, notification.id, notification.event))


def _make_ready(queue: QueueState, delivery: Delivery) -> None:
    user = queue.outbox.notifications[delivery.id].user
    queue.outbox.turns[delivery.receiver].add(user, delivery)
    _send_more(queue, delivery.receiver)


def _free_place(queue: QueueState, delivery: Delivery) -> None:
    queue.outbox.turns[delivery.receiver].under_way -= 1
    _send_more(queue, delivery.receiver)


def _send_more(queue: QueueState, receiver: Receiver) -> None:
    turns = queue.outbox.turns[receiver]
    while turns.lanes and turns.under_way < MOST_AT_ONCE:
        turns.under_way += 1
        queue.effects.deliveries.append(turns.take())


def on_delivered(queue: QueueState, outcome: Delivered) -> None:
    """Take the outcome of a try: repeat it later, or count its receiver as settled."""
    delivery, failure = outcome.delivery, outcome.failure
    notification = queue.outbox.notifications[delivery.id]
    if failure is None:
        _free_place(queue, delivery)
    else:
        queue.timers.set((_free_place, delivery), queue.now + _REST_SECONDS)
        flag, job_id = f"--notify_{delivery.receiver}", notification.job_id
        if queue.now < notification.at + GIVE_UP_SECONDS:
            again = delivery._replace(failures=delivery.failures + 1)
            pause = backoff_delay(again.failures, _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            queue.timers.set((_make_ready, again), queue.now + pause)
            text = "Job {job_id}'s notification is tried again in {:g} s: {} failed: {}"
            _log.warning(text, pause, flag, failure, job_id=job_id)
            return
        text = "Job {job_id}'s notification is given up: {} failed: {}"
        _log.error(text, flag, failure, job_id=job_id)
    notification.settled += (delivery.receiver,)
    if not _forget_if_settled(queue, notification):
        queue.journal.put(notification_key(notification.id), lambda: notification)


def _forget_if_settled(queue: QueueState, notification: Notification) -> bool:
    outbox = queue.outbox
    if is_settled := outbox.turns.keys() <= set(notification.settled):
        del outbox.notifications[notification.id]
        outbox.counts[notification.user] -= 1
        queue.journal.delete(notification_key(notification.id))
    return is_settled
