"""Claims for frameworks that state no demand, and so are taken to want their whole guarantee.

An ordinary Mesos framework never sends REQUEST, so nobody knows the size of its tasks. It claims by
amount instead: the part of its unmet guarantee that is not free, and so must be on loan, as far as
its user's limits allow. Each round adds one *implicit request*, for as much of that as one more
agent can give back. When the room is there, the framework is offered it along with all else that is
free on that agent.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from runrig._internal.resources import (
    NOTHING,
    Quantities,
    ResourceKind,
    Resources,
    quantities,
    unreserved,
)
from runrig._internal.scheduling.earmarks import unclaimed
from runrig._internal.scheduling.model import (
    AgentLedger,
    FrameworkRole,
    Offer,
    Requirements,
    ResourceRequest,
)
from runrig._internal.scheduling.offers.sorter import precedence
from runrig._internal.scheduling.preemption.snapshot import Occupant, Snapshot, Units
from runrig._internal.scheduling.preemption.view import RoundView
from runrig._internal.scheduling.preemption.workload import Work
from runrig._internal.scheduling.roles import Role

_AGENTS_COMPARED = 8


class ImplicitDemand(NamedTuple):
    """A framework that states no demand, and how much of its guarantee others have borrowed."""

    framework_role: FrameworkRole
    on_loan: Quantities


def find(view: RoundView, earlier: Iterable[ResourceRequest]) -> list[ImplicitDemand]:
    """Return the frameworks that claim unmet guarantees, and what is on loan of each one's part.

    One claims all that its user may have, and leaves only the rest to the next. One that has an
    `earlier` claim goes on with it, however fair order has changed since.
    """
    claiming = {request.framework_role for request in earlier if request.implicit}
    claimants = [c for c in _claimants(view) if not view.must_wait_until(c.demand.backoff.until)]
    claimants.sort(key=lambda claimant: (claimant not in claiming, precedence(claimant)))
    counted_free: Quantities = {}  # What those before have counted on.
    found = []
    for claimant, unmet in _divide(view, claimants)[0].items():
        free = _free_for(view, claimant, enough=quantities.total(unmet, counted_free))
        on_loan = quantities.excess(unmet, quantities.excess(free, counted_free))
        quantities.add(counted_free, quantities.excess(unmet, on_loan))
        if on_loan:
            found.append(ImplicitDemand(claimant, on_loan))
    return found


def out_of_reach(view: RoundView) -> dict[Role, Quantities]:
    """Return what limits and budgets keep such frameworks from having of each unmet guarantee."""
    if not view.roles.bounded:
        return {}
    _, left = _divide(view, _claimants(view))
    return {role: amounts for role, amounts in left.items() if amounts}


def _claimants(view: RoundView) -> list[FrameworkRole]:
    if not (with_headroom := view.roles.with_headroom):
        return []
    return [c for c in view.ledger.implicitly_requesting if c.role.top_level in with_headroom]


def _divide(
    view: RoundView, claimants: list[FrameworkRole]
) -> tuple[dict[FrameworkRole, Quantities], dict[Role, Quantities]]:
    """Divide the unmet guarantees over the claimants, in order. Return their parts and the rest."""
    allowances = view.allowances(with_offers=True)
    parts: dict[FrameworkRole, Quantities] = {}
    left: dict[Role, Quantities] = {}
    for claimant in claimants:
        guarantors = claimant.role.lineage[:-1]
        left |= {role: role.own_headrooms() for role in guarantors if role not in left}
        unmet = quantities.total(*(left[role] for role in guarantors))
        if unmet and (part := allowances.take_amounts(claimant, unmet)):
            parts[claimant] = part
            for role in guarantors:
                left[role], part = (
                    quantities.excess(left[role], part),
                    quantities.excess(part, left[role]),
                )
    return parts, left


def renewed(
    snapshot: Snapshot,
    demand: ImplicitDemand,
    earlier: Mapping[ResourceRequest, Units],
    notified: Collection[Work],
) -> Iterator[tuple[ResourceRequest, AgentLedger]]:
    """Yield its earlier requests, cut to what is still on loan, or grown by what is now free."""
    view, claimant, left = snapshot.view, demand.framework_role, demand.on_loan
    kept = []
    for request, units in earlier.items():
        if request.implicit and request.framework_role is claimant:
            for agent in units:
                amounts = quantities.common(request.need.resources.scalars, left)
                left = quantities.excess(left, amounts)
                kept.append((request, agent, amounts))
    for request, agent, amounts in kept:
        going = [w for w in view.victims_on(agent) if w in notified and w not in snapshot.evicted]
        there = _plain_amounts(snapshot.free_on(agent) + _freed_on(snapshot, going, agent))
        more = quantities.common(quantities.excess(there, amounts), left)
        left, amounts = quantities.excess(left, more), quantities.total(amounts, more)
        if amounts == request.need.resources.scalars:
            yield request, agent
        elif amounts:
            yield _request(view, claimant, agent, amounts), agent


def best_request(
    snapshot: Snapshot, demand: ImplicitDemand, claimed: Collection[AgentLedger]
) -> ResourceRequest | None:
    """Return a request for as much of what is on loan as one agent, not `claimed`, can return."""
    view, claimant = snapshot.view, demand.framework_role
    if not demand.on_loan:
        return None
    suits = view.allocator.eligibility.suits
    agents = (
        agent
        for agent in _agents_of_borrowers(snapshot, claimant)
        if agent.open and agent not in claimed and suits(agent, claimant)
    )
    options = ((a, amounts) for a in agents if (amounts := _recoverable(snapshot, a, demand)))
    compared = list(itertools.islice(options, _AGENTS_COMPARED))
    if not compared:
        return None
    agent, amounts = max(compared, key=lambda option: view.size_of(option[1]))
    if not quantities.covers(amounts, demand.on_loan):
        view.continue_next_round()
    return _request(view, claimant, agent, amounts)


def is_won_back(occupant: Occupant) -> bool:
    """Return whether it is the offer that an implicit request has led to."""
    return isinstance(occupant, Offer) and any(request.implicit for request in occupant.units)


def is_on_loan(occupant: Occupant, claimant: FrameworkRole) -> bool:
    """Return whether an implicit request of the claimant may evict it.

    It may not if it belongs to the claimant's own role, and so counts toward the guarantee already,
    or if it is an offer within another role's guarantee.
    """
    lineage = occupant.framework_role.role.lineage
    if claimant.role in lineage or is_won_back(occupant):
        return False
    if not isinstance(occupant, Offer):
        return True
    return not any(
        role.guarantees
        and all(role.consumed_or_offered(name) <= n for name, n in role.guarantees.items())
        for role in lineage
        if role not in claimant.role.lineage
    )


def _free_for(view: RoundView, claimant: FrameworkRole, enough: Quantities) -> Quantities:
    """Add up what is free for it on all agents, but stop at `enough`."""
    free: Quantities = {}
    if not any(view.roles.available(name) for name in enough):
        return free
    for agent in view.allocator.dirty_agents.with_anything_free():
        if view.allocator.eligibility.suits(agent, claimant):
            quantities.add(free, unreserved(unclaimed(agent.available, agent)).scalars)
            if quantities.covers(free, enough):
                break
    return free


def _request(
    view: RoundView, claimant: FrameworkRole, agent: AgentLedger, amounts: Quantities
) -> ResourceRequest:
    resources = Resources({ResourceKind.of(name): amount for name, amount in amounts.items()})
    need, backoff = Requirements(resources, agent_id=agent.id), claimant.demand.backoff
    return ResourceRequest(claimant, need, 1, view.now, view.now, backoff, implicit=True)


def _agents_of_borrowers(snapshot: Snapshot, claimant: FrameworkRole) -> Iterator[AgentLedger]:
    """Yield the agents with others' offers, then those with the victims of the largest debtors."""
    view, roles = snapshot.view, snapshot.roles_by_debt()
    offered = (o.agent for o in view.allocator.offers.values() if o.framework_role is not claimant)
    victims = (work for role in roles for work in view.victims_in(role))
    running = (part.agent for work in victims for part in work.parts)
    seen = set()
    for agent in itertools.chain(offered, running):
        if agent not in seen:
            seen.add(agent)
            yield agent


def _recoverable(snapshot: Snapshot, agent: AgentLedger, demand: ImplicitDemand) -> Quantities:
    """Return how much of what is on loan the agent could give, if borrowers hold any of it."""
    occupants: list[Occupant] = [*agent.offers, *snapshot.view.victims_on(agent)]
    borrowers = [
        each
        for each in occupants
        if each not in snapshot.evicted and is_on_loan(each, demand.framework_role)
    ]
    lent, wanted = _freed_on(snapshot, borrowers, agent), demand.on_loan
    if agent.gpu_models:
        allowances = snapshot.view.allowances(with_offers=True)
        wanted = allowances.clipped(demand.framework_role, wanted, agent.gpu_models)
    if not quantities.common(_plain_amounts(lent), wanted):
        return {}
    return quantities.common(_plain_amounts(lent + snapshot.free_on(agent)), wanted)


def _freed_on(snapshot: Snapshot, occupants: Iterable[Occupant], agent: AgentLedger) -> Resources:
    return Resources.sum(snapshot.freed_by(each).get(agent, NOTHING) for each in occupants)


def _plain_amounts(resources: Resources) -> Quantities:
    """Return the unreserved, divisible scalars, which are all that a claim by amount can name."""
    amounts = {name: resources.amount(ResourceKind.of(name)) for name in resources.scalars}
    return {name: amount for name, amount in amounts.items() if amount}
