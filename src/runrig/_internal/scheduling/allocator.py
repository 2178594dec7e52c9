"""The allocator: the one entrance for all that bears on offers.

Its methods record an event, and mark what the event may have changed. None makes an offer. The
caller calls `decide` after a batch of events, or at `next_deadline`, and sends what that returns.

`decide` does not scan the cluster. It first acts on the clock, for filters that have ended and
offers that are overdue, and then takes agents from `DirtyAgents` one at a time. On each, it

1. offers the room that has gathered for earmarks;
2. passes an overdue offer to another framework, if one can use it;
3. offers what is free to whomever the `OfferSelector` picks, until nobody wants the rest.

It stops after a bounded amount of work, and `next_deadline` then says to call it again at once.
"""

import math
from collections.abc import Iterable, Mapping

from runrig._internal.base.deadlines import Deadlines
from runrig._internal.resources import NOTHING, Resources
from runrig._internal.resources.conversions import Conversion
from runrig._internal.resources.quantities import covers
from runrig._internal.scheduling.earmarks import Earmarks
from runrig._internal.scheduling.ledger import Ledger
from runrig._internal.scheduling.model import (
    NEVER_CHECKED,
    NOTHING_DECLINED,
    AgentLedger,
    Earmark,
    Filter,
    FrameworkRole,
    Offer,
    Preferences,
    Requirements,
    ResourceRequest,
)
from runrig._internal.scheduling.offers.delivery import EarmarkDelivery
from runrig._internal.scheduling.offers.dirty_agents import DirtyAgents
from runrig._internal.scheduling.offers.eligibility import Eligibility, is_large_enough
from runrig._internal.scheduling.offers.filters import Filters
from runrig._internal.scheduling.offers.selector import OfferSelector, Selection
from runrig._internal.scheduling.offers.sorter import DRFSorter
from runrig._internal.scheduling.offers.tracker import Decisions, OfferTracker
from runrig._internal.scheduling.quota import is_past_a_budget
from runrig._internal.scheduling.roles import Quota
from runrig._internal.scheduling.settings import AllocatorSettings
from runrig._internal.scheduling.waivers import Parent
from runrig.wire import mesos

_STEPS_PER_CALL = 500  # Agents looked at and offers made in one `decide`.
_REQUESTS_PER_STEP = 50  # An offer to a framework with a long demand is that much more work.


class Allocator:
    """Keeps the ledger, and decides who is offered what."""

    def __init__(self, settings: AllocatorSettings, offer_id_prefix: str) -> None:
        self.settings = settings
        self.ledger = ledger = Ledger(settings.excluded_from_shares, settings.usage_half_life)
        self.earmarks = Earmarks(ledger)
        self.parents: dict[str, list[Parent]] = {}  # By the id of their agent.
        self.sorter = sorter = DRFSorter(ledger, settings.minimum)
        self.eligibility = eligibility = Eligibility(ledger, sorter, settings)
        self.dirty_agents = dirty = DirtyAgents(eligibility)
        self.offer_tracker = OfferTracker(ledger, dirty, sorter, offer_id_prefix)
        self.selector = OfferSelector(ledger.roles, sorter, eligibility, dirty)
        self._filters = Filters()
        self._delivery = EarmarkDelivery(self.earmarks, eligibility, dirty, self.offer_tracker)
        self._idle_offers_due: Deadlines[AgentLedger] = Deadlines()
        self._spent_version = ledger.usage.spent_version  # The last that `decide` has acted on.

    @property
    def offers(self) -> Mapping[str, Offer]:
        """The outstanding offers by id, oldest first."""
        return self.offer_tracker.offers

    # Agents

    def add_agent(self, agent_id: str, info: mesos.AgentInfo, total: Resources) -> AgentLedger:
        """Add an agent to the ledger. Nothing of it is offered until `set_open`."""
        agent = self.ledger.agents[agent_id] = AgentLedger(agent_id, info)
        if total:
            self.convert(agent, Conversion(NOTHING, total))
        return agent

    def remove_agent(self, agent: AgentLedger) -> None:
        """Remove an agent from the ledger. All that it has must be available."""
        self.set_open(agent, False)
        self._filters.clear_agent(agent)
        self.convert(agent, Conversion(agent.total, NOTHING))
        del self.ledger.agents[agent.id]

    def set_open(self, agent: AgentLedger, is_open: bool) -> None:
        """Say whether the agent's resources may be offered. Its earmarks end either way."""
        agent.open = is_open
        self.ledger.layout_version += 1
        self.dirty_agents.drop_agent(agent)
        self.dirty_agents.agent_changed(agent)
        for earmark in list(agent.earmarks):
            self._remove_earmark_from(earmark, agent)

    def set_takes_jobs(self, agent: AgentLedger, takes_jobs: bool) -> None:
        """Say whether the job queue may be offered the agent. It must hold no offer there."""
        agent.takes_jobs = takes_jobs
        self.ledger.layout_version += 1
        self.dirty_agents.agent_changed(agent)
        for earmark in list(agent.earmarks):
            if earmark.request.framework_role.preferences.runs_jobs:
                self._remove_earmark_from(earmark, agent)

    def clear_filters_on(self, agent: AgentLedger) -> None:
        """End all filters on an agent, since it has changed in a way that frameworks should see."""
        self._filters.clear_agent(agent)
        self.dirty_agents.agent_changed(agent)

    def convert(self, agent: AgentLedger, conversion: Conversion) -> None:
        """Change what the agent has, as by a reservation. All that goes must be available."""
        if "gpus" in conversion.before.scalars or "gpus" in conversion.after.scalars:
            self.dirty_agents.drop_agent(agent)
        self.ledger.convert(agent, conversion)
        self.dirty_agents.freed(agent)

    def allocate(
        self, framework_id: str, role: str, agent: AgentLedger, resources: Resources, user: str = ""
    ) -> FrameworkRole | None:
        """Give available resources to a user's task or executor. Withdraw their offer first.

        Return who now holds them, or None if they are empty.
        """
        if not resources:
            return None
        framework_role = self.ledger.framework_role(framework_id, role)
        self.ledger.allocate(framework_role, agent, resources, user)
        return framework_role

    def release(
        self, framework_id: str, role: str, agent: AgentLedger, resources: Resources, user: str = ""
    ) -> None:
        """Make allocated resources available again."""
        if resources:
            framework_role = self.ledger.framework_roles[framework_id][role]
            self.ledger.release(framework_role, agent, resources, user)
            self.ledger.drop_if_unused(framework_role)
            self.dirty_agents.freed(agent)

    def withhold(self, agent: AgentLedger, resources: Resources) -> None:
        """Keep available resources from being offered, until `stop_withholding`."""
        self.ledger.withhold(agent, resources)

    def stop_withholding(self, agent: AgentLedger, resources: Resources) -> None:
        self.ledger.stop_withholding(agent, resources)
        self.dirty_agents.freed(agent)

    # Roles

    def set_weight(self, role: str, weight: float | None) -> None:
        """Set a role's weight, or with None remove it."""
        self.ledger.stale_ranks[self.ledger.roles.set_weight(role, weight or 1.0)] = None
        if weight is None:
            self.ledger.roles.remove_weight(role)
        self.sorter.review_pools(role)
        self.dirty_agents.quota_changed()

    def set_quota(self, role: str, quota: Quota) -> None:
        had_members = bool(self.ledger.roles.with_members)
        self.ledger.set_quota(role, quota)
        self.sorter.review_pools(
            role if had_members == bool(self.ledger.roles.with_members) else ""
        )
        for framework_role in self.ledger.requesting:
            framework_role.demand.changed()  # Its users may be alike no longer.
        self.dirty_agents.quota_changed()

    # Frameworks

    def set_owner(self, framework_id: str, user: str) -> None:
        """Say whose a new framework is, before it has any role. With "", forget that."""
        if user:
            self.ledger.owners[framework_id] = user
        else:
            self.ledger.owners.pop(framework_id, None)

    def subscribed(self, framework_id: str) -> dict[str, FrameworkRole]:
        """Return the framework's present roles, by name."""
        by_role = self.ledger.framework_roles.get(framework_id, {})
        return {role: each for role, each in by_role.items() if each.subscribed}

    def set_roles(self, framework_id: str, roles: Mapping[str, Preferences]) -> None:
        """Replace the framework's roles.

        A role that goes must hold no offers. One that comes starts suppressed.
        """
        for role, framework_role in self.subscribed(framework_id).items():
            if role not in roles:
                self.suppress(framework_role)
                self.set_demand(framework_role, [], 0)
                self.forget_declines(framework_role)
                self._filters.clear(framework_role, framework_role.filters)
                framework_role.subscribed = False
                self.ledger.drop_if_unused(framework_role)
        for role, preferences in roles.items():
            framework_role = self.ledger.framework_role(framework_id, role)
            framework_role.subscribed = True
            if preferences != framework_role.preferences:
                framework_role.preferences = preferences
                self.ledger.layout_version += 1
                self._demand_changed(framework_role)
                self.offer_tracker.wake(framework_role)

    def suppress(self, framework_role: FrameworkRole) -> None:
        """Make it no more offers, and end its earmarks."""
        if not framework_role.suppressed:
            framework_role.suppressed = True
            self._end_earmarks_of(framework_role)
            self._demand_changed(framework_role)

    def set_admitted(self, framework_role: FrameworkRole, admitted: bool) -> None:
        """Say whether its role admits its owner. If not, it is as if it had suppressed offers."""
        framework_role.admitted = admitted
        if admitted:
            self.forget_declines(framework_role)
        else:
            self._end_earmarks_of(framework_role)
        self._demand_changed(framework_role)

    def _end_earmarks_of(self, framework_role: FrameworkRole) -> None:
        for earmark in self.earmarks:
            if earmark.request.framework_role is framework_role:
                self.set_earmark(earmark.request, {})

    def unsuppress(self, framework_role: FrameworkRole) -> None:
        if framework_role.suppressed:
            self.forget_declines(framework_role)
            framework_role.suppressed = False
            self._demand_changed(framework_role)

    def clear_filters(
        self, framework_role: FrameworkRole, agents: Iterable[AgentLedger] | None = None
    ) -> None:
        """End its filters on these agents, or on all."""
        if agents is None:
            agents = framework_role.filters
        for agent in self._filters.clear(framework_role, agents):
            self.dirty_agents.agent_changed(agent)
            self.forget_declines(framework_role)

    def forget_declines(self, framework_role: FrameworkRole) -> None:
        """Treat it as eager for anything again, since its needs may have changed."""
        framework_role.hoarding = False
        if framework_role.declined:
            self.sorter.set_declined(framework_role, NOTHING_DECLINED)
            self.offer_tracker.wake(framework_role)

    # Demand and earmarks

    def set_demand(
        self, framework_role: FrameworkRole, wanted: list[tuple[Requirements, int]], now: float
    ) -> None:
        """Replace all that the framework has requested in the role."""
        demand = framework_role.demand
        if demand.stated and wanted == [(r.need, r.count) for r in demand.requests]:
            return
        for gone in demand.restate(framework_role, wanted, now):
            self.set_earmark(gone, {})
        for request in demand.requests:
            self._trim_earmark(request)
        self._demand_changed(framework_role)
        self.forget_declines(framework_role)
        self.offer_tracker.wake(framework_role)

    def set_parents(self, by_agent: dict[str, list[Parent]]) -> None:
        """Replace the tasks whose children wait. One that stays keeps the time since when."""
        known = {parent.task_id: parent for each in self.parents.values() for parent in each}
        parents = {
            agent_id: [known.get(parent.task_id, parent) for parent in each]
            for agent_id, each in by_agent.items()
        }
        if parents != self.parents:
            self.parents = parents
            self.dirty_agents.quota_changed()

    def launched(
        self,
        framework_role: FrameworkRole,
        agent: AgentLedger,
        resources: Resources,
        offers: Iterable[Offer],
        now: float,
        count: int = 1,
        user: str = "",
    ) -> ResourceRequest | None:
        """Take `count` launched tasks off the request that they meet, and return it, if any.

        That is the first request of their `user` which contains such a task, preferring those that
        `offers` serve.
        """
        demand = framework_role.demand
        matching = (
            request
            for request in demand.requests
            if request.need.user in (user, "")
            and request.need.agent_id in (None, agent.id)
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
        request.waiting_since, request.feasibility = now, NEVER_CHECKED
        request.backoff.reset()
        if request.need.distinct_agents:
            request.launched_on.add(agent)
        self._trim_earmark(request)
        if not request.count:
            demand.requests.remove(request)
        self._demand_changed(framework_role)
        return request

    def set_earmark(
        self, request: ResourceRequest, units: Mapping[AgentLedger, int], *, is_claim: bool = False
    ) -> None:
        """Replace the request's earmark. With no units, it ends."""
        if request.earmark and units and request.earmark.is_claim != is_claim:
            self.set_earmark(request, {})
        earmark = request.earmark or Earmark(request, is_claim)
        wanted = dict.fromkeys(earmark.units, 0) | dict(units)
        changed = [agent for agent, count in wanted.items() if count != earmark.units.get(agent, 0)]
        changed.sort(key=lambda agent: not wanted[agent])  # Removals last, or it could end midway.
        for agent in changed:
            self.earmarks.set_units(earmark, agent, wanted[agent])
            self.dirty_agents.freed(agent)
        if changed:
            self.offer_tracker.demand_changed(request.framework_role)
            self.offer_tracker.wake(request.framework_role)

    def waive_margin(self, earmark: Earmark, agents: set[AgentLedger]) -> None:
        """Say on which agents the earmark may take the margin of free GPUs."""
        for agent in agents:
            if agent not in earmark.margin_waived:
                self.dirty_agents.agent_changed(agent)
        earmark.margin_waived = agents

    def _trim_earmark(self, request: ResourceRequest) -> None:
        """Cut its earmark down to the units that are still wanted and not offered."""
        earmark, wanted = request.earmark, request.count - request.offered
        if earmark and earmark.count > wanted:
            units = {}
            for agent, count in earmark.units.items():
                units[agent] = max(0, min(count, wanted))
                wanted -= count
            self.set_earmark(request, units, is_claim=earmark.is_claim)

    def _remove_earmark_from(self, earmark: Earmark, agent: AgentLedger) -> None:
        """End its units on one agent. A gang's earmark ends whole."""
        staying = {} if earmark.request.need.gang else earmark.units | {agent: 0}
        self.set_earmark(earmark.request, staying, is_claim=earmark.is_claim)

    def _demand_changed(self, framework_role: FrameworkRole) -> None:
        self.offer_tracker.demand_changed(framework_role)
        self.ledger.index_demand(framework_role)
        if len(framework_role.role.users) > 1:  # The queue ranks there as its next user does.
            self.ledger.stale_ranks[framework_role] = None
        self.dirty_agents.quota_changed()  # A guarantee that is wanted less may be lent more.

    # Answers to offers

    def withdraw(self, offer: Offer) -> None:
        """End an offer. Its resources are available again, and stay so until the next `decide`."""
        self.offer_tracker.withdraw(offer)

    def decline(self, offer: Offer, refuse_seconds: float, now: float) -> None:
        """End an offer, and remember that its framework did not want it."""
        self.withdraw(offer)
        self.sorter.note_decline(offer.framework_role, offer.resources)
        self.refuse(offer.framework_role, offer.agent, offer.resources, refuse_seconds, now)

    def refuse(
        self,
        framework_role: FrameworkRole,
        agent: AgentLedger,
        resources: Resources,
        seconds: float,
        now: float,
    ) -> None:
        """Add a filter, which lasts for at least the allocation interval. Zero seconds add none."""
        if seconds and resources:
            until = now + max(seconds, self.settings.interval)
            self._filters.add(Filter(framework_role, agent, resources, until))

    # Making offers

    def next_deadline(self) -> float:
        """Return when `decide` will next have something to do, if no event comes first."""
        usage = self.ledger.usage
        if self.dirty_agents and (self.sorter.members or self.earmarks):
            return -math.inf
        if usage.spent_version != self._spent_version:
            return -math.inf
        tracker, settings = self.offer_tracker, self.settings
        deadline = min(
            self._filters.next_expiry(), self._idle_offers_due.earliest(), usage.next_deadline()
        )
        if tracker.not_overdue:
            deadline = min(deadline, next(iter(tracker.not_overdue)).made_at + settings.offer_hold)
        if settings.offer_timeout:
            deadline = min(deadline, tracker.oldest_made_at() + settings.offer_timeout)
        return deadline

    def decide(self, now: float) -> Decisions:
        """Make and rescind offers, and return them for the caller to send."""
        decisions, steps = Decisions(), 0
        self._follow_budgets(now, decisions)
        self._expire(now, decisions)
        self._delivery.retry(now, decisions)
        while steps < _STEPS_PER_CALL and (self.sorter.members or self.earmarks):
            if (agent := self.dirty_agents.next_agent()) is None:
                break
            steps += 1 + self._offer_agent(agent, now, decisions)
        return decisions

    def _follow_budgets(self, now: float, decisions: Decisions) -> None:
        """End the offers and earmarks under a spent budget, and wake those whose has turned."""
        usage = self.ledger.usage
        usage.set_time(now)
        if usage.spent_version == self._spent_version:
            return
        self._spent_version, decisions.budgets_changed = usage.spent_version, True
        self.dirty_agents.quota_changed()
        for offer in [each for each in self.offers.values() if is_past_a_budget(self.ledger, each)]:
            self.withdraw(offer)
            decisions.rescinded.append(offer)
        for earmark in self.earmarks:
            request = earmark.request
            if usage.spent_budget(request.framework_role.role.name, request.user):
                self.set_earmark(request, {})

    def _expire(self, now: float, decisions: Decisions) -> None:
        """Act on every deadline that has passed."""
        tracker, settings = self.offer_tracker, self.settings
        for expired in self._filters.expire(now):
            if expired.framework_role.admitted and not expired.framework_role.suppressed:
                self.dirty_agents.agent_changed(expired.agent)
        for agent in self._idle_offers_due.pop_due(now):
            self.dirty_agents.agent_changed(agent)
        while tracker.not_overdue:
            offer = next(iter(tracker.not_overdue))
            if offer.made_at + settings.offer_hold > now:
                break
            del tracker.not_overdue[offer]
            self.dirty_agents.agent_changed(offer.agent)
            if offer.earmarked:
                self._rescind_unanswered(offer, decisions)
        while settings.offer_timeout and tracker.oldest_made_at() + settings.offer_timeout <= now:
            self._rescind_unanswered(next(iter(tracker.offers.values())), decisions)

    def _rescind_unanswered(self, offer: Offer, decisions: Decisions) -> None:
        self.offer_tracker.withdraw(offer)
        self.sorter.note_decline(offer.framework_role, offer.resources, hoarding=True)
        decisions.rescinded.append(offer)

    def _offer_agent(self, agent: AgentLedger, now: float, decisions: Decisions) -> int:
        """Offer all that anybody may have on one agent. Return how many steps that took."""
        if self.earmarks:
            self._delivery.look_at(agent, now, decisions)

        not_overdue = self.offer_tracker.not_overdue
        overdue = [offer for offer in agent.offers if offer not in not_overdue]
        for hoarder in dict.fromkeys([each.framework_role for each in overdue]) if overdue else ():
            hoarded = [offer for offer in overdue if offer.framework_role is hoarder]
            self._take_from_hoarder(hoarded, now, decisions)

        steps = 0
        if agent.available and self._may_have_a_taker(agent):
            while agent.available and (selection := self._select(agent, now)):
                self._make_offers(agent, selection, now, decisions)
                steps += 1 + len(selection.framework_role.demand.requests) // _REQUESTS_PER_STEP
                if steps >= _STEPS_PER_CALL:  # With tiny units, one agent can take very long.
                    self.dirty_agents.agent_changed(agent)
                    return steps

        self.dirty_agents.drop_agent(agent)
        if overdue or agent.available:
            may_add_a_volume = agent.offers and not agent.available.plain
            usable = is_large_enough(agent.free, self.settings.minimum)
            self.dirty_agents.set_aside(
                agent, below_minimum=not (usable or overdue or may_add_a_volume)
            )
        return steps

    def _may_have_a_taker(self, agent: AgentLedger) -> bool:
        """Return False if the agent is unchanged, and none of the few who have woken can use it.

        Everybody else has passed it over already.
        """
        if (woken := self.dirty_agents.only_candidates()) is None:
            return True
        self.selector.open(agent)
        return any(map(self.selector.could_take, woken))

    def _select(self, agent: AgentLedger, now: float) -> Selection | None:
        """Pick who is next offered the agent: somebody eager, or now and then somebody idle.

        The idle get it at most once in an interval, and never twice running while one is eager.
        """
        self.selector.open(agent)
        eager = self.selector.first_eager()
        if self.sorter.decliners and not (eager and agent.last_offer_was_idle):
            if now < agent.next_idle_offer_at:
                if not eager:
                    self._idle_offers_due.set(agent, agent.next_idle_offer_at)
            elif idle := self.selector.longest_idle(eager):
                agent.next_idle_offer_at = now + self.settings.interval
                agent.last_offer_was_idle = True
                return idle
        if eager:
            agent.last_offer_was_idle = False
        return eager

    def _take_from_hoarder(self, offers: list[Offer], now: float, decisions: Decisions) -> None:
        """Rescind one framework's overdue offers on one agent, if another can use some of them."""
        hoarder, agent = offers[0].framework_role, offers[0].agent
        if all(other.framework_id == hoarder.framework_id for other in self.sorter.members):
            return
        for offer in offers:  # Only on trial, since these offers may be what fills another's limit.
            self.ledger.withdraw(offer)
        hoarded = Resources.sum(offer.resources for offer in offers)
        self.selector.open(agent, hoarder.framework_id, hoarded)
        if selection := self.selector.first_eager() or self.selector.longest_idle(None):
            for offer in offers:
                self.offer_tracker.forget(offer)
            decisions.rescinded += offers
            self.sorter.note_decline(hoarder, hoarded, hoarding=True)
            self._make_offers(agent, selection, now, decisions)
        else:
            for offer in offers:
                self.ledger.offer(offer)

    def _make_offers(
        self, agent: AgentLedger, selection: Selection, now: float, decisions: Decisions
    ) -> None:
        """Offer what was selected. A gang may take other agents too."""
        tracker, taker = self.offer_tracker, selection.framework_role
        if selection.request is None or selection.placement is None:
            tracker.make(taker, agent, selection.resources, now, decisions)
            return
        for placed_on, (resources, units) in selection.placement.items():
            offer = tracker.make(taker, placed_on, resources, now, decisions)
            tracker.serve(offer, selection.request, units)
