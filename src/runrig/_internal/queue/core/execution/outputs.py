"""The output that attempts leave on agents: noting where it is, and having it deleted.

Removing a job (`requests/retention.py`) leaves an order in the history for each agent that has its
output, and the order stays there until that agent has carried it out. Orders are sent in rounds,
each of which asks every agent that has any. A round begins when the queue starts, when there are
new orders, a while after one that left work undone, and a while after an agent has connected.
"""

import functools
from collections import deque
from collections.abc import Callable

import msgspec

from runrig._internal.jobs import agent_api
from runrig._internal.queue.core.model.history_rows import HistoryRow
from runrig._internal.queue.core.model.job import Run
from runrig._internal.queue.core.model.messages import AgentAnswer
from runrig._internal.queue.core.model.state import DeletionRound, QueueState, holder_key
from runrig.wire import mesos

_MOST_HOLDERS = 64  # Listed for one job. Beyond that, every agent is told of its removal.
_ORDERS_AT_ONCE = 1000
_AGENTS_AT_ONCE = 4
_ANSWER_SECONDS = 60.0
_PAUSE_SECONDS = 2.0
_PAUSE_SECONDS_PER_AGENT = 0.02  # So that many absent agents cost the master little.


# Where output is


def note_output(queue: QueueState, run: Run, end: mesos.JobTaskEnd | None) -> None:
    """Record what an attempt has left. Without its agent's word, it may have left anything."""
    job, attempt = run.job, run.attempt
    output = end.output if end else None
    if not (attempt.never_ran or (output and not output.has_sandbox)):
        note_holder(queue, run)
    if end and end.killed_processes and not attempt.killed_processes:
        attempt.killed_processes = end.killed_processes
        job.progress.killed_processes += end.killed_processes
        queue.save_totals(job)
    if output and attempt.kept_bytes is None:
        if_unsaid = None if output.has_sandbox else 0
        attempt.kept_bytes = output.kept_bytes or 0
        attempt.log_bytes = if_unsaid if output.log_bytes is None else output.log_bytes
        attempt.result_files = if_unsaid if output.result_files is None else output.result_files
        job.progress.kept_bytes += attempt.kept_bytes
        if attempt.kept_bytes:
            queue.save_totals(job)


def note_holder(queue: QueueState, run: Run) -> None:
    """Record that the attempt's agent has output of its job."""
    progress, agent_id = run.job.progress, run.attempt.agent_id
    if agent_id not in queue.holders:
        queue.holders.add(agent_id)
        queue.journal.put(holder_key(agent_id), lambda: True)
    if not (progress.many_holders or agent_id in progress.holders):
        progress.holders.append(agent_id)
        if len(progress.holders) > _MOST_HOLDERS:
            progress.holders, progress.many_holders = [], True
        queue.save_progress(run.job)


# Deleting it


def after_deletion(queue: QueueState, done: Callable[[], None]) -> None:
    """Call `done` once every agent has been asked to delete all that has been removed so far."""
    queue.deletions.waiters.append(done)
    queue.deletions.is_due = True


def note_agent_connected(queue: QueueState) -> None:
    """Plan a round if there are orders. They may be for the agent under an id that it once had."""
    if queue.deletions.agents_with_orders:
        _plan_round(queue)


def begin_round(queue: QueueState) -> None:
    """Begin a round of orders, if one is due and none is under way."""
    deletions = queue.deletions
    if not deletions.is_due or deletions.round:
        return
    queue.timers.cancel((_make_due, None))
    agents = queue.history.agents_with_orders()
    deletions.is_due, deletions.agents_with_orders = False, len(agents)
    deletions.round = current = DeletionRound(deque(agents))
    if not queue.removed:  # Otherwise some orders have yet to reach the history.
        current.waiters, deletions.waiters = deletions.waiters, []
    _continue_round(queue, current)


def _continue_round(queue: QueueState, current: DeletionRound) -> None:
    while current.agents and current.unanswered < _AGENTS_AT_ONCE:
        agent_id = current.agents.popleft()
        orders = {
            row: msgspec.msgpack.decode(row.value, type=agent_api.JobToDelete)
            for row in queue.history.orders(agent_id, _ORDERS_AT_ONCE)
            if row.value
        }
        current.unanswered += 1
        queue.ask_agent(
            agent_id,
            agent_api.RemoveOutput(tuple(orders.values())),
            _ANSWER_SECONDS,
            functools.partial(_on_answer, queue, current, orders),
        )
    if not current.unanswered:
        queue.deletions.round = None
        if current.has_work_left:
            _plan_round(queue)
        for done in current.waiters:
            done()


def _on_answer(
    queue: QueueState,
    current: DeletionRound,
    orders: dict[HistoryRow, agent_api.JobToDelete],
    answer: AgentAnswer,
) -> None:
    current.unanswered -= 1
    if answer.remove_output:
        pending = set(answer.remove_output.pending)
        queue.archiving.orders_done += [
            row for row, job in orders.items() if job.key not in pending
        ]
        current.has_work_left |= bool(pending) or len(orders) == _ORDERS_AT_ONCE
    elif answer.failure != "disconnected":  # Such as one that has not been upgraded yet.
        current.has_work_left = True
    _continue_round(queue, current)


def _plan_round(queue: QueueState) -> None:
    if (_make_due, None) not in queue.timers:
        pause = _PAUSE_SECONDS + _PAUSE_SECONDS_PER_AGENT * queue.deletions.agents_with_orders
        queue.timers.set((_make_due, None), queue.now + pause)


def _make_due(queue: QueueState, _: None) -> None:
    queue.deletions.is_due = True
