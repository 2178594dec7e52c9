"""Turning earmarks into offers, as their room comes free.

Each unit is offered as soon as it fits, and a gang once all of it does. These offers come before
fair order and pass the framework's filters, but quota still binds them.
"""

from runrig._internal.resources.quantities import covers
from runrig._internal.scheduling.earmarks import (
    Earmarks,
    gathered,
    in_order,
    unearmarked,
    units_ready,
)
from runrig._internal.scheduling.model import AgentLedger, Earmark
from runrig._internal.scheduling.offers.dirty_agents import DirtyAgents
from runrig._internal.scheduling.offers.eligibility import Eligibility
from runrig._internal.scheduling.offers.tracker import Decisions, OfferTracker


class EarmarkDelivery:
    """Moves earmarks to where room has come free, and offers those that are ready."""

    def __init__(
        self,
        earmarks: Earmarks,
        eligibility: Eligibility,
        dirty_agents: DirtyAgents,
        tracker: OfferTracker,
    ) -> None:
        self._earmarks = earmarks
        self._eligibility = eligibility
        self._dirty_agents = dirty_agents
        self._tracker = tracker
        self._waiting_for_quota: dict[Earmark, None] = {}

    def look_at(self, agent: AgentLedger, now: float, decisions: Decisions) -> None:
        """Give earmarks the first call on what is free on the agent."""
        for earmark in self._earmarks:
            if covers(agent.available.scalars, earmark.request.need.resources.scalars):
                self._move_to(earmark, agent)
        for earmark in in_order(agent):
            self._deliver(earmark, [agent], now, decisions)

    def retry(self, now: float, decisions: Decisions) -> None:
        """Try again those that only quota kept back. What frees a limit may be on any agent."""
        waiting, self._waiting_for_quota = self._waiting_for_quota, {}
        for earmark in waiting:
            self._deliver(earmark, list(earmark.units), now, decisions)

    def _move_to(self, earmark: Earmark, agent: AgentLedger) -> None:
        """Move units that still wait elsewhere to room that has come free on the agent."""
        request = earmark.request
        if not self._eligibility.admits(agent, request):
            return
        if request.need.distinct_agents and agent in earmark.units:
            return
        spare = request.units_in(unearmarked(agent.free, agent, None))
        if agent in earmark.units:  # Ports and volumes serve one unit only.
            spare = min(spare, request.units_in(agent.total) - earmark.units[agent])
        if spare <= 0:
            return
        for other in reversed(list(earmark.units)):
            if other is agent:
                continue
            moved = min(spare, earmark.units[other] - units_ready(earmark, other))
            if moved and other.gpu_models != agent.gpu_models:
                moved = self._eligibility.units_under_model_limits(request, agent, moved)
            if moved:
                self._earmarks.set_units(earmark, agent, earmark.units.get(agent, 0) + moved)
                self._earmarks.set_units(earmark, other, earmark.units[other] - moved)
                self._dirty_agents.freed(other)
                spare -= moved
                if not spare:
                    return

    def _deliver(
        self, earmark: Earmark, agents: list[AgentLedger], now: float, decisions: Decisions
    ) -> None:
        """Offer the units that are ready on these agents, or a gang if it is ready everywhere."""
        if earmark.request.need.gang:
            units = earmark.units
            if units and all(units_ready(earmark, agent) == n for agent, n in units.items()):
                self._offer(earmark, dict(units), now, decisions)
            return
        for agent in agents:
            ready = units_ready(earmark, agent)
            while ready and not self._offer(earmark, {agent: ready}, now, decisions):
                ready //= 2

    def _offer(
        self, earmark: Earmark, units: dict[AgentLedger, int], now: float, decisions: Decisions
    ) -> bool:
        """Offer these units, and take them off the earmark. Return False if quota forbids that."""
        request, taker = earmark.request, earmark.request.framework_role
        parts = {a: earmark.part_for(gathered(earmark, a), a, n) for a, n in units.items()}
        if self._eligibility.quota_against(request, parts, earmark):
            self._waiting_for_quota[earmark] = None
            return False
        # The queue has rules of its own for claimed room, so it must be able to tell it apart.
        only_for = request if earmark.is_claim and taker.preferences.runs_jobs else None
        for agent, resources in parts.items():
            self._earmarks.set_units(earmark, agent, earmark.units[agent] - units[agent])
            offer = self._tracker.make(taker, agent, resources, now, decisions, only_for)
            offer.earmarked, offer.claimed = True, earmark.is_claim
            self._tracker.serve(offer, request, units[agent])
        for agent in parts:
            self._dirty_agents.agent_changed(agent)
            if not taker.preferences.demand_driven:  # Its tasks may need what it did not name.
                rest = self._eligibility.usable(taker, agent, agent.free)
                self._tracker.make(taker, agent, rest, now, decisions)
        return True
