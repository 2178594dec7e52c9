"""A pass of the allocator: acting on the clock, then sharing out the agents on the agenda."""

import math

from runrig._internal.base.deadlines import Deadlines
from runrig._internal.resources import Resources
from runrig._internal.scheduling.earmarks import Earmarks
from runrig._internal.scheduling.ledger import Ledger
from runrig._internal.scheduling.model import AgentLedger, Offer
from runrig._internal.scheduling.offers.delivery import EarmarkDelivery
from runrig._internal.scheduling.offers.dirty_agents import DirtyAgents
from runrig._internal.scheduling.offers.eligibility import Eligibility, is_large_enough
from runrig._internal.scheduling.offers.filters import Filters
from runrig._internal.scheduling.offers.selector import OfferSelector, Selection
from runrig._internal.scheduling.offers.sorter import DRFSorter
from runrig._internal.scheduling.offers.tracker import Decisions, OfferTracker
from runrig._internal.scheduling.settings import AllocatorSettings

_STEPS_PER_PASS = 500  # Agents looked at and offers made. Then others get a turn.
_REQUESTS_PER_STEP = 50  # An offer to a framework role with a long demand is that much more work.


class Dispatcher:
    def __init__(self, policy: AllocatorSettings, offer_id_prefix: str) -> None:
        self.settings = policy
        self.ledger = ledger = Ledger(policy.excluded_from_shares)
        self.sorter = DRFSorter(ledger, policy.excluded_from_shares, policy.minimum)
        self.eligibility = Eligibility(ledger, policy)
        self.dirty_agents = DirtyAgents(self.eligibility)
        self.offer_tracker = OfferTracker(ledger, self.dirty_agents, self.sorter, offer_id_prefix)
        self.earmarks = Earmarks(ledger)
        self.filters = Filters()
        self.selector = OfferSelector(
            ledger.roles, self.sorter, self.eligibility, self.dirty_agents
        )
        self._delivery = EarmarkDelivery(
            self.earmarks, self.eligibility, self.dirty_agents, self.offer_tracker
        )
        self._idle_turns: Deadlines[AgentLedger] = Deadlines()

    def next_deadline(self) -> float:
        """When `decide` will next have something to do, if no event comes first."""
        if self.dirty_agents and (self.sorter.members or self.earmarks):
            return -math.inf
        deadline = min(self.filters.next_expiry(), self._idle_turns.earliest())
        if self.offer_tracker.not_overdue:
            deadline = min(
                deadline,
                next(iter(self.offer_tracker.not_overdue)).made_at + self.settings.offer_hold,
            )
        if self.settings.offer_timeout:
            deadline = min(
                deadline, self.offer_tracker.oldest_made_at() + self.settings.offer_timeout
            )
        return deadline

    def decide(self, now: float) -> Decisions:
        decisions, steps = Decisions(), 0
        self._follow_the_clock(now, decisions)
        self._delivery.retry(now, decisions)
        while steps < _STEPS_PER_PASS and (self.sorter.members or self.earmarks):
            if (agent := self.dirty_agents.next_agent()) is None:
                break
            steps += 1 + self._share_out(agent, now, decisions)
        return decisions

    def _follow_the_clock(self, now: float, decisions: Decisions) -> None:
        book, policy = self.offer_tracker, self.settings
        for expired in self.filters.expire(now):
            if not expired.framework_role.suppressed:
                self.dirty_agents.agent_changed(expired.agent)
        for agent in self._idle_turns.pop_due(now):
            self.dirty_agents.agent_changed(agent)
        while (
            book.not_overdue
            and (offer := next(iter(book.not_overdue))).made_at + policy.offer_hold <= now
        ):
            del book.not_overdue[offer]
            self.dirty_agents.agent_changed(offer.agent)
            if offer.earmarked:
                self._let_lapse(offer, decisions)
        while policy.offer_timeout and book.oldest_made_at() + policy.offer_timeout <= now:
            self._let_lapse(next(iter(book.offers.values())), decisions)

    def _let_lapse(self, offer: Offer, decisions: Decisions) -> None:
        self.offer_tracker.withdraw(offer)
        self.sorter.turn_down(offer.framework_role, offer.resources, hoarding=True)
        decisions.rescinded.append(offer)

    def _share_out(self, agent: AgentLedger, now: float, decisions: Decisions) -> int:
        """Return how many steps the offers took."""
        steps, not_overdue = 0, self.offer_tracker.not_overdue
        if self.earmarks:
            self._delivery.look_at(agent, now, decisions)
        overdue = [offer for offer in agent.offers if offer not in not_overdue]
        for hoarder in dict.fromkeys([offer.framework_role for offer in overdue]):
            self._take_from_hoarder(
                [o for o in overdue if o.framework_role is hoarder], now, decisions
            )
        if agent.available and self._may_have_a_taker(agent):
            while agent.available and (choice := self._choose(agent, now)):
                self._offer(agent, choice, now, decisions)
                steps += 1 + len(choice.framework_role.demand.requests) // _REQUESTS_PER_STEP
                if steps >= _STEPS_PER_PASS:  # Tiny units can make one agent's turn very long.
                    self.dirty_agents.agent_changed(agent)
                    return steps
        self.dirty_agents.drop_agent(agent)
        if overdue or agent.available:
            may_add_a_volume = agent.offers and not agent.available.plain
            usable = is_large_enough(agent.available + agent.shared, self.settings.minimum)
            self.dirty_agents.set_aside(agent, scraps=not (usable or overdue or may_add_a_volume))
        return steps

    def _may_have_a_taker(self, agent: AgentLedger) -> bool:
        """All but those who have woken since have passed over an unchanged agent already."""
        if (woken := self.dirty_agents.only_candidates()) is None:
            return True
        self.selector.open(agent)
        return any(self.selector.bid(framework_role, eager=None) for framework_role in woken)

    def _choose(self, agent: AgentLedger, now: float) -> Selection | None:
        self.selector.open(agent)
        eager = self.selector.first_eager()
        if self.sorter.waiting and not (eager and agent.last_offer_was_idle):
            if now < agent.idle_turn_at:
                if not eager:
                    self._idle_turns.set(agent, agent.idle_turn_at)
            elif idle := self.selector.longest_idle(eager):
                agent.idle_turn_at = now + self.settings.interval
                agent.last_offer_was_idle = True
                return idle
        if eager:
            agent.last_offer_was_idle = False
        return eager

    def _take_from_hoarder(self, offers: list[Offer], now: float, decisions: Decisions) -> None:
        hoarder, agent = offers[0].framework_role, offers[0].agent
        if all(other.framework_id == hoarder.framework_id for other in self.sorter.members):
            return
        for offer in offers:  # Only on trial, since these offers may be what fills another's limit.
            self.ledger.withdraw(offer)
        hoarded = Resources.sum(offer.resources for offer in offers)
        self.selector.open(agent, hoarder.framework_id, hoarded)
        if choice := self.selector.first_eager() or self.selector.longest_idle(None):
            for offer in offers:
                self.offer_tracker.forget(offer)
            decisions.rescinded += offers
            self.sorter.turn_down(hoarder, hoarded, hoarding=True)
            self._offer(agent, choice, now, decisions)
        else:
            for offer in offers:
                self.ledger.offer(offer)

    def _offer(
        self, agent: AgentLedger, choice: Selection, now: float, decisions: Decisions
    ) -> None:
        if choice.request is None or choice.placement is None:
            self.offer_tracker.make(choice.framework_role, agent, choice.resources, now, decisions)
            return
        for place, (resources, units) in choice.placement.items():
            offer = self.offer_tracker.make(choice.framework_role, place, resources, now, decisions)
            self.offer_tracker.serve(offer, choice.request, units)
