"""Takes the events that bear on offers, and makes and rescinds offers when asked to."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from runrig.allocation.agenda import Agenda
from runrig.allocation.bidder import Bidder, Preferences
from runrig.allocation.choice import Choice, Contest
from runrig.allocation.eligibility import Eligibility, Policy, is_large_enough
from runrig.allocation.filters import Filter, Filters
from runrig.allocation.ledger import AgentLedger, Ledger, Offer
from runrig.allocation.ranking import Contenders
from runrig.allocation.roles import Quota
from runrig.allocation.turned_down import NOTHING_TURNED_DOWN
from runrig.deadlines import Deadlines
from runrig.resources import NOTHING, Resources
from runrig.resources.conversions import Conversion
from runrig.wire import mesos

AGENTS_PER_PASS = 250  # Then others get a turn.


@dataclass(slots=True)
class Decisions:
    """The rescinded offers must be announced first."""

    rescinded: list[Offer] = field(default_factory=list)
    made: list[Offer] = field(default_factory=list)


class Allocator:
    def __init__(self, policy: Policy, offer_id_prefix: str) -> None:
        self.policy = policy
        self.ledger = Ledger()
        self.offers: OrderedDict[str, Offer] = OrderedDict()  # Oldest first.
        self._not_overdue: OrderedDict[Offer, None] = OrderedDict()
        self._offer_ids = (f"{offer_id_prefix}{serial}" for serial in itertools.count())
        self._contenders = Contenders(self.ledger, policy.unweighed_names)
        self._eligibility = Eligibility(self.ledger.roles, policy)
        self._agenda = Agenda(self._eligibility)
        self._filters = Filters()
        self._idle_turns: Deadlines[AgentLedger] = Deadlines()

    # Agents

    def add_agent(self, agent_id: str, info: mesos.AgentInfo, total: Resources) -> AgentLedger:
        """It starts closed."""
        agent = self.ledger.agents[agent_id] = AgentLedger(agent_id, info)
        self.convert(agent, Conversion(NOTHING, total))
        return agent

    def remove_agent(self, agent: AgentLedger) -> None:
        """All that it has must be available."""
        self.set_open(agent, False)
        self._filters.clear_agent(agent)
        self.convert(agent, Conversion(agent.total, NOTHING))
        del self.ledger.agents[agent.id]

    def set_open(self, agent: AgentLedger, is_open: bool) -> None:
        agent.open = is_open
        self._agenda.drop_agent(agent)
        self._idle_turns.cancel(agent)
        self._agenda.agent_changed(agent)

    def clear_filters_on(self, agent: AgentLedger) -> None:
        """For when something about it has changed that frameworks should hear of."""
        self._filters.clear_agent(agent)
        self._agenda.agent_changed(agent)

    def convert(self, agent: AgentLedger, conversion: Conversion) -> None:
        self.ledger.convert(agent, conversion)
        self._freed(agent)

    def allocate(
        self, framework_id: str, role: str, agent: AgentLedger, resources: Resources
    ) -> None:
        if resources:
            self.ledger.allocate(self.ledger.bidder(framework_id, role), agent, resources)

    def release(
        self, framework_id: str, role: str, agent: AgentLedger, resources: Resources
    ) -> None:
        if resources:
            bidder = self.ledger.bidders[framework_id][role]
            self.ledger.release(bidder, agent, resources)
            self.ledger.drop_if_unused(bidder)
            self._freed(agent)

    def withhold(self, agent: AgentLedger, resources: Resources) -> None:
        self.ledger.withhold(agent, resources)

    def stop_withholding(self, agent: AgentLedger, resources: Resources) -> None:
        self.ledger.stop_withholding(agent, resources)
        self._freed(agent)

    # Roles

    def set_weight(self, role: str, weight: float) -> None:
        self.ledger.changed[self.ledger.roles.set_weight(role, weight)] = None

    def set_quota(self, role: str, quota: Quota) -> None:
        self.ledger.roles.set_quota(role, quota)
        self._agenda.room_grew()

    # Frameworks

    def subscribed(self, framework_id: str) -> dict[str, Bidder]:
        bidders = self.ledger.bidders.get(framework_id, {})
        return {role: bidder for role, bidder in bidders.items() if bidder.subscribed}

    def set_roles(self, framework_id: str, roles: Mapping[str, Preferences]) -> None:
        """A role that goes must hold no offers. One that comes starts suppressed."""
        for role, bidder in self.subscribed(framework_id).items():
            if role not in roles:
                self.suppress(bidder)
                self.revise(bidder)
                self._filters.clear(bidder, bidder.filters)
                bidder.subscribed = False
                self.ledger.drop_if_unused(bidder)
        for role, preferences in roles.items():
            bidder = self.ledger.bidder(framework_id, role)
            if not bidder.subscribed:
                bidder.subscribed = bidder.suppressed = True
            if preferences != bidder.preferences:
                bidder.preferences = preferences
                self._wake(bidder)

    def suppress(self, bidder: Bidder) -> None:
        if not bidder.suppressed:
            bidder.suppressed = True
            self._contenders.remove(bidder)
            self._agenda.drop_bidder(bidder)

    def unsuppress(self, bidder: Bidder) -> None:
        if bidder.suppressed:
            self.revise(bidder)
            bidder.suppressed = False
            self._contenders.add(bidder)
            self._wake(bidder)

    def clear_filters(self, bidder: Bidder, agents: Iterable[AgentLedger] | None = None) -> None:
        for agent in self._filters.clear(bidder, bidder.filters if agents is None else agents):
            self._agenda.agent_changed(agent)
            self.revise(bidder)

    def revise(self, bidder: Bidder) -> None:
        """Forget what it has turned down, since its needs may have changed."""
        bidder.hoarding = False
        if bidder.turned_down:
            self._contenders.remember(bidder, NOTHING_TURNED_DOWN)
            self._wake(bidder)

    # Offers

    def withdraw(self, offer: Offer) -> None:
        """Its resources are available again, and stay so until the next `decide`."""
        self.ledger.withdraw(offer)
        self._forget(offer)

    def decline(self, offer: Offer, refuse_seconds: float, now: float) -> None:
        self.withdraw(offer)
        self.turn_down(offer.bidder, offer.resources)
        self.refuse(offer.bidder, offer.agent, offer.resources, refuse_seconds, now)

    def turn_down(self, bidder: Bidder, resources: Resources, *, hoarding: bool = False) -> None:
        bidder.hoarding = hoarding
        self._contenders.remember(bidder, bidder.turned_down.plus(resources.scalars))

    def refuse(
        self, bidder: Bidder, agent: AgentLedger, resources: Resources, seconds: float, now: float
    ) -> None:
        if seconds and resources:
            self._filters.add(
                Filter(bidder, agent, resources, now + max(seconds, self.policy.interval))
            )

    # Deciding

    def next_deadline(self) -> float:
        """When `decide` will next have something to do, if no event comes first."""
        if self._agenda and self._contenders.members:
            return -math.inf
        deadline = min(self._filters.next_expiry(), self._idle_turns.earliest())
        for oldest in self._not_overdue:
            deadline = min(deadline, oldest.made_at + self.policy.offer_hold)
            break
        if self.policy.offer_timeout and self.offers:
            deadline = min(
                deadline, next(iter(self.offers.values())).made_at + self.policy.offer_timeout
            )
        return deadline

    def decide(self, now: float) -> Decisions:
        decisions = Decisions()
        self._follow_the_clock(now, decisions)
        for _ in range(AGENTS_PER_PASS if self._contenders.members else 0):
            if (agent := self._agenda.next_agent()) is None:
                break
            self._share_out(agent, now, decisions)
        return decisions

    def _follow_the_clock(self, now: float, decisions: Decisions) -> None:
        for expired in self._filters.expire(now):
            if not expired.bidder.suppressed:
                self._agenda.agent_changed(expired.agent)
        for agent in self._idle_turns.pop_due(now):
            self._agenda.agent_changed(agent)
        while self._not_overdue:
            if (offer := next(iter(self._not_overdue))).made_at + self.policy.offer_hold > now:
                break
            del self._not_overdue[offer]
            self._agenda.agent_changed(offer.agent)
        while self.policy.offer_timeout and self.offers:
            if (
                offer := next(iter(self.offers.values()))
            ).made_at + self.policy.offer_timeout > now:
                break
            self.withdraw(offer)
            self.turn_down(offer.bidder, offer.resources, hoarding=True)
            decisions.rescinded.append(offer)

    def _share_out(self, agent: AgentLedger, now: float, decisions: Decisions) -> None:
        overdue = [offer for offer in agent.offers if offer not in self._not_overdue]
        for hoarder in dict.fromkeys([offer.bidder for offer in overdue]):
            self._take_from_hoarder([o for o in overdue if o.bidder is hoarder], now, decisions)
        while agent.available and (choice := self._choose(agent, now)):
            self._offer(agent, choice, now, decisions)
        self._agenda.drop_agent(agent)
        if overdue or agent.available:
            usable = overdue or is_large_enough(agent.available + agent.shared, self.policy.minimum)
            self._agenda.set_aside(agent, scraps=not usable)

    def _choose(self, agent: AgentLedger, now: float) -> Choice | None:
        self._contenders.refresh()
        contest = Contest(self.ledger.roles, self._contenders, self._eligibility, agent)
        eager = contest.first_eager()
        if self._contenders.waiting and not (eager and agent.last_offer_was_idle):
            if now < agent.idle_turn_at:
                if not eager:
                    self._idle_turns.set(agent, agent.idle_turn_at)
            elif idle := contest.longest_idle(eager):
                agent.idle_turn_at = now + self.policy.interval
                agent.last_offer_was_idle = True
                return idle
        if eager:
            agent.last_offer_was_idle = False
        return eager

    def _take_from_hoarder(self, offers: list[Offer], now: float, decisions: Decisions) -> None:
        hoarder, agent = offers[0].bidder, offers[0].agent
        if all(other.framework_id == hoarder.framework_id for other in self._contenders.members):
            return
        for offer in offers:  # Only on trial, since these offers may be what fills another's limit.
            self.ledger.withdraw(offer)
        self._contenders.refresh()
        hoarded = Resources.sum(offer.resources for offer in offers)
        contest = Contest(
            self.ledger.roles,
            self._contenders,
            self._eligibility,
            agent,
            hoarder.framework_id,
            hoarded,
        )
        if choice := contest.first_eager() or contest.longest_idle(None):
            for offer in offers:
                self._forget(offer)
            decisions.rescinded += offers
            self.turn_down(hoarder, hoarded, hoarding=True)
            self._offer(agent, choice, now, decisions)
        else:
            for offer in offers:
                self.ledger.offer(offer)

    def _offer(self, agent: AgentLedger, choice: Choice, now: float, decisions: Decisions) -> None:
        offer = Offer(next(self._offer_ids), choice.bidder, agent, choice.resources, now)
        self.ledger.offer(offer)
        self._contenders.note_offer(choice.bidder)
        self.offers[offer.id] = offer
        self._not_overdue[offer] = None
        decisions.made.append(offer)

    def _forget(self, offer: Offer) -> None:
        del self.offers[offer.id]
        self._not_overdue.pop(offer, None)
        self._freed(offer.agent)

    def _freed(self, agent: AgentLedger) -> None:
        self._agenda.agent_changed(agent)
        self._agenda.room_grew()

    def _wake(self, bidder: Bidder) -> None:
        if not bidder.suppressed:
            self._agenda.wake(bidder)
