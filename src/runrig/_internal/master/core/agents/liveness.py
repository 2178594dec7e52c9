"""Where an agent becomes unreachable: pings, leases, and the wait for agents after a fail-over.

Each registered agent is pinged every --agent_ping_timeout, connected or not, and any message from
it resets its count of missed pings. When the count passes --max_agent_ping_timeouts, the agent is
marked unreachable. So is a RECOVERED agent that has not returned within
--agent_reregister_timeout. Both paths end in `Liveness._mark_unreachable`. Pings are counted, not
timed, so that a master that was itself paused blames no one.

A lease keeps a job's task from running twice. It lets the agent run such tasks for only
`lease_seconds` after it last heard from the master, so the queue knows when it is safe to start a
replacement.
"""

import math
from collections import OrderedDict

from runrig._internal.base.errors import Refusal
from runrig._internal.master.core.agents.removal import NOT_ANSWERING, REPLACED, AgentRemoval
from runrig._internal.master.core.settings import Rate
from runrig._internal.master.core.state.agent_registry import AgentRegistry, AgentState
from runrig._internal.master.core.state.context import RETRY_SECONDS, Context, ignore_answer
from runrig._internal.master.core.state.records import Agent
from runrig._internal.master.core.state.registry import Changeset
from runrig._internal.master.core.work.tasks import Tasks
from runrig._internal.master.core.work.use import report_interval
from runrig._internal.net.link import messages

# How long a task that does not checkpoint outlives its agent's connection.
RECONNECT_SECONDS = 3.0
_PING_GRID_SECONDS = 0.05  # Pings that fall due together cost one wake-up.
_RETURNED_SHARE = 0.8  # Of the RECOVERED agents. While offers are held, they wait for so many.
_ALL_RETURN_SECONDS = 10.0  # An agent that is up has dialled again by then.


class Liveness:
    """Decides when a silent agent is given up, and when its record is forgotten."""

    def __init__(
        self, context: Context, agents: AgentRegistry, tasks: Tasks, removal: AgentRemoval
    ) -> None:
        self._context = context
        self._agents = agents
        self._tasks = tasks
        self._removal = removal
        self.masters: tuple[str, ...] = ()  # HOST:PORT of each in the election, sent with leases.
        self._recovered_count = 0
        self._is_waiting = False
        self._awaited_share = _RETURNED_SHARE
        self._removal_queue: OrderedDict[str, None] = OrderedDict()  # Under a rate limit.

    # Pings and leases

    def connected(self, agent: Agent, sent_at: float | None) -> None:
        """Start afresh with an agent that has been admitted."""
        self._context.timers.cancel(self._give_up_on_tasks, agent)
        agent.missed_pings = 0
        self.renew_lease(agent, sent_at)
        self._schedule_ping(agent)

    def link_closed(self, agent: Agent) -> None:
        self._context.timers.set(
            self._context.now + RECONNECT_SECONDS, self._give_up_on_tasks, agent
        )

    def renew_lease(self, agent: Agent, sent_at: float | None) -> None:
        """Send the agent a lease that runs from `sent_at`, by its own clock.

        Call only when `missed_pings` has just been reset, since that is what keeps the promise. An
        agent of an earlier release gives no `sent_at`, and could not decode `LeaseRenewal`.
        """
        if sent_at is not None and not agent.pending_removals:
            agent.has_lease = True
            renewal = messages.LeaseRenewal(
                sent_at,
                self._context.settings.lease_seconds,
                self.masters,
                report_interval(self._context, self._agents),
            )
            self._context.order(agent, renewal)

    def _give_up_on_tasks(self, agent: Agent) -> None:
        """End the tasks that do not checkpoint, since an agent that crashes takes them with it."""
        for task in list(agent.tasks.values()):
            if not task.framework.info.checkpoint:
                text = "Its agent disconnected, and its framework does not checkpoint"
                self._tasks.give_up(task, "TASK_LOST", "REASON_AGENT_DISCONNECTED", text)

    def _schedule_ping(self, agent: Agent) -> None:
        due = self._context.now + self._context.settings.agent_ping_timeout
        on_grid = math.ceil(due / _PING_GRID_SECONDS) * _PING_GRID_SECONDS
        self._context.timers.set(on_grid, self._ping, agent)

    def _ping(self, agent: Agent) -> None:
        if self._agents.registered.get(agent.id) is not agent:
            return
        agent.missed_pings += 1
        if self._is_overdue(agent.id):
            self._give_up_on(agent.id)
        self._context.order(agent, messages.Ping())
        self._schedule_ping(agent)

    # After a fail-over

    def wait_for_recovered(self, *, hold_offers: bool, for_all: bool = False) -> None:
        """Begin to wait for the RECOVERED agents, and to forget old records.

        With `hold_offers`, no offer is made until most are back or the wait has timed out. With
        `for_all`, they are at first held for every agent.
        """
        context = self._context
        self._recovered_count = len(self._agents.by_state[AgentState.RECOVERED])
        self._is_waiting = hold_offers
        timeout = context.settings.agent_reregister_timeout
        context.timers.set(context.now + timeout, self._stop_waiting)
        if for_all:
            self._awaited_share = 1.0
            context.timers.set(context.now + _ALL_RETURN_SECONDS, self._wait_only_for_most)
        self._forget_old()

    def _wait_only_for_most(self) -> None:
        self._awaited_share = _RETURNED_SHARE

    def holds_back_offers(self) -> bool:
        """Return whether offers still wait for most of the RECOVERED agents to return."""
        if self._is_waiting:
            enough = int(self._recovered_count * self._awaited_share)
            self._is_waiting = len(self._agents.registered) < enough
        return self._is_waiting

    def _stop_waiting(self) -> None:
        """Give up on the agents that are still RECOVERED, or exit if they are too many."""
        missing, expected = self._agents.by_state[AgentState.RECOVERED], self._recovered_count
        limit = self._context.settings.recovery_agent_removal_limit
        if len(missing) > limit * expected:
            self._context.outbox.fatal = (
                f"{len(missing)} of {expected} agents have not returned within"
                f" --agent_reregister_timeout, which is over --recovery_agent_removal_limit"
                f"={limit:.0%}; none was removed. Bring them back, or raise the limit"
            )
            return
        self._is_waiting = False
        for agent_id in list(missing):
            self._give_up_on(agent_id)

    # Becoming unreachable

    def _is_overdue(self, agent_id: str) -> bool:
        """Return whether it has missed too many pings, or is still RECOVERED.

        The latest ping has not had its time yet, so it does not count.
        """
        if agent := self._agents.registered.get(agent_id):
            return agent.missed_pings > self._context.settings.max_agent_ping_timeouts
        return self._agents.state_of(agent_id) is AgentState.RECOVERED

    def _give_up_on(self, agent_id: str) -> None:
        """Mark it unreachable: at once, or as --agent_removal_rate_limit allows."""
        if agent_id in self._removal_queue:
            return
        self._context.stats.counters["slave_unreachable_scheduled"] += 1
        if (rate := self._context.settings.agent_removal_rate_limit) is None:
            self._mark_unreachable(agent_id)
            return
        self._removal_queue[agent_id] = None
        if not self._context.timers.is_set(self._remove_next, rate):
            self._remove_next(rate)

    def _remove_next(self, rate: Rate) -> None:
        context = self._context
        while self._removal_queue:
            agent_id, _ = self._removal_queue.popitem(last=False)
            if self._is_overdue(agent_id):
                self._mark_unreachable(agent_id)
                context.timers.set(
                    context.now + rate.seconds / rate.events, self._remove_next, rate
                )
                return
            context.stats.counters["slave_unreachable_canceled"] += 1

    def _mark_unreachable(self, agent_id: str) -> None:
        """Move an agent to UNREACHABLE, or remove it altogether if another has its location."""
        context = self._context

        def retry_later() -> None:
            # A registered agent is tried again at its next ping.
            if self._agents.state_of(agent_id) is AgentState.RECOVERED:
                context.timers.set(context.now + RETRY_SECONDS, self._stop_waiting)

        def written(refusal: Refusal | None) -> None:
            if refusal:
                retry_later()
            else:
                context.stats.counters["slave_unreachable_completed"] += 1

        if self._agents.is_registering(agent_id):  # It is back, and only the disk is late.
            retry_later()
            return
        # One that missed the answer to its first registration lives on under another id.
        agent = self._agents.registered.get(agent_id)
        is_replaced = agent and self._agents.by_location.get(agent.location, agent) is not agent
        self._removal.remove(agent_id, REPLACED if is_replaced else NOT_ANSWERING, written)

    def _forget_old(self) -> None:
        """Forget the UNREACHABLE and GONE agents that are past --registry_max_agent_age."""
        context, agents = self._context, self._agents
        context.timers.set(context.now + context.settings.registry_gc_interval, self._forget_old)
        cutoff = context.now - context.settings.registry_max_agent_age
        old = [
            record
            for state in (AgentState.UNREACHABLE, AgentState.GONE)
            for record in agents.by_state[state].values()
            if record.since < cutoff and not agents.is_registering(record.id)
        ]

        def apply() -> None:
            for record in old:
                if agents.records.get(record.id) is record:  # It has not moved meanwhile.
                    agents.remove(record.id, AgentState.UNKNOWN)
                    for framework, task_id in self._tasks.unreachable_on(record.id):
                        self._tasks.pop_unreachable(framework, task_id)

        writes: Changeset = {}
        for record in old:
            writes |= agents.expiry_writes(record)
        if writes:
            context.commit(writes, apply, ignore_answer)
