"""The events that reach the queue from outside, and the turn that follows a batch of them."""

import math
from collections.abc import Iterable, Mapping

from runrig._internal.base.logs import Logger
from runrig._internal.queue.core import (
    asks,
    attempts,
    blame,
    demand,
    history,
    outcomes,
    placement,
    updates,
)
from runrig._internal.queue.core.amounts import total
from runrig._internal.queue.core.history_rows import Row
from runrig._internal.queue.core.state import Connection, Effects, Inquiry, Queue
from runrig.wire.master import Response
from runrig.wire.scheduler import Call, Event

INVENTORY_SECONDS = 2.0  # While jobs wait.
_RESUBSCRIBE_SECONDS = 5.0
_log = Logger(__name__)


def on_event(queue: Queue, event: Event) -> None:
    if event.update:
        updates.on_status(queue, event.update.status)
    elif event.offers:
        queue.connection.offers |= {offer.id.value: offer for offer in event.offers.offers}
    elif event.rescind:
        queue.connection.offers.pop(event.rescind.offer_id.value, None)
    elif event.preemption:
        asks.on_ask(queue, event.preemption)
    elif event.subscribed:
        queue.connection = Connection(wanted=True, up=True)
        updates.reconcile_all(queue)


def disconnected(queue: Queue) -> None:
    """The shell subscribes again by itself."""
    queue.connection = Connection(wanted=True)


def subscription_refused(queue: Queue, message: str) -> None:
    _log.warning("The master refused the queue's subscription: {}", message)
    queue.connection = Connection(wanted=True, refusal=message)
    removed = "has been removed" in message
    if removed:  # By a teardown, which has ended its tasks.
        queue.meta.framework_id = queue.new_framework_id(queue.meta.framework_id)
        queue.save_meta()
    queue.timers.set((_subscribe_again, None), queue.now + (0 if removed else _RESUBSCRIBE_SECONDS))


def _subscribe_again(queue: Queue, _: None) -> None:
    queue.connection.wanted = False


def call_refused(queue: Queue, call: Call, message: str) -> None:
    _log.warning("The master refused the queue's {}: {}", call.type, message)
    if call.accept is None:
        queue.connection.refusal = message
        return
    queue.connection.demand = None
    launches = (operation.launch for operation in call.accept.operations)
    for info in (info for launch in launches if launch for info in launch.task_infos):
        if run := queue.runs.get(info.task_id.value):
            run.attempt.never_ran = True
            ending = outcomes.Ending(
                "error", outcomes.OUR_ERROR, f"the master refused it: {message}"
            )
            attempts.end(queue, run, ending, queue.now, None)
    queue.effects.calls.append(Call(type="DECLINE", decline=Call.Decline(call.accept.offer_ids)))


def stored(queue: Queue, failure: str | None) -> None:
    if failure and not queue.journal.failure:
        _log.error("No task starts until the store works again: {}", failure)
    queue.journal.end(failure, queue.now)


def history_written(queue: Queue, failure: str | None) -> None:
    history.end_transfer(queue, failure)


def answered(queue: Queue, inquiry: Inquiry, answers: Mapping[str, bool]) -> None:
    """By agent id. An agent that gave no answer is left out."""
    queue.timers.cancel((_go_unanswered, inquiry))
    for status in blame.conclude(queue, inquiry, answers):
        updates.on_status(queue, status)


def _go_unanswered(queue: Queue, inquiry: Inquiry) -> None:
    answered(queue, inquiry, {})


def output_deleted(queue: Queue, orders: Iterable[Row]) -> None:
    queue.transfer.orders_done += orders


def inventory_taken(
    queue: Queue, agents: Response.GetAgents | None, roles: Iterable[Response.GetAccounts.Role]
) -> None:
    queue.inventory.set_limits(roles)
    if agents is not None:
        ours = {
            agent_id: total(run.attempt.amounts for run in runs.values())
            for agent_id, runs in queue.runs_on.items()
        }
        queue.inventory.set_agents(agents, ours, queue.now)
        queue.lanes.changed = True
        _judge(queue, None)


def lost_agents_listed(queue: Queue, lost: Iterable[Response.GetLostAgents.Agent]) -> None:
    queue.inventory.down = tuple(each.agent_info.hostname for each in lost if each.unreachable_time)


def _judge(queue: Queue, _: None) -> None:
    queue.timers.cancel((_judge, None))
    for status in blame.release_unjudged(queue):
        updates.on_status(queue, status)


def tick(queue: Queue) -> Effects:
    journal = queue.journal
    for action, subject in queue.timers.pop_due(queue.now):
        action(queue, subject)
    if not (journal.busy or journal.failure):
        _schedule(queue)
    if queue.unjudged and (_judge, None) not in queue.timers:
        queue.effects.take_inventory = True
        queue.timers.set((_judge, None), queue.now + blame.ANSWER_SECONDS)
    if queue.changed:
        changed, queue.changed = queue.changed, set()
        journal.then(lambda: queue.effects.changed.update(changed))
    writes = journal.begin(queue.now)
    effects, queue.effects = queue.effects, Effects()
    effects.writes = writes
    for inquiry in effects.inquiries:
        queue.timers.set((_go_unanswered, inquiry), queue.now + blame.ANSWER_SECONDS)
    return effects


def next_deadline(queue: Queue) -> float:
    """When a turn is due, if no event comes first."""
    journal = queue.journal
    has_work = journal.pending or (queue.lanes.changed and queue.connection.up)
    return min(
        queue.timers.earliest(), journal.retry_at if has_work and not journal.busy else math.inf
    )


def _schedule(queue: Queue) -> None:
    connection = queue.connection
    queue.lanes.forget_idle_users()
    history.begin_transfer(queue)
    if connection.up:
        demand.state_roles(queue)
        if connection.offers:
            placement.use_offers(queue)
        demand.state_demand(queue)
    elif not connection.wanted and (queue.lanes.by_role or queue.runs or queue.meta.starts):
        connection.wanted = True
        info = demand.framework_info(queue, frozenset(queue.roles))
        queue.journal.then(lambda: setattr(queue.effects, "subscribe", info))
    if queue.lanes.by_role and (_take_inventory, None) not in queue.timers:
        pause = INVENTORY_SECONDS + queue.inventory.shelf_life
        first = queue.inventory.version == 0 and connection.up
        queue.timers.set((_take_inventory, None), queue.now + (0.05 if first else pause))


def _take_inventory(queue: Queue, _: None) -> None:
    queue.effects.take_inventory = bool(queue.lanes.by_role)
