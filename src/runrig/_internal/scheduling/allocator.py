"""Takes the events that bear on offers. `decide` then makes and rescinds offers."""

from collections.abc import Iterable, Mapping

from runrig._internal.resources import NOTHING, Resources
from runrig._internal.resources.conversions import Conversion
from runrig._internal.resources.quantities import covers
from runrig._internal.scheduling.dispatch import Dispatcher
from runrig._internal.scheduling.earmarks import Earmark
from runrig._internal.scheduling.model import (
    NEVER_CHECKED,
    NOTHING_DECLINED,
    AgentLedger,
    Filter,
    FrameworkRole,
    Offer,
    Preferences,
    Requirements,
    ResourceRequest,
)
from runrig._internal.scheduling.roles import Quota
from runrig.wire import mesos


class Allocator(Dispatcher):
    @property
    def offers(self) -> Mapping[str, Offer]:
        """By id, oldest first."""
        return self.offer_tracker.offers

    # Agents

    def add_agent(self, agent_id: str, info: mesos.AgentInfo, total: Resources) -> AgentLedger:
        """It starts closed."""
        agent = self.ledger.agents[agent_id] = AgentLedger(agent_id, info)
        self.convert(agent, Conversion(NOTHING, total))
        return agent

    def remove_agent(self, agent: AgentLedger) -> None:
        """All that it has must be available."""
        self.set_open(agent, False)
        self.filters.clear_agent(agent)
        self.convert(agent, Conversion(agent.total, NOTHING))
        del self.ledger.agents[agent.id]

    def set_open(self, agent: AgentLedger, is_open: bool) -> None:
        agent.open = is_open
        self.ledger.layout_version += 1
        self.dirty_agents.drop_agent(agent)
        self.dirty_agents.agent_changed(agent)
        for earmark in list(agent.earmarks):
            self._take_off(earmark, agent)

    def set_takes_jobs(self, agent: AgentLedger, takes_jobs: bool) -> None:
        """The job queue must hold no offer there."""
        agent.takes_jobs = takes_jobs
        self.ledger.layout_version += 1
        self.dirty_agents.agent_changed(agent)
        for earmark in list(agent.earmarks):
            if earmark.request.framework_role.preferences.runs_jobs:
                self._take_off(earmark, agent)

    def _take_off(self, earmark: Earmark, agent: AgentLedger) -> None:
        staying = {} if earmark.request.need.gang else earmark.units | {agent: 0}
        self.set_earmark(earmark.request, staying, is_claim=earmark.is_claim)

    def clear_filters_on(self, agent: AgentLedger) -> None:
        """For when something about it has changed that frameworks should hear of."""
        self.filters.clear_agent(agent)
        self.dirty_agents.agent_changed(agent)

    def convert(self, agent: AgentLedger, conversion: Conversion) -> None:
        self.ledger.convert(agent, conversion)
        self.dirty_agents.freed(agent)

    def allocate(
        self, framework_id: str, role: str, agent: AgentLedger, resources: Resources
    ) -> None:
        if resources:
            self.ledger.allocate(self.ledger.framework_role(framework_id, role), agent, resources)

    def release(
        self, framework_id: str, role: str, agent: AgentLedger, resources: Resources
    ) -> None:
        if resources:
            framework_role = self.ledger.framework_roles[framework_id][role]
            self.ledger.release(framework_role, agent, resources)
            self.ledger.drop_if_unused(framework_role)
            self.dirty_agents.freed(agent)

    def withhold(self, agent: AgentLedger, resources: Resources) -> None:
        self.ledger.withhold(agent, resources)

    def stop_withholding(self, agent: AgentLedger, resources: Resources) -> None:
        self.ledger.stop_withholding(agent, resources)
        self.dirty_agents.freed(agent)

    # Roles

    def set_weight(self, role: str, weight: float) -> None:
        self.ledger.changed[self.ledger.roles.set_weight(role, weight)] = None
        self.dirty_agents.room_grew()

    def set_quota(self, role: str, quota: Quota) -> None:
        self.ledger.roles.set_quota(role, quota)
        self.ledger.layout_version += 1
        self.dirty_agents.room_grew()

    # Frameworks

    def subscribed(self, framework_id: str) -> dict[str, FrameworkRole]:
        framework_roles = self.ledger.framework_roles.get(framework_id, {})
        return {
            role: framework_role
            for role, framework_role in framework_roles.items()
            if framework_role.subscribed
        }

    def set_roles(self, framework_id: str, roles: Mapping[str, Preferences]) -> None:
        """A role that goes must hold no offers. One that comes starts suppressed."""
        for role, framework_role in self.subscribed(framework_id).items():
            if role not in roles:
                self.suppress(framework_role)
                self.set_demand(framework_role, [], 0)
                self.forget_declines(framework_role)
                self.filters.clear(framework_role, framework_role.filters)
                framework_role.subscribed = False
                self.ledger.drop_if_unused(framework_role)
        for role, preferences in roles.items():
            framework_role = self.ledger.framework_role(framework_id, role)
            framework_role.subscribed = True
            if preferences != framework_role.preferences:
                framework_role.preferences = preferences
                self.ledger.layout_version += 1
                self._wishes_changed(framework_role)
                self.offer_tracker.wake(framework_role)

    def suppress(self, framework_role: FrameworkRole) -> None:
        if not framework_role.suppressed:
            framework_role.suppressed = True
            for earmark in self.earmarks:
                if earmark.request.framework_role is framework_role:
                    self.set_earmark(earmark.request, {})
            self._wishes_changed(framework_role)

    def unsuppress(self, framework_role: FrameworkRole) -> None:
        if framework_role.suppressed:
            self.forget_declines(framework_role)
            framework_role.suppressed = False
            self._wishes_changed(framework_role)

    def clear_filters(
        self, framework_role: FrameworkRole, agents: Iterable[AgentLedger] | None = None
    ) -> None:
        for agent in self.filters.clear(
            framework_role, framework_role.filters if agents is None else agents
        ):
            self.dirty_agents.agent_changed(agent)
            self.forget_declines(framework_role)

    def forget_declines(self, framework_role: FrameworkRole) -> None:
        """Forget what it has turned down, since its needs may have changed."""
        framework_role.hoarding = False
        if framework_role.declined:
            self.sorter.remember(framework_role, NOTHING_DECLINED)
            self.offer_tracker.wake(framework_role)

    def _wishes_changed(self, framework_role: FrameworkRole) -> None:
        self.offer_tracker.demand_changed(framework_role)
        self.ledger.note_wishes(framework_role)
        self.dirty_agents.room_grew()

    # Demand

    def set_demand(
        self, framework_role: FrameworkRole, wanted: list[tuple[Requirements, int]], now: float
    ) -> None:
        """Replace all that the framework role has asked for."""
        demand = framework_role.demand
        if demand.stated and wanted == [(r.need, r.count) for r in demand.requests]:
            return
        for gone in demand.restate(framework_role, wanted, now):
            self.set_earmark(gone, {})
        for request in demand.requests:
            self._trim_earmark(request)
        self._wishes_changed(framework_role)
        self.forget_declines(framework_role)
        self.offer_tracker.wake(framework_role)

    def launched(
        self,
        framework_role: FrameworkRole,
        agent: AgentLedger,
        resources: Resources,
        offers: Iterable[Offer],
        now: float,
        count: int = 1,
    ) -> ResourceRequest | None:
        """Lower the first request that contains the task, preferring those that `offers` serve."""
        demand = framework_role.demand
        matching = (
            request
            for request in demand.requests
            if request.need.agent_id in (None, agent.id)
            and agent.id not in request.need.avoided
            and covers(request.need.resources.quantities, resources.quantities)
        )
        served = {request for offer in offers for request in offer.units}
        request = next(matching, None)
        if request is None:
            return None
        if served and request not in served:
            request = next((other for other in matching if other in served), request)
        request.count = max(0, request.count - count)
        request.waiting_since, request.possible_at = now, NEVER_CHECKED
        request.backoff.reset()
        if request.need.distinct_agents:
            request.launched_on.add(agent)
        self._trim_earmark(request)
        if not request.count:
            demand.requests.remove(request)
        self._wishes_changed(framework_role)
        return request

    def set_earmark(
        self, request: ResourceRequest, units: Mapping[AgentLedger, int], *, is_claim: bool = False
    ) -> None:
        """With no units, it ends."""
        if request.earmark and units and request.earmark.is_claim != is_claim:
            self.set_earmark(request, {})
        earmark = request.earmark or Earmark(request, is_claim)
        changes = {
            a: n
            for a, n in (dict.fromkeys(earmark.units, 0) | dict(units)).items()
            if n != earmark.units.get(a, 0)
        }
        for agent, count in sorted(changes.items(), key=lambda change: not change[1]):
            self.earmarks.set_units(earmark, agent, count)
            self.dirty_agents.freed(agent)
        if changes:
            self.offer_tracker.demand_changed(request.framework_role)
            self.offer_tracker.wake(request.framework_role)

    def _trim_earmark(self, request: ResourceRequest) -> None:
        if (earmark := request.earmark) and earmark.count > (
            room := request.count - request.offered
        ):
            units = {}
            for agent, count in earmark.units.items():
                units[agent] = max(0, min(count, room))
                room -= count
            self.set_earmark(request, units, is_claim=earmark.is_claim)

    # Offers

    def withdraw(self, offer: Offer) -> None:
        """Its resources are available again, and stay so until the next `decide`."""
        self.offer_tracker.withdraw(offer)

    def decline(self, offer: Offer, refuse_seconds: float, now: float) -> None:
        self.withdraw(offer)
        self.sorter.turn_down(offer.framework_role, offer.resources)
        self.refuse(offer.framework_role, offer.agent, offer.resources, refuse_seconds, now)

    def refuse(
        self,
        framework_role: FrameworkRole,
        agent: AgentLedger,
        resources: Resources,
        seconds: float,
        now: float,
    ) -> None:
        if seconds and resources:
            self.filters.add(
                Filter(framework_role, agent, resources, now + max(seconds, self.settings.interval))
            )
