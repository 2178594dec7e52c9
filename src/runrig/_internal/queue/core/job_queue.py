"""The one entrance to the queue's core.

A driver gives it events and users' changes, each with the time. After each batch of those, and
whenever `next_deadline` has come, it calls `tick` and carries out the effects. `queue/shell.py`
does so on an event loop, and the simulators and the tests on a virtual clock.

Events only record what has happened. What to start and what to ask for is decided in `tick`, once
for the whole batch, and only while no commit is under way. So all that happens during one commit
shares the next.
"""

import math
from collections.abc import Callable, Mapping

from runrig._internal.base.errors import Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.jobs import api
from runrig._internal.queue.core import recovery
from runrig._internal.queue.core.execution import (
    amendments,
    history,
    image_digests,
    legacy_status,
    notifications,
    outputs,
    status_updates,
    use,
)
from runrig._internal.queue.core.model import messages
from runrig._internal.queue.core.model.history_rows import HistoryReader
from runrig._internal.queue.core.model.messages import AgentAnswer, QueueEffects, QueueEvent
from runrig._internal.queue.core.model.state import AgentQuery, QueueSettings, QueueState
from runrig._internal.queue.core.requests import (
    admission,
    control,
    holds,
    retention,
    submissions,
    updates,
)
from runrig._internal.queue.core.requests.lookup import Requester
from runrig._internal.queue.core.requests.submissions import JobsCallback
from runrig._internal.queue.core.scheduling import demand, placement, preemption, subscription
from runrig.wire.scheduler import Event

_log = Logger(__name__)


class JobQueue:
    """The job queue, without clock, socket or disk. Times are in seconds since the epoch."""

    def __init__(
        self,
        settings: QueueSettings,
        records: Mapping[str, bytes],
        now: float,
        history: HistoryReader,
    ) -> None:
        """Start from the stored records. Raise StartupError if they are damaged."""
        self.state = recovery.recover(settings, records, now, history)

    def state_at(self, now: float) -> QueueState:
        """Return the state, for the functions of `requests` that only read it."""
        self.state.now = now
        return self.state

    # Users' changes. Each raises a Refusal and changes nothing, or calls `answer` once stored.

    def submit(
        self,
        submission: api.Submission,
        user: str,
        answer: JobsCallback,
        now: float,
        who: Requester | None = None,
    ) -> None:
        """Queue new jobs of `user`. `who` has their rights, which by default are a plain user's."""
        submissions.submit(self.state_at(now), submission, user, answer, who or Requester(user))

    def cancel(
        self, order: api.Cancellation, who: Requester, answer: JobsCallback, now: float
    ) -> None:
        control.cancel(self.state_at(now), order, who, answer)

    def retry(self, order: api.Retry, who: Requester, answer: JobsCallback, now: float) -> None:
        control.retry(self.state_at(now), order, who, answer)

    def update(self, order: api.Update, who: Requester, answer: JobsCallback, now: float) -> None:
        updates.update(self.state_at(now), order, who, answer)

    def undo_update(
        self, order: api.Update, before: updates.Before, answer: JobsCallback, now: float
    ) -> None:
        updates.undo(self.state_at(now), order, before, answer)

    def requeue(self, order: api.Requeue, who: Requester, answer: JobsCallback, now: float) -> None:
        updates.requeue(self.state_at(now), order, who, answer)

    def hold(self, order: api.Holding, who: Requester, answer: JobsCallback, now: float) -> None:
        holds.hold(self.state_at(now), order, who, answer)

    def release(self, order: api.Holding, who: Requester, answer: JobsCallback, now: float) -> None:
        holds.release(self.state_at(now), order, who, answer)

    def remove(
        self,
        order: api.Removal,
        who: Requester,
        answer: Callable[[api.Removed | Refusal], None],
        now: float,
    ) -> None:
        retention.remove(self.state_at(now), order, who, answer)

    # What a request may have to wait for

    def ask_agent(
        self,
        agent_id: str,
        query: AgentQuery,
        timeout: float,
        answer: Callable[[AgentAnswer], None],
        now: float,
    ) -> None:
        """Put a question to an agent. `answer` is called once, at the latest after `timeout`."""
        self.state_at(now).ask_agent(agent_id, query, timeout, answer)

    def after_deletion(self, done: Callable[[], None], now: float) -> None:
        """Call `done` once the agents have been asked to delete all output removed so far."""
        outputs.after_deletion(self.state_at(now), done)

    # Events and ticks

    def handle(self, event: QueueEvent, now: float) -> None:
        queue = self.state_at(now)
        match event:
            case messages.SchedulerEvents(events):
                for each in events:
                    self._on_scheduler_event(each)
            case messages.Committed(failure):
                if failure and not queue.journal.failure:
                    _log.error("No task starts until the store works again: {}", failure)
                queue.journal.end(failure, now)
            case messages.AgentsChanged():
                queue.inventory.update_agents(event)
                for agent in event.present:
                    queue.limits.recount(queue.runs_on.get(agent.id, {}).values())
                queue.pending.changed = True
                queue.digest_lookups.note_agents_changed()
                if any(agent.is_connected for agent in event.present):
                    outputs.note_agent_connected(queue)
                    amendments.hurry(queue)
            case messages.AllocationsChanged(agents):
                for allocation in agents:
                    queue.inventory.update_allocation(allocation)
                queue.pending.changed = True
            case messages.QuotasChanged(quotas):
                queue.inventory.update_quotas(event)
                queue.role_rules.update(event, queue.inventory.roles)
                admission.review(queue)
                queue.limits.quotas_changed(event.spent, queue.runs.values())
                queue.pending.changed = True
                keep = {role: each.keep for role, each in quotas.items() if each.keep is not None}
                retention.set_keep(queue, keep)
            case messages.UseChanged():
                use.on_changed(queue, event)
            case messages.HoldingsChanged(held):
                queue.limits.in_frameworks = dict(held)
                queue.pending.changed |= bool(queue.subscription.filtered_for)
            case messages.UsageChanged(by_role):
                for role, usages in by_role.items():
                    queue.pending.note_usage(role, usages, queue.inventory, now)
            case messages.GroupsFound(by_user):
                if users := queue.role_rules.membership.set_groups(by_user):
                    admission.review(queue, users)
            case messages.AgentAnswer():
                queue.take_answer(event)
            case messages.Delivered():
                notifications.on_delivered(queue, event)
            case messages.SubscriptionEnded():
                subscription.on_ended(queue, event)
            case messages.CallRefused():
                subscription.on_call_refused(queue, event)
            case messages.HistoryWritten(failure):
                history.end_archiving(queue, failure)
            case messages.HistoryMerged():
                queue.deletions.is_due = True

    def tick(self, now: float) -> QueueEffects:
        """Run the timers that are due, decide what is to be done, and return it."""
        queue = self.state_at(now)
        journal = queue.journal
        for action, subject in queue.timers.pop_due(now):
            action(queue, subject)
        while queue.diagnosed_statuses:
            status_updates.on_status(queue, queue.diagnosed_statuses.pop(0))
        image_digests.begin_lookups(queue)
        outputs.begin_round(queue)
        if not (journal.busy or journal.failure):
            history.begin_archiving(queue)
            self._schedule()
        if queue.changed:
            changed, queue.changed = queue.changed, set()
            journal.then(lambda: queue.effects.changed.update(changed))
        writes = journal.begin(now)  # With nothing to write, this adds to the effects at once.
        effects, queue.effects = queue.effects, QueueEffects()
        effects.writes = writes
        return effects

    def next_deadline(self) -> float:
        """Return when the next tick is due, if no event comes first."""
        queue = self.state
        if queue.digest_lookups.due:
            return queue.now
        journal = queue.journal
        has_work = journal.pending or (queue.pending.changed and queue.subscription.is_active)
        commit_at = journal.retry_at if has_work and not journal.busy else math.inf
        return min(queue.timers.earliest(), commit_at)

    def _on_scheduler_event(self, event: Event) -> None:
        queue = self.state
        if event.update:
            status_updates.on_status(queue, legacy_status.upgraded(event.update.status))
        elif event.offers:
            queue.subscription.offers |= {offer.id.value: offer for offer in event.offers.offers}
        elif event.rescind:
            queue.subscription.offers.pop(event.rescind.offer_id.value, None)
        elif event.preemption:
            preemption.on_notice(queue, event.preemption)
        elif event.subscribed:
            subscription.on_subscribed(queue)
            amendments.hurry(queue)
        elif event.amended:
            amendments.on_confirmed(queue, event.amended)

    def _schedule(self) -> None:
        queue = self.state
        queue.pending.forget_idle_users()
        if not queue.subscription.is_active:
            subscription.subscribe_if_needed(queue)
            return
        subscription.state_roles(queue)
        if queue.pending.changed:
            placement.note_change(queue)
        if queue.subscription.offers:
            placement.use_offers(queue)
        if queue.pending.changed:  # Perhaps only now, by the tasks that have started.
            placement.note_change(queue)
            demand.state_demand(queue)
