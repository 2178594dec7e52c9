"""Covered demand that needs no claim, since its own offers or free resources hold it already.

Such units are placed in the snapshot before any claim, so that no claim counts on their room. An
offer that holds some is evicted in the snapshot, whole, so that claims may use the rest of it. At
the end of the round, an offer whose rest no claim has used is kept after all. Any other is
rescinded, and the units that it held are earmarked, so that each side is offered its part.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from runrig._internal.resources import NOTHING, Resources, pooled, unshared
from runrig._internal.scheduling.model import AgentLedger, FrameworkRole, Offer, ResourceRequest
from runrig._internal.scheduling.preemption.snapshot import Snapshot, user_of

_OfferGroup = tuple[FrameworkRole, AgentLedger]  # Offers that can be accepted together.


class SatisfiedDemand:
    """The units that one round has found to have room already, and the offers that hold them."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._units: defaultdict[ResourceRequest, Counter[AgentLedger]] = defaultdict(Counter)
        self._kept: dict[_OfferGroup, list[Offer]] = {}
        self._used: dict[_OfferGroup, Resources] = {}

    def count_offered(self, request: ResourceRequest, wanted: int) -> int:
        """Place up to `wanted` further units in the offers made for them. Return how many."""
        if not request.offered:
            return 0
        found = 0
        placed_before = Counter(self._units[request])
        for offer in request.framework_role.offers:
            if request.displaces and offer.claimed:
                continue  # Those units are not among the covered ones.
            in_offer = offer.units.get(request, 0)
            taken = min(placed_before[offer.agent], in_offer)
            placed_before[offer.agent] -= taken
            if units := min(wanted - found, in_offer - taken):
                self._keep([offer], request)
                self._place(request, offer.agent, units)
                found += units
        return found

    def count_free(self, request: ResourceRequest, wanted: int) -> int:
        """Place up to `wanted` further units in free room or its other offers. Return how many."""
        if request.need.gang and wanted > 1:
            trial = SatisfiedDemand(self._snapshot.copy())
            if trial._place_in_free(request, wanted) < wanted:
                return 0
        return self._place_in_free(request, wanted)

    def give_up_needed_offers(self) -> Iterator[tuple[ResourceRequest, AgentLedger, int]]:
        """Stop keeping the offers whose rest a claim needs, and yield the units that they held.

        A gang that loses one offer gives up all of them.
        """
        needed = [group for group in self._kept if not self._give_back_rest(group)]
        while needed:
            framework_role, agent = group = needed.pop()
            self._kept.pop(group, None)
            for request in framework_role.demand.requests:
                units = self._units[request]
                if agent not in units:
                    continue
                affected = list(units) if request.need.gang else [agent]
                for other in affected:
                    needed.append((framework_role, other))
                    yield request, other, units.pop(other)

    def kept_offers(self) -> set[Offer]:
        return {offer for offers in self._kept.values() for offer in offers}

    def units_in_offers(self) -> dict[ResourceRequest, int]:
        """Return how many units of each request the kept offers hold."""
        found = dict.fromkeys(self._units, 0)
        for request, units in self._units.items():
            for agent, count in units.items():
                if offers := self._kept.get((request.framework_role, agent)):
                    found[request] += min(count, request.units_in(_pool(offers)))
        return found

    def _place_in_free(self, request: ResourceRequest, wanted: int) -> int:
        found = 0
        for agent, offers, fitting in self._agents_with_room(request):
            self._keep(offers, request)
            most = min(fitting, wanted - found)
            if units := self._snapshot.units_under_limits(request, agent, most):
                self._place(request, agent, units)
                found += units
                if found == wanted:
                    break
        return found

    def _agents_with_room(
        self, request: ResourceRequest
    ) -> Iterator[tuple[AgentLedger, list[Offer], int]]:
        """Yield each agent that has room now, the framework's offers there, and the units that fit.

        A demand-driven framework's offers do not count: they were made for other units.
        """
        taker, snapshot = request.framework_role, self._snapshot
        own: dict[AgentLedger, list[Offer]] = {}
        if not taker.preferences.demand_driven:
            for offer in taker.offers:
                own.setdefault(offer.agent, []).append(offer)
        agents: Iterable[AgentLedger] = snapshot.view.unused.having(request.need.resources.scalars)
        if own:
            agents = dict.fromkeys([*own, *agents])
        for agent in agents:
            offers = own.get(agent, [])
            there_now = pooled(_pool(offers), NOTHING if agent.earmarks else agent.free)
            not_yet_counted = _pool(offer for offer in offers if offer not in snapshot.evicted)
            unplaced = pooled(snapshot.free_on(agent), not_yet_counted)
            units = min(request.units_in(there_now), request.units_in(unplaced))
            if units and snapshot.admits(request, agent):
                yield agent, offers, units

    def _keep(self, offers: Iterable[Offer], request: ResourceRequest) -> None:
        for offer in offers:
            if offer not in self._snapshot.evicted:
                self._snapshot.evict([offer], request)
                self._kept.setdefault((offer.framework_role, offer.agent), []).append(offer)

    def _place(self, request: ResourceRequest, agent: AgentLedger, units: int) -> None:
        group = (request.framework_role, agent)
        resources = self._snapshot.place(request, agent, units)
        self._used[group] = self._used.get(group, NOTHING) + resources
        self._units[request][agent] += units

    def _give_back_rest(self, group: _OfferGroup) -> bool:
        """Leave what its units do not use with the offers' holder. Return False if it is needed."""
        (holder, agent), offers = group, self._kept[group]
        rest = unshared(_pool(offers)).without(self._used.get(group, NOTHING))
        return not rest or self._snapshot.give_back(holder.role, user_of(offers[0]), {agent: rest})


def _pool(offers: Iterable[Offer]) -> Resources:
    return functools.reduce(pooled, [offer.resources for offer in offers], NOTHING)
