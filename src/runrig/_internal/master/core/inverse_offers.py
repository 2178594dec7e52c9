"""Asking frameworks to leave an agent that is due for maintenance."""

from collections.abc import Iterable

from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.records import Agent, Framework, time_info
from runrig._internal.scheduling.offers.filters import refusal_seconds
from runrig.wire import allocator, mesos
from runrig.wire.scheduler import Call, Event


def send(cluster: Cluster) -> None:
    """Ask every framework that holds something there, unless it is asked or has filtered it."""
    state = cluster.maintenance
    made: dict[Framework, list[mesos.InverseOffer]] = {}
    for agent in state.agents_to_ask_about:
        holders = (
            *agent.ledger.allocated,
            *(offer.framework_role for offer in agent.ledger.offers),
        )
        for framework_role in holders if agent.unavailability and agent.link is not None else ():
            framework = cluster.frameworks[framework_role.framework_id]
            asked = state.asked.setdefault(agent, {})
            filtered = (_filter_expired, (agent, framework)) in cluster.timers
            if framework.stream and framework not in asked and not filtered:
                offer = _make(cluster, agent, framework)
                asked[framework] = offer.id.value
                made.setdefault(framework, []).append(offer)
    state.agents_to_ask_about.clear()
    for framework, offers in made.items():
        event = Event(type="INVERSE_OFFERS", inverse_offers=Event.InverseOffers(tuple(offers)))
        cluster.outbox.tell(framework, event)


def _make(cluster: Cluster, agent: Agent, framework: Framework) -> mesos.InverseOffer:
    assert framework.info.id and agent.unavailability
    offer = mesos.InverseOffer(
        mesos.OfferID(f"{cluster.info.id}-I{cluster.next_serial('inverse offer')}"),
        framework.info.id,
        agent.unavailability,
        url=agent.url,
        agent_id=agent.info.id,
    )
    framework.inverse_offers[offer.id.value] = offer
    _note_answer(cluster, agent, framework, None)
    if timeout := cluster.config.offer_timeout:
        cluster.timers.set((_timed_out, (agent, framework)), cluster.now + timeout)
    return offer


def _note_answer(
    cluster: Cluster,
    agent: Agent,
    framework: Framework,
    answer: allocator.InverseOfferAnswer | None,
) -> None:
    """Being asked again does not undo an earlier answer."""
    assert framework.info.id
    answers = cluster.maintenance.answers.setdefault(agent, {})
    if answer or framework not in answers:
        when = time_info(cluster.now)
        answers[framework] = allocator.InverseOfferStatus(
            answer or "UNKNOWN", framework.info.id, when
        )


def answer(
    cluster: Cluster,
    framework: Framework,
    call: Call.AcceptInverseOffers | Call.DeclineInverseOffers,
) -> None:
    accepted = isinstance(call, Call.AcceptInverseOffers)
    until = cluster.now + max(refusal_seconds(call.filters), cluster.config.allocation_interval)
    for offer_id in call.inverse_offer_ids:
        if (offer := framework.inverse_offers.get(offer_id.value)) and offer.agent_id:
            agent = cluster.agents[offer.agent_id.value]
            _withdraw(cluster, agent, framework)
            _note_answer(cluster, agent, framework, "ACCEPT" if accepted else "DECLINE")
            cluster.timers.set((_filter_expired, (agent, framework)), until)


def clear_filters(
    cluster: Cluster, framework: Framework, agents: Iterable[Agent] | None = None
) -> None:
    for agent in cluster.maintenance.answers if agents is None else agents:
        if (_filter_expired, (agent, framework)) in cluster.timers:
            cluster.timers.cancel((_filter_expired, (agent, framework)))
            cluster.maintenance.agents_to_ask_about[agent] = None


def ask_anew(cluster: Cluster, framework: Framework) -> None:
    """A framework that has subscribed is asked about every agent that it is on."""
    for framework_role in cluster.allocator.ledger.framework_roles.get(framework.id, {}).values():
        for ledger in framework_role.allocated_on if cluster.maintenance.windows else ():
            cluster.maintenance.agents_to_ask_about[cluster.agents[ledger.id]] = None


def reset_agent(cluster: Cluster, agent: Agent) -> None:
    """Rescind what was asked about it, and forget the answers."""
    for framework in list(cluster.maintenance.asked.get(agent, ())):
        _rescind(cluster, agent, framework)
    for framework in cluster.maintenance.answers.pop(agent, ()):
        cluster.timers.cancel((_filter_expired, (agent, framework)))
    cluster.maintenance.asked.pop(agent, None)


def reset_framework(cluster: Cluster, framework: Framework) -> None:
    """Its inverse offers and filters end with its stream. Its answers stand while it exists."""
    clear_filters(cluster, framework)
    for agent, answers in cluster.maintenance.answers.items():
        if framework in cluster.maintenance.asked[agent]:
            _withdraw(cluster, agent, framework)
        if framework.removed_at:
            answers.pop(framework, None)


def _withdraw(cluster: Cluster, agent: Agent, framework: Framework) -> mesos.InverseOffer:
    cluster.timers.cancel((_timed_out, (agent, framework)))
    return framework.inverse_offers.pop(cluster.maintenance.asked[agent].pop(framework))


def _rescind(cluster: Cluster, agent: Agent, framework: Framework) -> None:
    rescind = Event.RescindInverseOffer(_withdraw(cluster, agent, framework).id)
    cluster.outbox.tell(
        framework, Event(type="RESCIND_INVERSE_OFFER", rescind_inverse_offer=rescind)
    )


def _timed_out(cluster: Cluster, asked: tuple[Agent, Framework]) -> None:
    _rescind(cluster, *asked)
    cluster.maintenance.agents_to_ask_about[asked[0]] = None


def _filter_expired(cluster: Cluster, filtered: tuple[Agent, Framework]) -> None:
    cluster.maintenance.agents_to_ask_about[filtered[0]] = None
