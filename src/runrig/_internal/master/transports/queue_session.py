"""The job queue's session with the master's core. It does no I/O, so simulators use it too.

The queue subscribes and makes calls through the core's entrance, under the rules of any framework.
It also keeps a copy of the agents and the quotas, of which this session sends it the changes.

Nothing is pushed onto the socket. The driver pulls each message with `poll`, and stops while the
socket is backed up. Until then a changed agent is only an id in a table, however often it changes,
and a long reconciliation is not yet rendered. `poll` keeps this order:

1. Agents and quotas that have changed, with the spent budgets and what frameworks hold under user
   limits. So the queue's copy is current when it handles what follows.
   Then the use of tasks, of which only the latest is kept.
2. What is allocated on agents. Every task changes that, so it is sent for at most 100 agents a
   second, those that have waited longest, whatever the size of the cluster.
3. Scheduler events and other messages, as they came, and just ahead of them `queue_usage`'s.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from msgspec.structs import replace

from runrig._internal.auth.acls import ANYONE, QUEUE_PRINCIPAL
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs.ids import QUEUE_FRAMEWORK
from runrig._internal.master.core.effects import Batch, ClusterChanges, FrameworkRemoved, flatten
from runrig._internal.master.core.master import Master
from runrig._internal.master.core.state.agent_registry import AgentState
from runrig._internal.master.transports.queue_usage import UsageFeed
from runrig._internal.queue import channel
from runrig._internal.queue.core.model import messages
from runrig._internal.resources import Resources, to_wire
from runrig._internal.scheduling.model import AgentLedger
from runrig.wire import mesos
from runrig.wire.scheduler import Call, Event

QUEUE_CALLER = ANYONE.acls.caller(QUEUE_PRINCIPAL)
# These bound the work of one step, so that the master serves others in between.
_CALLS_PER_STEP = 100
_EVENTS_PER_MESSAGE = 200
_AGENTS_PER_MESSAGE = 200
_ALLOCATIONS_PER_MESSAGE = 100
_ALLOCATIONS_EVERY_SECONDS = 1.0
# The call was sound, and the master could not make it. A new subscription states all again.
_MASTERS_FAULTS = (ErrorCode.UNAVAILABLE, ErrorCode.STORAGE_FAILED, ErrorCode.INTERNAL)


class QueueSession:
    """The master's dealings with one life of the queue, over all its subscriptions.

    Methods that take calls go into the core, so the driver must have set its time, and tick it
    afterwards. `wake` is called when there is something new for `make_calls` or `poll`. It must not
    call either itself.
    """

    def __init__(self, master: Master, wake: Callable[[], None] = lambda: None) -> None:
        self._master, self._wake = master, wake
        self._mirror = _ClusterMirror(master)
        self._usage = UsageFeed(master.cluster.ledger)
        self._subscription: _Subscription | None = None
        self._calls: deque[Call] = deque()
        self._is_awaiting_answer = False
        self._must_resubscribe = False
        self._backlog: deque[Iterator[channel.ToQueue]] = deque()
        master.change_listeners.append(self._on_changes)

    def close(self) -> None:
        """End the session, since the queue has gone."""
        self._master.change_listeners.remove(self._on_changes)
        self._drop_subscription()

    # From the queue

    def subscribe(self, info: mesos.FrameworkInfo) -> None:
        self._drop_subscription()
        self._subscription = _Subscription(self, info.id)
        call = Call(info.id, "SUBSCRIBE", subscribe=Call.Subscribe(info))
        self._master.subscribe(self._subscription, QUEUE_CALLER, call)

    def call(self, calls: list[Call]) -> None:
        """Take scheduler calls, and make the first of them.

        Without a subscription they are dropped: the next one reconciles, and states all again.
        """
        if self._subscription and self._subscription.is_confirmed:
            self._calls += calls
            self.make_calls()

    @property
    def has_calls_to_make(self) -> bool:
        return self._must_resubscribe or (bool(self._calls) and not self._is_awaiting_answer)

    def make_calls(self) -> None:
        """Make some of the calls that wait.

        Each waits for the answer to the one before, which takes a commit for UPDATE_FRAMEWORK.
        """
        for _ in range(_CALLS_PER_STEP):
            if not (self.has_calls_to_make and self._subscription):
                return
            if self._must_resubscribe:
                self._on_closed(self._subscription, None)
                return
            self._make_call(self._subscription, self._calls.popleft())
        self._wake()

    def _make_call(self, subscription: "_Subscription", call: Call) -> None:
        was_answered_at_once = True

        def answer(refusal: Refusal | None) -> None:
            if subscription is not self._subscription:
                return
            self._is_awaiting_answer = False
            if refusal and refusal.code in _MASTERS_FAULTS:
                self._must_resubscribe = True
            elif refusal:
                self.post(messages.CallRefused(call, refusal.code, str(refusal)))
            if not was_answered_at_once:
                self._wake()

        if call.request:
            self._usage.note_demand(call.request.requests)
        self._is_awaiting_answer = True
        addressed = replace(call, framework_id=subscription.framework_id)
        self._master.scheduler_call(subscription, QUEUE_CALLER, addressed, answer)
        was_answered_at_once = False

    # To the queue

    def post(self, message: channel.ToQueue) -> None:
        """Send a message after all that have come before it, and after the cluster's changes."""
        self._backlog.append(iter([message]))
        self._wake()

    def hurry_allocations(self) -> None:
        """Send the next batch of allocations without waiting for its time."""
        self._mirror.allocations_due_at = -math.inf

    def poll(self, now: float) -> channel.ToQueue | None:
        """Return the next message for the queue, if there is one. `now` is on any one clock."""
        if change := self._mirror.next_change(now):
            return change
        if usage := self._usage.next_message(now, has_news=bool(self._backlog)):
            return usage
        while self._backlog:
            if message := next(self._backlog[0], None):
                return message
            self._backlog.popleft()
        return None

    def next_deadline(self) -> float:
        """Return when `poll` will next have something, though `wake` has not been called."""
        return self._mirror.allocations_due_at if self._mirror.reallocated else math.inf

    def _on_changes(self, changes: ClusterChanges) -> None:
        is_waiting = bool(self._mirror.reallocated)  # Then the driver has its deadline.
        self._mirror.note(changes)
        if changes.agents or changes.use or changes.quotas or not is_waiting:
            self._wake()

    def _on_events(self, subscription: "_Subscription", events: Sequence[Event | Batch]) -> None:
        if subscription is self._subscription:
            self._backlog.append(_in_messages(events))
            self._wake()

    def _on_closed(self, subscription: "_Subscription", refusal: Refusal | None) -> None:
        if subscription is self._subscription:
            self._drop_subscription()
            cause = str(refusal) if refusal else None
            self.post(messages.SubscriptionEnded(cause, isinstance(refusal, FrameworkRemoved)))

    def _drop_subscription(self) -> None:
        subscription, self._subscription = self._subscription, None
        self._calls.clear()
        self._is_awaiting_answer = self._must_resubscribe = False
        if subscription:
            self._master.session_closed(subscription)


class _Subscription:
    """The `SchedulerSession` of one of the queue's subscriptions."""

    def __init__(self, session: QueueSession, framework_id: mesos.FrameworkID | None) -> None:
        self._session = session
        self.framework_id = framework_id
        self.is_confirmed = False  # The core has spoken, so SUBSCRIBED has been sent.

    def send(self, events: Sequence[Event | Batch]) -> None:
        self.is_confirmed = True
        self._session._on_events(self, events)

    def close(self, refusal: Refusal | None) -> None:
        self._session._on_closed(self, refusal)


def _in_messages(events: Sequence[Event | Batch]) -> Iterator[messages.SchedulerEvents]:
    rendered = flatten(events)
    while some := list(islice(rendered, _EVENTS_PER_MESSAGE)):
        yield messages.SchedulerEvents(some)


class _ClusterMirror:
    """What the queue has yet to be told of agents and quotas. At first that is everything."""

    def __init__(self, master: Master) -> None:
        self._cluster = master.view(QUEUE_CALLER).cluster
        self._changed = dict.fromkeys(self._cluster.agent_records)
        self._have_quotas_changed = True
        self._holdings_version = 0  # Of `Ledger.in_frameworks`, as the queue has it.
        self._use: dict[str, tuple[mesos.TaskUse, mesos.IdleGpus | None]] = {}
        self.reallocated: dict[str, None] = {}
        self.allocations_due_at = -math.inf

    def note(self, changes: ClusterChanges) -> None:
        self._changed |= changes.agents
        self.reallocated |= changes.allocations
        self._use |= changes.use
        self._have_quotas_changed |= changes.quotas

    def next_change(self, now: float) -> messages.QueueEvent | None:
        ledger = self._cluster.ledger
        if self._changed:
            return self._agents(_take(self._changed, _AGENTS_PER_MESSAGE))
        if self._have_quotas_changed:
            self._have_quotas_changed = False
            excluded, spent = frozenset(ledger.excluded_from_shares), ledger.usage.spent.values()
            others = frozenset((*ledger.roles.weights, *(self._cluster.settings.roles or ())))
            return messages.QuotasChanged(
                dict(ledger.roles.quotas),
                excluded,
                list(spent),
                other_roles=others,
                weights=dict(ledger.roles.weights),
                lends=self._cluster.settings.preemption.lends,
                usage_half_life=ledger.usage.half_life,
            )
        if self._holdings_version != ledger.in_frameworks.version:
            self._holdings_version, sums = ledger.in_frameworks.version, ledger.in_frameworks.sums
            return messages.HoldingsChanged([(holder, dict(held)) for holder, held in sums.items()])
        if self._use:
            task_ids = list(islice(self._use, _EVENTS_PER_MESSAGE))
            return messages.UseChanged({each: self._use.pop(each) for each in task_ids})
        if self.reallocated and now >= self.allocations_due_at:
            self.allocations_due_at = now + _ALLOCATIONS_EVERY_SECONDS
            agents = self._cluster.agents
            ids = _take(self.reallocated, _ALLOCATIONS_PER_MESSAGE)
            return messages.AllocationsChanged(
                [self._allocation(agents[each].ledger) for each in ids if each in agents]
            )
        return None

    def _agents(self, agent_ids: list[str]) -> messages.AgentsChanged:
        cluster = self._cluster
        changed = messages.AgentsChanged([], {}, [])
        for agent_id in agent_ids:
            state, info = cluster.agent_state(agent_id), cluster.agent_info(agent_id)
            if agent := cluster.agents.get(agent_id):
                status = messages.AgentStatus(
                    agent_id,
                    agent.info,
                    to_wire(agent.ledger.total),
                    is_connected=agent.link is not None,
                    is_cordoned=agent_id in cluster.cordons,
                    problem=agent.problem,
                    former_ids=agent.former_ids,
                    allocation=self._allocation(agent.ledger),
                    taken_ports=agent.condition.taken_ports,
                )
                changed.present.append(status)
            elif state is AgentState.RECOVERED and info:
                changed.present.append(messages.AgentStatus(agent_id, info, info.resources))
            elif state is AgentState.UNREACHABLE:
                changed.unreachable[agent_id] = info.hostname if info else agent_id
            else:
                changed.removed.append(agent_id)
        return changed

    def _allocation(self, agent: AgentLedger) -> messages.AgentAllocation:
        parts = [
            (holder.owner or "", held)
            for holder, held in agent.allocated.items()
            if not QUEUE_FRAMEWORK.fullmatch(holder.framework_id)
        ]
        return messages.AgentAllocation(
            agent.id,
            to_wire(Resources.sum(agent.allocated.values())),
            Resources.sum(held for _, held in parts).where(lambda kind: not kind.disk).scalars,
            tuple((user, held.scalars) for user, held in parts),
        )


def _take(ids: dict[str, None], most: int) -> list[str]:
    """Remove and return the oldest."""
    taken = list(islice(ids, most))
    for each in taken:
        del ids[each]
    return taken
