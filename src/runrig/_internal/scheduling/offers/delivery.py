"""Offering an earmark's room once it is all there."""

from runrig._internal.resources import Resources
from runrig._internal.resources.quantities import covers
from runrig._internal.scheduling import fitting
from runrig._internal.scheduling.earmarks import Earmark, Earmarks, in_order, unearmarked
from runrig._internal.scheduling.model import AgentLedger
from runrig._internal.scheduling.offers.dirty_agents import DirtyAgents
from runrig._internal.scheduling.offers.eligibility import Eligibility
from runrig._internal.scheduling.offers.tracker import Decisions, OfferTracker


class EarmarkDelivery:
    def __init__(
        self, earmarks: Earmarks, eligibility: Eligibility, agenda: DirtyAgents, book: OfferTracker
    ) -> None:
        self._earmarks = earmarks
        self._eligibility = eligibility
        self._agenda = agenda
        self._book = book
        self._short_of_quota: dict[Earmark, None] = {}

    def look_at(self, agent: AgentLedger, now: float, decisions: Decisions) -> None:
        for earmark in self._earmarks:
            if covers(agent.available.scalars, earmark.request.need.resources.scalars):
                self._move_to(earmark, agent)
        for earmark in in_order(agent):
            self._deliver(earmark, [agent], now, decisions)

    def retry(self, now: float, decisions: Decisions) -> None:
        """What frees a limit may be on any agent."""
        waiting, self._short_of_quota = self._short_of_quota, {}
        for earmark in waiting:
            self._deliver(earmark, list(earmark.units), now, decisions)

    def _move_to(self, earmark: Earmark, agent: AgentLedger) -> None:
        """Units that still wait elsewhere take room that has come free here."""
        request = earmark.request
        if not self._eligibility.admits(agent, request) or (
            request.need.distinct_agents and agent in earmark.units
        ):
            return
        spare = fitting.units_in(unearmarked(agent.available + agent.shared, agent, None), request)
        if agent in earmark.units:  # Ports and volumes serve one unit only.
            spare = min(spare, fitting.units_in(agent.total, request) - earmark.units[agent])
        for other in reversed(list(earmark.units)) if spare > 0 else ():
            if other is not agent and (
                moved := min(spare, earmark.units[other] - earmark.ready_on(other))
            ):
                self._earmarks.set_units(earmark, agent, earmark.units.get(agent, 0) + moved)
                self._earmarks.set_units(earmark, other, earmark.units[other] - moved)
                self._agenda.freed(other)
                if not (spare := spare - moved):
                    return

    def _deliver(
        self, earmark: Earmark, agents: list[AgentLedger], now: float, decisions: Decisions
    ) -> None:
        if not earmark.request.need.gang:
            for agent in agents:
                ready = earmark.ready_on(agent)
                while ready and not self._offer(earmark, {agent: ready}, now, decisions):
                    ready //= 2
        elif earmark.units and all(
            earmark.ready_on(agent) == n for agent, n in earmark.units.items()
        ):
            self._offer(earmark, dict(earmark.units), now, decisions)

    def _offer(
        self, earmark: Earmark, units: dict[AgentLedger, int], now: float, decisions: Decisions
    ) -> bool:
        request, framework_role = earmark.request, earmark.request.framework_role
        parts = {
            agent: fitting.part_for(earmark.gathered_on(agent), request, n)
            for agent, n in units.items()
        }
        if self._eligibility.within_quota(framework_role, Resources.sum(parts.values()), request)[
            1
        ]:
            self._short_of_quota[earmark] = None
            return False
        for agent, resources in parts.items():
            self._earmarks.set_units(earmark, agent, earmark.units[agent] - units[agent])
            offer = self._book.make(framework_role, agent, resources, now, decisions)
            offer.earmarked = True
            self._book.serve(offer, request, units[agent])
        for agent in parts:
            self._agenda.agent_changed(agent)
            if (
                not framework_role.preferences.demand_driven
            ):  # Its tasks may need what it did not name.
                rest = self._eligibility.usable(
                    framework_role, agent, agent.available + agent.shared
                )
                self._book.make(framework_role, agent, rest, now, decisions)
        return True
