"""Claims for frameworks that state no demand, and so are taken to want their whole guarantee.

Such a claim is by amount, on one more agent each round.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from runrig.allocation.bidder import Bidder
from runrig.allocation.demand import Need, Request
from runrig.allocation.ledger import AgentLedger, Offer
from runrig.allocation.ranking import precedence
from runrig.allocation.roles import Role
from runrig.preemption.room import Room, Source
from runrig.preemption.view import View
from runrig.resources import Kind, Quantities, Resources, quantities
from runrig.resources.summary import unreserved

_AGENTS_COMPARED = 8


class Hopeful(NamedTuple):
    bidder: Bidder
    on_loan: Quantities


def hopefuls(view: View) -> list[Hopeful]:
    """For each unmet guarantee, the first bidder in fair order, and how much of it is not free."""
    if not view.roles.with_headroom:
        return []
    bidders = [b for b in view.ledger.presumed if b.role.lineage[-2] in view.roles.with_headroom]
    spoken_for: set[Role] = set()
    counted_free: Quantities = {}
    found = []
    for bidder in sorted(bidders, key=precedence):
        if view.changes_at(bidder.demand.backoff.until):
            continue
        guarantors = [role for role in bidder.role.lineage[:-1] if role not in spoken_for]
        spoken_for.update(guarantors)
        unmet = quantities.total(
            *(quantities.excess(r.headroom, r.headroom_below) for r in guarantors)
        )
        free = quantities.excess(
            _free_for(view, bidder, quantities.total(unmet, counted_free)), counted_free
        )
        on_loan = quantities.excess(unmet, free)
        quantities.add(counted_free, quantities.excess(unmet, on_loan))
        if on_loan:
            found.append(Hopeful(bidder, on_loan))
    return found


def _free_for(view: View, bidder: Bidder, enough: Quantities) -> Quantities:
    free: Quantities = {}
    if not any(view.roles.available(name) for name in enough):
        return free
    for agent in view.allocator.agenda.with_anything_free():
        if not agent.earmarks and view.allocator.eligibility.suits(agent, bidder):
            quantities.add(free, unreserved(agent.available).scalars)
            if quantities.covers(free, enough):
                break
    return free


def requests_for(
    all_hopefuls: list[Hopeful], standing: Iterable[Request]
) -> tuple[list[Request], list[Hopeful]]:
    """The standing requests that are still needed, and what is on loan beyond them."""
    kept, fresh = [], []
    for bidder, on_loan in all_hopefuls:
        for request in standing:
            scalars = request.need.resources.scalars
            if request.implied and request.bidder is bidder and quantities.covers(on_loan, scalars):
                kept.append(request)
                on_loan = quantities.excess(on_loan, scalars)
        if on_loan:
            fresh.append(Hopeful(bidder, on_loan))
    return kept, fresh


def is_on_loan(source: Source, claimant: Bidder) -> bool:
    """Its own role's holdings count toward the guarantee already, and others' may be their due."""
    lineage = source.bidder.role.lineage
    if claimant.role in lineage:
        return False
    return not isinstance(source, Offer) or not any(
        role.guarantees
        and all(role.consumed_or_offered(name) <= n for name, n in role.guarantees.items())
        for role in lineage
        if role not in claimant.role.lineage
    )


def best_request(
    room: Room,
    hopeful: Hopeful,
    allowed_for: Callable[[Request], Callable[[Source, list[Source]], bool]],
) -> Request | None:
    """A request for as much of what is on loan as one agent can give back."""
    view, (bidder, on_loan) = room.view, hopeful

    def request_for(agent: AgentLedger | None, amounts: Quantities) -> Request:
        resources = Resources({Kind.of(name): amount for name, amount in amounts.items()})
        need = Need(resources, agent_id=agent.id if agent else None)
        return Request(bidder, need, 1, view.now, view.now, bidder.demand.backoff, implied=True)

    allowed = allowed_for(request_for(None, on_loan))
    agents = (
        a
        for a in _lenders(room, bidder)
        if a.open and a not in room.free and view.allocator.eligibility.suits(a, bidder)
    )
    options = (
        (agent, amounts)
        for agent in agents
        if (amounts := _recoverable(room, agent, on_loan, allowed))
    )
    best = max(
        itertools.islice(options, _AGENTS_COMPARED),
        key=lambda option: view.share_of(option[1]),
        default=None,
    )
    if best and not quantities.covers(best[1], on_loan):
        view.changes_at(view.now + view.config.preemption_interval)
    return request_for(*best) if best else None


def _lenders(room: Room, bidder: Bidder) -> Iterable[AgentLedger]:
    """Agents with others' offers, then those with the victims of the largest debtors."""
    view, roles = room.view, room.by_debt()
    offered = (
        offer.agent for offer in view.allocator.offers.values() if offer.bidder is not bidder
    )
    running = (
        part.agent for role in roles for work in view.victims_in(role) for part in work.parts
    )
    seen = set()
    for agent in itertools.chain(offered, running):
        if agent not in seen:
            seen.add(agent)
            yield agent


def _recoverable(
    room: Room,
    agent: AgentLedger,
    on_loan: Quantities,
    allowed: Callable[[Source, list[Source]], bool],
) -> Quantities:
    sources: list[Source] = [*agent.offers, *room.view.victims_on(agent)]
    parts = [room.yields(s).get(agent) for s in sources if s not in room.taken and allowed(s, [])]
    lent = Resources.sum(filter(None, parts))
    there = lent + room.on(agent)
    if not any(lent.amount(Kind.of(name)) for name in on_loan):
        return {}
    return {
        name: part for name, n in on_loan.items() if (part := min(n, there.amount(Kind.of(name))))
    }
