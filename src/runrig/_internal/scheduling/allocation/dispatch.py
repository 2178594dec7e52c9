"""A pass of the allocator: acting on the clock, then sharing out the agents on the agenda."""

import math

from runrig._internal.base.deadlines import Deadlines
from runrig._internal.resources import Resources
from runrig._internal.scheduling.allocation.agenda import Agenda
from runrig._internal.scheduling.allocation.book import Book, Decisions
from runrig._internal.scheduling.allocation.choice import Choice, Contest
from runrig._internal.scheduling.allocation.delivery import Delivery
from runrig._internal.scheduling.allocation.earmarks import Earmarks
from runrig._internal.scheduling.allocation.eligibility import Eligibility, Policy, is_large_enough
from runrig._internal.scheduling.allocation.filters import Filters
from runrig._internal.scheduling.allocation.ledger import AgentLedger, Ledger, Offer
from runrig._internal.scheduling.allocation.ranking import Contenders

_STEPS_PER_PASS = 500  # Agents looked at and offers made. Then others get a turn.
_REQUESTS_PER_STEP = 50  # An offer to a framework role with a long demand is that much more work.


class Dispatcher:
    def __init__(self, policy: Policy, offer_id_prefix: str) -> None:
        self.policy = policy
        self.ledger = ledger = Ledger(policy.unweighed_names)
        self.contenders = Contenders(ledger, policy.unweighed_names, policy.minimum)
        self.eligibility = Eligibility(ledger, policy)
        self.agenda = Agenda(self.eligibility)
        self.book = Book(ledger, self.agenda, self.contenders, offer_id_prefix)
        self.earmarks = Earmarks(ledger)
        self.filters = Filters()
        self.contest = Contest(ledger.roles, self.contenders, self.eligibility, self.agenda)
        self._delivery = Delivery(self.earmarks, self.eligibility, self.agenda, self.book)
        self._idle_turns: Deadlines[AgentLedger] = Deadlines()

    def next_deadline(self) -> float:
        """When `decide` will next have something to do, if no event comes first."""
        if self.agenda and (self.contenders.members or self.earmarks):
            return -math.inf
        deadline = min(self.filters.next_expiry(), self._idle_turns.earliest())
        if self.book.not_overdue:
            deadline = min(
                deadline, next(iter(self.book.not_overdue)).made_at + self.policy.offer_hold
            )
        if self.policy.offer_timeout:
            deadline = min(deadline, self.book.oldest_made_at() + self.policy.offer_timeout)
        return deadline

    def decide(self, now: float) -> Decisions:
        decisions, steps = Decisions(), 0
        self._follow_the_clock(now, decisions)
        self._delivery.retry(now, decisions)
        while steps < _STEPS_PER_PASS and (self.contenders.members or self.earmarks):
            if (agent := self.agenda.next_agent()) is None:
                break
            steps += 1 + self._share_out(agent, now, decisions)
        return decisions

    def _follow_the_clock(self, now: float, decisions: Decisions) -> None:
        book, policy = self.book, self.policy
        for expired in self.filters.expire(now):
            if not expired.framework_role.suppressed:
                self.agenda.agent_changed(expired.agent)
        for agent in self._idle_turns.pop_due(now):
            self.agenda.agent_changed(agent)
        while (
            book.not_overdue
            and (offer := next(iter(book.not_overdue))).made_at + policy.offer_hold <= now
        ):
            del book.not_overdue[offer]
            self.agenda.agent_changed(offer.agent)
            if offer.earmarked:
                self._let_lapse(offer, decisions)
        while policy.offer_timeout and book.oldest_made_at() + policy.offer_timeout <= now:
            self._let_lapse(next(iter(book.offers.values())), decisions)

    def _let_lapse(self, offer: Offer, decisions: Decisions) -> None:
        self.book.withdraw(offer)
        self.contenders.turn_down(offer.framework_role, offer.resources, hoarding=True)
        decisions.rescinded.append(offer)

    def _share_out(self, agent: AgentLedger, now: float, decisions: Decisions) -> int:
        """Return how many steps the offers took."""
        steps, not_overdue = 0, self.book.not_overdue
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
                    self.agenda.agent_changed(agent)
                    return steps
        self.agenda.drop_agent(agent)
        if overdue or agent.available:
            may_add_a_volume = agent.offers and not agent.available.plain
            usable = is_large_enough(agent.available + agent.shared, self.policy.minimum)
            self.agenda.set_aside(agent, scraps=not (usable or overdue or may_add_a_volume))
        return steps

    def _may_have_a_taker(self, agent: AgentLedger) -> bool:
        """All but those who have woken since have passed over an unchanged agent already."""
        if (woken := self.agenda.only_candidates()) is None:
            return True
        self.contest.open(agent)
        return any(self.contest.bid(framework_role, eager=None) for framework_role in woken)

    def _choose(self, agent: AgentLedger, now: float) -> Choice | None:
        self.contest.open(agent)
        eager = self.contest.first_eager()
        if self.contenders.waiting and not (eager and agent.last_offer_was_idle):
            if now < agent.idle_turn_at:
                if not eager:
                    self._idle_turns.set(agent, agent.idle_turn_at)
            elif idle := self.contest.longest_idle(eager):
                agent.idle_turn_at = now + self.policy.interval
                agent.last_offer_was_idle = True
                return idle
        if eager:
            agent.last_offer_was_idle = False
        return eager

    def _take_from_hoarder(self, offers: list[Offer], now: float, decisions: Decisions) -> None:
        hoarder, agent = offers[0].framework_role, offers[0].agent
        if all(other.framework_id == hoarder.framework_id for other in self.contenders.members):
            return
        for offer in offers:  # Only on trial, since these offers may be what fills another's limit.
            self.ledger.withdraw(offer)
        hoarded = Resources.sum(offer.resources for offer in offers)
        self.contest.open(agent, hoarder.framework_id, hoarded)
        if choice := self.contest.first_eager() or self.contest.longest_idle(None):
            for offer in offers:
                self.book.forget(offer)
            decisions.rescinded += offers
            self.contenders.turn_down(hoarder, hoarded, hoarding=True)
            self._offer(agent, choice, now, decisions)
        else:
            for offer in offers:
                self.ledger.offer(offer)

    def _offer(self, agent: AgentLedger, choice: Choice, now: float, decisions: Decisions) -> None:
        if choice.request is None or choice.placement is None:
            self.book.make(choice.framework_role, agent, choice.resources, now, decisions)
            return
        for place, (resources, units) in choice.placement.items():
            offer = self.book.make(choice.framework_role, place, resources, now, decisions)
            self.book.serve(offer, choice.request, units)
