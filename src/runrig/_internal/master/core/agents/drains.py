"""Deactivating, draining and reactivating an agent, each of which sets or clears its `Cordon`.

A cordoned agent is not offered. A drain also has the agent kill its tasks, at once or at a
deadline, and may mark it gone once it is empty.
"""

from msgspec.structs import replace

from runrig._internal.base.errors import Refusal
from runrig._internal.master.core.agents.removal import MARKED_GONE, AgentRemoval
from runrig._internal.master.core.effects import Answer
from runrig._internal.master.core.state import registry
from runrig._internal.master.core.state.agent_registry import AgentRegistry
from runrig._internal.master.core.state.context import RETRY_SECONDS, Context, ignore_answer
from runrig._internal.master.core.state.records import Agent, Cordon
from runrig._internal.master.core.validation import check_duration
from runrig._internal.master.core.work.evictions import Evictions
from runrig._internal.master.core.work.offers import Offers
from runrig._internal.net.link import messages
from runrig.wire import master, mesos

MAX_REASON_CHARACTERS = 500
_LONGEST_GRACE_NANOSECONDS = 2**63 - 1


class Drains:
    """Handles the operator's calls that cordon an agent, and follows each drain to its end."""

    def __init__(
        self,
        context: Context,
        agents: AgentRegistry,
        offers: Offers,
        evictions: Evictions,
        removal: AgentRemoval,
    ) -> None:
        self._context = context
        self._agents = agents
        self._offers = offers
        self._evictions = evictions
        self._removal = removal

    def recover(self) -> None:
        for agent_id in self._agents.cordons:
            self._watch_deadline(agent_id)

    def deactivate(self, call: master.Call.DeactivateAgent, answer: Answer) -> None:
        cordon = self._agents.cordons.get(call.agent_id.value, Cordon())
        self._set_cordon(call.agent_id.value, replace(cordon, reason=self._reason(call)), answer)

    def drain(self, call: master.Call.DrainAgent, answer: Answer) -> None:
        grace, now = None, self._context.now
        if period := call.max_grace_period:
            nanoseconds = (period.seconds or 0) * 10**9 + (period.nanos or 0)
            if nanoseconds < 0:
                raise Refusal("drain_agent.max_grace_period must not be negative")
            grace = mesos.DurationInfo(min(nanoseconds, _LONGEST_GRACE_NANOSECONDS))
        check_duration(call.deadline, "drain_agent.deadline")
        deadline = now + call.deadline.nanoseconds / 1e9 if call.deadline else None
        config = mesos.DrainConfig(grace, bool(call.mark_gone))
        cordon = Cordon(config, now, deadline, self._reason(call))
        self._set_cordon(call.agent_id.value, cordon, answer)

    def reactivate(self, agent_id: str, answer: Answer) -> None:
        if (cordon := self._agents.cordons.get(agent_id)) is None:
            raise Refusal(f"agent_id: no deactivated agent has the id {agent_id!r}")
        is_killing = cordon.drain and agent_id not in self._evictions.drain_deadlines
        if is_killing and (agent := self._agents.registered.get(agent_id)) and not agent.is_empty:
            raise Refusal(
                "The agent is still DRAINING: not all of its tasks have ended and been acknowledged"
            )
        self._set_cordon(agent_id, None, answer)

    def tell_agent(self, agent: Agent) -> None:
        """Send a draining agent its notices or, once there is no deadline, the order to drain."""
        if deadline := self._evictions.drain_deadlines.get(agent.id):
            for task in agent.tasks.values():
                self._evictions.warn(task, deadline, is_drain=True)
        elif (cordon := self._agents.cordons.get(agent.id)) and cordon.drain:
            self._context.order(agent, messages.Drain(cordon.drain))

    def remove_drained(self) -> None:
        """Mark gone the agents that were drained for that, and have become empty."""
        for agent in self._offers.take_changed_under_cordon():
            self._remove_if_drained(agent)

    def _reason(self, call: master.Call.DeactivateAgent | master.Call.DrainAgent) -> str | None:
        """Return the call's reason, or the earlier one if it has none. An empty one clears it."""
        if call.reason is None:
            return self._agents.cordons.get(call.agent_id.value, Cordon()).reason
        if len(call.reason) > MAX_REASON_CHARACTERS:
            raise Refusal(f"reason: it may have at most {MAX_REASON_CHARACTERS} characters")
        return call.reason or None

    def _set_cordon(self, agent_id: str, cordon: Cordon | None, answer: Answer) -> None:
        if not self._agents.is_known(agent_id):
            raise Refusal(f"agent_id: no agent has the id {agent_id!r}")

        def apply() -> None:
            if not self._agents.is_known(agent_id):  # It was removed during the write.
                self._context.commit(registry.CORDONS.delete(agent_id), lambda: None, ignore_answer)
                return
            self._agents.set_cordon(agent_id, cordon)
            self._watch_deadline(agent_id)
            if agent := self._agents.registered.get(agent_id):
                self._offers.update_openness(agent)
                self._offers.workload_changed(agent)
                if cordon is None:
                    self._context.order(agent, messages.Reactivate())
                self.tell_agent(agent)

        table = registry.CORDONS
        writes = table.put(agent_id, cordon) if cordon else table.delete(agent_id)
        self._context.commit(writes, apply, answer)

    def _watch_deadline(self, agent_id: str) -> None:
        """Keep a timer for the deadline of the agent's drain, while it has one still to come."""
        cordon, timers = self._agents.cordons.get(agent_id), self._context.timers
        if cordon and cordon.deadline and cordon.deadline > self._context.now:
            timers.set(cordon.deadline, self._deadline_reached, agent_id)
            self._evictions.set_drain_deadline(agent_id, cordon.deadline)
        else:
            timers.cancel(self._deadline_reached, agent_id)
            self._evictions.set_drain_deadline(agent_id, None)

    def _deadline_reached(self, agent_id: str) -> None:
        self._watch_deadline(agent_id)
        if agent := self._agents.registered.get(agent_id):
            self.tell_agent(agent)

    def _remove_if_drained(self, agent: Agent) -> None:
        context = self._context

        def retry(refusal: Refusal | None) -> None:
            if refusal:
                context.timers.set(context.now + RETRY_SECONDS, self._remove_if_drained, agent)

        cordon = self._agents.cordons.get(agent.id)
        is_registered = self._agents.registered.get(agent.id) is agent
        if is_registered and agent.is_empty and cordon and cordon.drain and cordon.drain.mark_gone:
            self._removal.remove(agent.id, MARKED_GONE, retry)
