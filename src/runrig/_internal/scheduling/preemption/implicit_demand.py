"""Claims for frameworks that state no demand, and so are taken to want their whole guarantee.

Such a claim is by amount, on one more agent each round.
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
from runrig._internal.scheduling.preemption.plan import Units
from runrig._internal.scheduling.preemption.snapshot import Occupant, Snapshot
from runrig._internal.scheduling.preemption.view import ClusterView
from runrig._internal.scheduling.preemption.workload import Work
from runrig._internal.scheduling.roles import Role

_AGENTS_COMPARED = 8


class ImplicitDemand(NamedTuple):
    framework_role: FrameworkRole
    on_loan: Quantities


def hopefuls(view: ClusterView, standing: Iterable[ResourceRequest]) -> list[ImplicitDemand]:
    """For each unmet guarantee, who claims it, and how much of it is not free.

    One whose claim stands goes on with it, however fair order has changed since.
    """
    if not view.roles.with_headroom:
        return []
    framework_roles = [
        b for b in view.ledger.presumed if b.role.lineage[-2] in view.roles.with_headroom
    ]
    claiming = {request.framework_role for request in standing if request.implied}
    spoken_for: set[Role] = set()
    counted_free: Quantities = {}
    found = []
    for framework_role in sorted(framework_roles, key=lambda b: (b not in claiming, precedence(b))):
        if view.changes_at(framework_role.demand.backoff.until):
            continue
        guarantors = [role for role in framework_role.role.lineage[:-1] if role not in spoken_for]
        spoken_for.update(guarantors)
        unmet = quantities.total(
            *(quantities.excess(r.headroom, r.headroom_below) for r in guarantors)
        )
        free = quantities.excess(
            _free_for(view, framework_role, quantities.total(unmet, counted_free)), counted_free
        )
        on_loan = quantities.excess(unmet, free)
        quantities.add(counted_free, quantities.excess(unmet, on_loan))
        if on_loan:
            found.append(ImplicitDemand(framework_role, on_loan))
    return found


def _free_for(view: ClusterView, framework_role: FrameworkRole, enough: Quantities) -> Quantities:
    free: Quantities = {}
    if not any(view.roles.available(name) for name in enough):
        return free
    for agent in view.allocator.dirty_agents.with_anything_free():
        if view.allocator.eligibility.suits(agent, framework_role):
            quantities.add(free, unreserved(unclaimed(agent.available, agent)).scalars)
            if quantities.covers(free, enough):
                break
    return free


def renewed(
    room: Snapshot,
    hopeful: ImplicitDemand,
    standing: Mapping[ResourceRequest, Units],
    asked: Collection[Work],
) -> Iterator[tuple[ResourceRequest, AgentLedger]]:
    """Its standing claims, cut to what is still on loan, or grown by what is now free there."""
    framework_role, left = hopeful
    kept = []
    for request, units in standing.items():
        for agent in units if request.implied and request.framework_role is framework_role else ():
            kept.append((request, agent, _least(request.need.resources.scalars, left)))
            left = quantities.excess(left, kept[-1][2])
    for request, agent, amounts in kept:
        going = [w for w in room.view.victims_on(agent) if w in asked and w not in room.taken]
        there = _plain_amounts(room.on(agent) + _yielded(room, going, agent))
        more = _least(quantities.excess(there, amounts), left)
        left, amounts = quantities.excess(left, more), quantities.total(amounts, more)
        if amounts == request.need.resources.scalars:
            yield request, agent
        elif amounts:
            yield _request(room.view, framework_role, agent, amounts), agent


def is_won_back(source: Occupant) -> bool:
    """Whether it is the offer that a claim by amount has led to."""
    return isinstance(source, Offer) and any(request.implied for request in source.units)


def is_on_loan(source: Occupant, claimant: FrameworkRole) -> bool:
    """Its own role's holdings count toward the guarantee already, and others' may be their due."""
    lineage = source.framework_role.role.lineage
    if claimant.role in lineage or is_won_back(source):
        return False
    return not isinstance(source, Offer) or not any(
        role.guarantees
        and all(role.consumed_or_offered(name) <= n for name, n in role.guarantees.items())
        for role in lineage
        if role not in claimant.role.lineage
    )


def best_request(
    room: Snapshot, hopeful: ImplicitDemand, claimed: Collection[AgentLedger]
) -> ResourceRequest | None:
    """A request for as much of what is on loan as one agent can give back."""
    view, (framework_role, on_loan) = room.view, hopeful
    if not on_loan:
        return None
    agents = (
        a
        for a in _lenders(room, framework_role)
        if a.open and a not in claimed and view.allocator.eligibility.suits(a, framework_role)
    )
    options = ((a, amounts) for a in agents if (amounts := _recoverable(room, a, hopeful)))
    best = max(
        itertools.islice(options, _AGENTS_COMPARED),
        key=lambda option: view.share_of(option[1]),
        default=None,
    )
    if best and not quantities.covers(best[1], on_loan):
        view.changes_at(view.now + view.settings.interval)
    return _request(view, framework_role, *best) if best else None


def _request(
    view: ClusterView, framework_role: FrameworkRole, agent: AgentLedger, amounts: Quantities
) -> ResourceRequest:
    need = Requirements(
        Resources({ResourceKind.of(name): n for name, n in amounts.items()}), agent_id=agent.id
    )
    return ResourceRequest(
        framework_role, need, 1, view.now, view.now, framework_role.demand.backoff, implied=True
    )


def _lenders(room: Snapshot, framework_role: FrameworkRole) -> Iterable[AgentLedger]:
    """Agents with others' offers, then those with the victims of the largest debtors."""
    view, roles = room.view, room.by_debt()
    offered = (
        offer.agent
        for offer in view.allocator.offers.values()
        if offer.framework_role is not framework_role
    )
    running = (
        part.agent for role in roles for work in view.victims_in(role) for part in work.parts
    )
    seen = set()
    for agent in itertools.chain(offered, running):
        if agent not in seen:
            seen.add(agent)
            yield agent


def _recoverable(room: Snapshot, agent: AgentLedger, hopeful: ImplicitDemand) -> Quantities:
    sources: list[Occupant] = [*agent.offers, *room.view.victims_on(agent)]
    sources = [s for s in sources if s not in room.taken and is_on_loan(s, hopeful.framework_role)]
    lent = _yielded(room, sources, agent)
    if not _least(_plain_amounts(lent), hopeful.on_loan):
        return {}
    return _least(_plain_amounts(lent + room.on(agent)), hopeful.on_loan)


def _yielded(room: Snapshot, sources: Iterable[Occupant], agent: AgentLedger) -> Resources:
    return Resources.sum(room.yields(source).get(agent, NOTHING) for source in sources)


def _plain_amounts(resources: Resources) -> Quantities:
    """What a claim by amount can name."""
    return {name: resources.amount(ResourceKind.of(name)) for name in resources.scalars}


def _least(one: Quantities, other: Quantities) -> Quantities:
    return {name: least for name, n in one.items() if (least := min(n, other.get(name, 0)))}
