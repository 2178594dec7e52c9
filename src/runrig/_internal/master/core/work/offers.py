"""Outstanding offers: which agents may be offered, and sending, declining and rescinding."""

from collections.abc import Iterable, Iterator

from runrig._internal.master.core.state.agent_registry import AgentRegistry
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.framework_messages import offer_message
from runrig._internal.master.core.state.framework_registry import FrameworkRegistry
from runrig._internal.master.core.state.records import Agent, Framework
from runrig._internal.master.core.work.inverse_offers import InverseOffers
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.model import Offer
from runrig._internal.scheduling.offers.filters import refusal_seconds
from runrig.wire import mesos
from runrig.wire.scheduler import Call, Event


class Offers:
    """Carries the allocator's decisions to frameworks, and tells it which agents are open."""

    def __init__(
        self,
        context: Context,
        allocator: Allocator,
        agents: AgentRegistry,
        frameworks: FrameworkRegistry,
        inverse_offers: InverseOffers,
    ) -> None:
        self._context = context
        self._allocator = allocator
        self._agents = agents
        self._frameworks = frameworks
        self._inverse_offers = inverse_offers
        self._whitelist: frozenset[str] | None = None  # Of host names, in lower case.
        self._changed_under_cordon: dict[Agent, None] = {}

    def send(self) -> None:
        """Let the allocator decide, and tell each framework of its new and rescinded offers."""
        decisions = self._allocator.decide(self._context.now)
        if decisions.budgets_changed:
            self._context.outbox.changes.quotas = True
        for offer in decisions.rescinded:
            self.tell_rescinded(offer)
        made: dict[Framework, list[mesos.Offer]] = {}
        for offer in decisions.made:
            framework = self._frameworks.registered[offer.framework_role.framework_id]
            agent = self._agents.registered[offer.agent.id]
            made.setdefault(framework, []).append(offer_message(framework, agent, offer))
            if agent.unavailability:
                self._inverse_offers.consider(agent)
        self._context.stats.offers_sent += len(decisions.made)
        for framework, offers in made.items():
            framework.stats.offers["sent"] += len(offers)
            self._context.tell(framework, Event("OFFERS", offers=Event.Offers(tuple(offers))))

    def decline(self, framework: Framework, call: Call.Decline | Call.Accept) -> None:
        seconds = refusal_seconds(call.filters)
        for offer in self._answered(framework, call.offer_ids):
            framework.stats.offers["declined"] += 1
            self._allocator.decline(offer, seconds, self._context.now)

    def take(self, framework: Framework, ids: tuple[mesos.OfferID, ...]) -> list[Offer]:
        """Withdraw and return those of the accepted offers that the framework still holds."""
        offers = []
        for offer in self._answered(framework, ids):
            self._allocator.withdraw(offer)
            offers.append(offer)
        framework.stats.offers["accepted"] += len(offers)
        return offers

    def _answered(self, framework: Framework, ids: tuple[mesos.OfferID, ...]) -> Iterator[Offer]:
        """Yield the named offers that the framework holds, noting how long it took to answer."""
        for offer_id in ids:
            offer = self._allocator.offers.get(offer_id.value)
            if offer and offer.framework_role.framework_id == framework.id:
                self._context.stats.offer_answers.observe(self._context.now - offer.made_at)
                yield offer

    def rescind(self, offer: Offer) -> None:
        self._allocator.withdraw(offer)
        self.tell_rescinded(offer)

    def rescind_all_on(self, agent: Agent) -> None:
        for offer in list(agent.ledger.offers):
            self.rescind(offer)

    def tell_rescinded(self, offer: Offer) -> None:
        """Send RESCIND for an offer that the allocator has already withdrawn."""
        rescind = Event(type="RESCIND", rescind=Event.Rescind(mesos.OfferID(offer.id)))
        framework = self._frameworks.registered[offer.framework_role.framework_id]
        framework.stats.offers["rescinded"] += 1
        self._context.tell(framework, rescind)

    def set_whitelist(self, hostnames: frozenset[str]) -> None:
        self._whitelist = hostnames
        for agent in self._agents.registered.values():
            self.update_openness(agent)

    def update_openness(self, agent: Agent) -> None:
        """Open the agent for offers if nothing stands against it, and close it otherwise."""
        is_listed = self._whitelist is None or agent.info.hostname.lower() in self._whitelist
        is_open = is_listed and self._agents.is_active(agent) and not agent.condition.outage
        if not is_open:
            self.rescind_all_on(agent)
        elif agent.is_backed_up:
            is_open = False
        elif most := self._context.settings.max_executors_per_agent:
            commands = sum(not task.message.executor_id for task in agent.tasks.values())
            is_open = len(agent.executors) + commands < most
        if is_open != agent.ledger.open:
            self._allocator.set_open(agent.ledger, is_open)

    def workload_changed(self, agent: Agent) -> None:
        """Note that a task, an executor or an operation has come to the agent or left it."""
        self._context.outbox.changes.allocations[agent.id] = None
        if agent.id in self._agents.cordons:
            self._changed_under_cordon[agent] = None
        elif self._context.settings.max_executors_per_agent:
            self.update_openness(agent)

    def take_changed_under_cordon(self) -> Iterable[Agent]:
        """Return the cordoned agents whose workload has changed since the last call."""
        changed, self._changed_under_cordon = self._changed_under_cordon, {}
        return changed
