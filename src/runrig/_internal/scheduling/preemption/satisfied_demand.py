"""What needs no claim: covered demand that its own offers or free resources hold already."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from runrig._internal.resources import NOTHING, Resources, pooled, unshared
from runrig._internal.scheduling import fitting
from runrig._internal.scheduling.model import AgentLedger, FrameworkRole, Offer, ResourceRequest
from runrig._internal.scheduling.preemption.snapshot import Snapshot

_Hand = tuple[FrameworkRole, AgentLedger]  # A framework role's offers on one agent.


class SatisfiedDemand:
    """An offer that holds a request goes into the room whole, so claims may use the rest of it."""

    def __init__(self, room: Snapshot) -> None:
        self._room = room
        self.units: defaultdict[ResourceRequest, Counter[AgentLedger]] = defaultdict(Counter)
        self._kept: dict[_Hand, list[Offer]] = {}
        self._used: dict[_Hand, Resources] = {}

    def count_offered(self, request: ResourceRequest, wanted: int) -> int:
        """How many of `wanted` further units are in offers that were made for the request."""
        found = 0
        counted = Counter(self.units[request])
        for offer in request.framework_role.offers if request.offered else ():
            earlier = min(counted[offer.agent], offer.units.get(request, 0))
            counted[offer.agent] -= earlier
            if units := min(wanted - found, offer.units.get(request, 0) - earlier):
                self._keep([offer], request)
                self._use(request, offer.agent, units)
                found += units
        return found

    def count_free(self, request: ResourceRequest, wanted: int) -> int:
        """How many of `wanted` further units fit in what is free, or in its other offers."""
        is_gang = request.need.gang and wanted > 1
        if is_gang and SatisfiedDemand(self._room.copy())._find(request, wanted) < wanted:
            return 0
        return self._find(request, wanted)

    def _find(self, request: ResourceRequest, wanted: int) -> int:
        found = 0
        for agent, offers, fitting_units in self._places(request) if wanted else ():
            self._keep(offers, request)
            most = min(fitting_units, wanted - found)
            if units := self._room.units_under_limits(request, agent, most):
                self._use(request, agent, units)
                if (found := found + units) == wanted:
                    break
        return found

    def give_way(self) -> Iterator[tuple[ResourceRequest, AgentLedger, int]]:
        """Give up offers whose rest a claim needs. Yield what they held, to be earmarked."""
        disturbed = [hand for hand in self._kept if not self._withdraw_rest(hand)]
        while disturbed:
            framework_role, agent = hand = disturbed.pop()
            self._kept.pop(hand, None)
            for request in framework_role.demand.requests:
                if agent in (units := self.units[request]):
                    for place in list(units) if request.need.gang else [agent]:
                        disturbed.append((framework_role, place))
                        yield request, place, units.pop(place)

    def kept_offers(self) -> set[Offer]:
        return {offer for offers in self._kept.values() for offer in offers}

    def in_offers(self) -> dict[ResourceRequest, int]:
        return {
            request: sum(
                min(
                    count,
                    fitting.units_in(_pool(self._kept[request.framework_role, agent]), request),
                )
                for agent, count in units.items()
                if (request.framework_role, agent) in self._kept
            )
            for request, units in self.units.items()
        }

    def _keep(self, offers: Iterable[Offer], request: ResourceRequest) -> None:
        for offer in offers:
            if offer not in self._room.taken:
                self._room.take([offer], request)
                self._kept.setdefault((offer.framework_role, offer.agent), []).append(offer)

    def _use(self, request: ResourceRequest, agent: AgentLedger, units: int) -> None:
        hand = (request.framework_role, agent)
        self._used[hand] = self._used.get(hand, NOTHING) + self._room.use(request, agent, units)
        self.units[request][agent] += units

    def _withdraw_rest(self, hand: _Hand) -> bool:
        framework_role, agent = hand
        rest = unshared(_pool(self._kept[hand])).without(self._used.get(hand, NOTHING))
        return not rest or self._room.withdraw_if_unneeded(framework_role, {agent: rest})

    def _places(self, request: ResourceRequest) -> Iterator[tuple[AgentLedger, list[Offer], int]]:
        """Each with its own offers there, and how many units fit."""
        framework_role, room, view = request.framework_role, self._room, self._room.view
        own: dict[AgentLedger, list[Offer]] = {}
        for offer in () if framework_role.preferences.demand_driven else framework_role.offers:
            own.setdefault(offer.agent, []).append(offer)
        agents = view.loose.having(request.need.resources.scalars)
        for agent in dict.fromkeys([*own, *agents]) if own else agents:
            offers = own.get(agent, [])
            free = NOTHING if agent.earmarks else agent.available + agent.shared
            there_now = pooled(_pool(offers), free)
            unclaimed = pooled(room.on(agent), _pool(o for o in offers if o not in room.taken))
            units = min(fitting.units_in(there_now, request), fitting.units_in(unclaimed, request))
            if units and room.admits(request, agent):
                yield agent, offers, units


def _pool(offers: Iterable[Offer]) -> Resources:
    return functools.reduce(pooled, [offer.resources for offer in offers], NOTHING)
