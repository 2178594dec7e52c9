"""The events that reach the queue from outside, and the turn that follows a batch of them."""

import math
from collections.abc import Iterable, Mapping

from runrig._internal.base.logs import Logger
from runrig._internal.queue.core.execution import (
    attempts,
    history,
    launch_failures,
    outcomes,
    status_updates,
)
from runrig._internal.queue.core.model.amounts import total
from runrig._internal.queue.core.model.history_rows import HistoryRow
from runrig._internal.queue.core.model.state import Connection, Effects, Inquiry, QueueState
from runrig._internal.queue.core.scheduling import demand, placement, preemption
from runrig.wire.master import Response
from runrig.wire.scheduler import Call, Event

INVENTORY_SECONDS = 2.0  # While jobs wait.
_RESUBSCRIBE_SECONDS = 5.0
_log = Logger(__name__)


def on_event(queue: QueueState, event: Event) -> None:
    if event.update:
        status_updates.on_status(queue, event.update.status)
    elif event.offers:
        queue.connection.offers |= {offer.id.value: offer for offer in event.offers.offers}
    elif event.rescind:
        queue.connection.offers.pop(event.rescind.offer_id.value, None)
    elif event.preemption:
        preemption.on_ask(queue, event.preemption)
    elif event.subscribed:
        queue.connection = Connection(wanted=True, up=True)
        status_updates.reconcile_all(queue)


def disconnected(queue: QueueState) -> None:
    """The shell subscribes again by itself."""
    queue.connection = Connection(wanted=True)


def subscription_refused(queue: QueueState, message: str) -> None:
    _log.warning("The master refused the queue's subscription: {}", message)
    queue.connection = Connection(wanted=True, refusal=message)
    removed = "has been removed" in message
    if removed:  # By a teardown, which has ended its tasks.
        queue.meta.framework_id = queue.new_framework_id(queue.meta.framework_id)
        queue.save_meta()
    queue.timers.set((_subscribe_again, None), queue.now + (0 if removed else _RESUBSCRIBE_SECONDS))


def _subscribe_again(queue: QueueState, _: None) -> None:
    queue.connection.wanted = False


def call_refused(queue: QueueState, call: Call, message: str) -> None:
    _log.warning("The master refused the queue's {}: {}", call.type, message)
    if call.accept is None:
        queue.connection.refusal = message
        return
    queue.connection.demand = None
    launches = (operation.launch for operation in call.accept.operations)
    for info in (info for launch in launches if launch for info in launch.task_infos):
        if run := queue.runs.get(info.task_id.value):
            run.attempt.never_ran = True
            ending = outcomes.AttemptResult(
                "error", outcomes.RUNRIG_ERROR, f"the master refused it: {message}"
            )
            attempts.end(queue, run, ending, queue.now, None)
    queue.effects.calls.append(Call(type="DECLINE", decline=Call.Decline(call.accept.offer_ids)))


def stored(queue: QueueState, failure: str | None) -> None:
    if failure and not queue.journal.failure:
        _log.error("No task starts until the store works again: {}", failure)
    queue.journal.end(failure, queue.now)


def history_written(queue: QueueState, failure: str | None) -> None:
    history.end_transfer(queue, failure)


def answered(queue: QueueState, inquiry: Inquiry, answers: Mapping[str, bool]) -> None:
    """By agent id. An agent that gave no answer is left out."""
    queue.timers.cancel((_go_unanswered, inquiry))
    for status in launch_failures.conclude(queue, inquiry, answers):
        status_updates.on_status(queue, status)


def _go_unanswered(queue: QueueState, inquiry: Inquiry) -> None:
    answered(queue, inquiry, {})


def output_deleted(queue: QueueState, orders: Iterable[HistoryRow]) -> None:
    queue.transfer.orders_done += orders


def inventory_taken(
    queue: QueueState, agents: Response.GetAgents | None, roles: Iterable[Response.GetAccounts.Role]
) -> None:
    queue.inventory.set_limits(roles)
    if agents is not None:
        ours = {
            agent_id: total(run.attempt.amounts for run in runs.values())
            for agent_id, runs in queue.runs_on.items()
        }
        queue.inventory.set_agents(agents, ours, queue.now)
        queue.pending.changed = True
        _judge(queue, None)


def lost_agents_listed(queue: QueueState, lost: Iterable[Response.GetLostAgents.Agent]) -> None:
    queue.inventory.down = tuple(each.agent_info.hostname for each in lost if each.unreachable_time)


def _judge(queue: QueueState, _: None) -> None:
    queue.timers.cancel((_judge, None))
    for status in launch_failures.release_unjudged(queue):
        status_updates.on_status(queue, status)


def tick(queue: QueueState) -> Effects:
    journal = queue.journal
    for action, subject in queue.timers.pop_due(queue.now):
        action(queue, subject)
    if not (journal.busy or journal.failure):
        _schedule(queue)
    if queue.unjudged and (_judge, None) not in queue.timers:
        queue.effects.take_inventory = True
        queue.timers.set((_judge, None), queue.now + launch_failures.ANSWER_SECONDS)
    if queue.changed:
        changed, queue.changed = queue.changed, set()
        journal.then(lambda: queue.effects.changed.update(changed))
    writes = journal.begin(queue.now)
    effects, queue.effects = queue.effects, Effects()
    effects.writes = writes
    for inquiry in effects.inquiries:
        queue.timers.set((_go_unanswered, inquiry), queue.now + launch_failures.ANSWER_SECONDS)
    return effects


def next_deadline(queue: QueueState) -> float:
    """When a turn is due, if no event comes first."""
    journal = queue.journal
    has_work = journal.pending or (queue.pending.changed and queue.connection.up)
    return min(
        queue.timers.earliest(), journal.retry_at if has_work and not journal.busy else math.inf
    )


def _schedule(queue: QueueState) -> None:
    connection = queue.connection
    queue.pending.forget_idle_users()
    history.begin_transfer(queue)
    if connection.up:
        demand.state_roles(queue)
        if connection.offers:
            placement.use_offers(queue)
        demand.state_demand(queue)
    elif not connection.wanted and (queue.pending.by_role or queue.runs or queue.meta.starts):
        connection.wanted = True
        info = demand.framework_info(queue, frozenset(queue.roles))
        queue.journal.then(lambda: setattr(queue.effects, "subscribe", info))
    if queue.pending.by_role and (_take_inventory, None) not in queue.timers:
        pause = INVENTORY_SECONDS + queue.inventory.shelf_life
        first = queue.inventory.version == 0 and connection.up
        queue.timers.set((_take_inventory, None), queue.now + (0.05 if first else pause))


def _take_inventory(queue: QueueState, _: None) -> None:
    queue.effects.take_inventory = bool(queue.pending.by_role)
