"""Inverse offers: asking frameworks to leave an agent that is due for maintenance."""

from collections.abc import Iterable

from runrig._internal.master.core.state.agent_registry import AgentRegistry
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.framework_registry import FrameworkRegistry
from runrig._internal.master.core.state.records import Agent, Framework, time_info
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.offers.filters import refusal_seconds
from runrig.wire import mesos
from runrig.wire.allocator import InverseOfferAnswer, InverseOfferStatus
from runrig.wire.scheduler import Call, Event


class InverseOffers:
    """The outstanding inverse offers, and the answers to them. A filter is a timer."""

    def __init__(
        self,
        context: Context,
        allocator: Allocator,
        agents: AgentRegistry,
        frameworks: FrameworkRegistry,
    ) -> None:
        self._context = context
        self._allocator = allocator
        self._agents = agents
        self._frameworks = frameworks
        # By agent, then by framework: the latest answer, and the id of the outstanding offer.
        self.answers: dict[Agent, dict[Framework, InverseOfferStatus]] = {}
        self._outstanding: dict[Agent, dict[Framework, str]] = {}
        self._to_consider: dict[Agent, None] = {}

    def consider(self, agent: Agent) -> None:
        """Have the next `send` look for frameworks to ask about this agent."""
        self._to_consider[agent] = None

    def consider_agents_of(self, framework: Framework) -> None:
        """Consider each agent that is due for maintenance, and that the framework uses."""
        for framework_role in self._allocator.ledger.framework_roles.get(framework.id, {}).values():
            for ledger in framework_role.allocated_on:
                if (agent := self._agents.registered[ledger.id]).unavailability:
                    self.consider(agent)

    def send(self) -> None:
        """Ask every framework that holds something there, unless it is asked or has a filter."""
        if not self._to_consider:
            return
        made: dict[Framework, list[mesos.InverseOffer]] = {}
        for agent in self._to_consider:
            if not agent.unavailability or agent.link is None:
                continue
            offered = [offer.framework_role for offer in agent.ledger.offers]
            for framework_role in (*agent.ledger.allocated, *offered):
                framework = self._frameworks.registered[framework_role.framework_id]
                is_asked = framework in self._outstanding.setdefault(agent, {})
                is_filtered = self._context.timers.is_set(self._filter_expired, agent, framework)
                if framework.session is not None and not is_asked and not is_filtered:
                    made.setdefault(framework, []).append(self._make(agent, framework))
        self._to_consider.clear()
        for framework, offers in made.items():
            event = Event(type="INVERSE_OFFERS", inverse_offers=Event.InverseOffers(tuple(offers)))
            self._context.tell(framework, event)

    def _make(self, agent: Agent, framework: Framework) -> mesos.InverseOffer:
        context = self._context
        assert framework.info.id and agent.unavailability
        offer = mesos.InverseOffer(
            mesos.OfferID(f"{context.info.id}-I{context.next_serial('inverse offer')}"),
            framework.info.id,
            agent.unavailability,
            url=agent.url,
            agent_id=agent.info.id,
        )
        framework.inverse_offers[offer.id.value] = offer
        self._outstanding[agent][framework] = offer.id.value
        if framework not in self.answers.get(agent, {}):  # Asking again undoes no earlier answer.
            self._note_answer(agent, framework, "UNKNOWN")
        if timeout := context.settings.offer_timeout:
            context.timers.set(context.now + timeout, self._timed_out, agent, framework)
        return offer

    def _note_answer(self, agent: Agent, framework: Framework, answer: InverseOfferAnswer) -> None:
        assert framework.info.id
        status = InverseOfferStatus(answer, framework.info.id, time_info(self._context.now))
        self.answers.setdefault(agent, {})[framework] = status

    def answer(
        self, framework: Framework, call: Call.AcceptInverseOffers | Call.DeclineInverseOffers
    ) -> None:
        """Note a framework's answer, and set the filter that it asks for."""
        context, accepted = self._context, isinstance(call, Call.AcceptInverseOffers)
        seconds = max(refusal_seconds(call.filters), context.settings.allocation_interval)
        for offer_id in call.inverse_offer_ids:
            if (offer := framework.inverse_offers.get(offer_id.value)) and offer.agent_id:
                agent = self._agents.registered[offer.agent_id.value]
                self._withdraw(agent, framework)
                self._note_answer(agent, framework, "ACCEPT" if accepted else "DECLINE")
                context.timers.set(context.now + seconds, self._filter_expired, agent, framework)

    def clear_filters(self, framework: Framework, agents: Iterable[Agent] | None = None) -> None:
        """Lift the framework's filters on those agents, or on all."""
        timers = self._context.timers
        for agent in self.answers if agents is None else agents:
            if timers.is_set(self._filter_expired, agent, framework):
                timers.cancel(self._filter_expired, agent, framework)
                self.consider(agent)

    def reset_agent(self, agent: Agent) -> None:
        """Rescind what was asked about the agent, and forget the answers."""
        for framework in list(self._outstanding.get(agent, ())):
            self._rescind(agent, framework)
        for framework in self.answers.pop(agent, ()):
            self._context.timers.cancel(self._filter_expired, agent, framework)
        self._outstanding.pop(agent, None)

    def reset_framework(self, framework: Framework) -> None:
        """End its inverse offers and filters, as its session has ended. Its answers stand."""
        self.clear_filters(framework)
        for agent, asked in self._outstanding.items():
            if framework in asked:
                self._withdraw(agent, framework)

    def forget_answers(self, framework: Framework) -> None:
        for answers in self.answers.values():
            answers.pop(framework, None)

    def _withdraw(self, agent: Agent, framework: Framework) -> mesos.InverseOffer:
        self._context.timers.cancel(self._timed_out, agent, framework)
        return framework.inverse_offers.pop(self._outstanding[agent].pop(framework))

    def _rescind(self, agent: Agent, framework: Framework) -> None:
        rescind = Event.RescindInverseOffer(self._withdraw(agent, framework).id)
        event = Event(type="RESCIND_INVERSE_OFFER", rescind_inverse_offer=rescind)
        self._context.tell(framework, event)

    def _timed_out(self, agent: Agent, framework: Framework) -> None:
        self._rescind(agent, framework)
        self.consider(agent)

    def _filter_expired(self, agent: Agent, _: Framework) -> None:
        self.consider(agent)
