"""Planning the claims of covered demand. This is a pure function of the view and what stands."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from runrig.allocation import fitting
from runrig.allocation.demand import Request
from runrig.allocation.ledger import AgentLedger, Offer, pooled
from runrig.allocation.ranking import precedence
from runrig.preemption import balance, presumed
from runrig.preemption.plan import Mark, Plan, Units
from runrig.preemption.room import Room, Source
from runrig.preemption.victims import Clearing, Search, is_run_by
from runrig.preemption.view import View
from runrig.preemption.workload import Work
from runrig.resources import NOTHING

_NEW_UNITS_PER_ROUND = 1000  # Bounds a round's pause. A gang is planned whole, whatever its size.


@dataclass(slots=True)
class _Claim:
    request: Request
    missing: int
    for_balance: bool = False


def plan_claims(view: View, standing: Mapping[Request, Units], asked: Collection[Work]) -> Plan:
    """`standing` is the last round's claims as they are now, and `asked` its victims."""
    requests = [request for of_role in view.requests.values() for request in of_role]
    claims = [
        _Claim(request, units) for request in requests if (units := view.coverage.units(request))
    ]
    claims.sort(key=lambda claim: (precedence(claim.request.bidder), -claim.request.need.priority))
    if view.config.preemption_balance:
        claims += [
            _Claim(request, units, True) for request, units in balance.within_ideal(view, requests)
        ]
    hopefuls = presumed.hopefuls(view)
    if not claims and not hopefuls:
        return Plan()
    return _Planner(view, standing, asked).plan(claims, hopefuls)


class _Planner:
    def __init__(
        self, view: View, standing: Mapping[Request, Units], asked: Collection[Work]
    ) -> None:
        self._view = view
        self._standing = {request: dict(units) for request, units in standing.items()}
        self._asked = asked
        self._room = Room.of(view)
        self._placed: dict[Request, Counter[AgentLedger]] = {}
        self._held: dict[Request, Counter[AgentLedger]] = {}  # In free resources or its own offers.
        self._kept_offers: set[Offer] = set()
        self._newly_asked = 0.0
        self._new_units = 0
        self._hopeless: set[object] = set()

    def plan(self, claims: list[_Claim], hopefuls: list[presumed.Hopeful]) -> Plan:
        view = self._view
        for claim in claims:
            self._count_what_holds_it(claim)
        kept, fresh = presumed.requests_for(hopefuls, self._standing)
        for claim in (*claims, *(_Claim(request, 1) for request in kept)):
            self._keep_standing(claim)
        for claim in claims:
            if claim.missing and not view.changes_at(claim.request.backoff.until):
                self._find_room(claim)
        for hopeful in fresh:
            request = presumed.best_request(self._room, hopeful, self._is_allowed_for)
            if request:
                self._find_room(_Claim(request, 1))
        return self._result()

    # What needs no claim

    def _count_what_holds_it(self, claim: _Claim) -> None:
        request = claim.request
        held = self._held.setdefault(request, Counter())
        if claim.for_balance and self._view.coverage.units(request):
            return  # Its covered units have had what there is.
        claim.missing -= min(claim.missing, request.offered)
        if request.offered:
            self._kept_offers.update(
                offer for offer in request.bidder.offers if request in offer.units
            )
        if not claim.missing:
            return
        room = self._room.copy() if request.need.gang else self._room
        found: Counter[AgentLedger] = Counter()
        kept = []
        for agent, offers, units in self._places_that_hold(room, request):
            room.take(offers, request)
            kept += offers
            if units := room.units_under_limits(
                request, agent, min(units, claim.missing - found.total())
            ):
                room.use(request, agent, units)
                found[agent] = units
            if found.total() == claim.missing:
                break
        if found.total() == claim.missing or not request.need.gang:
            self._room = room
            self._kept_offers.update(kept)
            claim.missing -= found.total()
            held += found

    def _places_that_hold(
        self, room: Room, request: Request
    ) -> Iterator[tuple[AgentLedger, list[Offer], int]]:
        bidder, view = request.bidder, self._view
        own: dict[AgentLedger, list[Offer]] = {}
        for offer in () if bidder.preferences.demand_driven else bidder.offers:
            if not offer.units:
                own.setdefault(offer.agent, []).append(offer)
        agents = view.loose.having(request.need.resources.scalars)
        for agent in dict.fromkeys([*own, *agents]) if own else agents:
            offers = [offer for offer in own.get(agent, ()) if offer not in room.taken]
            offered = functools.reduce(
                pooled, [offer.resources for offer in own.get(agent, ())], NOTHING
            )
            there_now = (
                offered if agent.earmarks else pooled(offered, agent.available + agent.shared)
            )
            unclaimed = functools.reduce(
                pooled, [offer.resources for offer in offers], room.on(agent)
            )
            units = min(fitting.units_in(there_now, request), fitting.units_in(unclaimed, request))
            if units and view.allocator.eligibility.admits(agent, request):
                yield agent, offers, units

    # Claims

    def _keep_standing(self, claim: _Claim) -> None:
        request = claim.request
        if not (claim.missing and (earlier := self._standing.get(request))):
            return
        before = self._checkpoint() if request.need.gang else None
        search = self._search(claim)
        for agent, count in list(earlier.items()):
            units = min(count, claim.missing) if self._admits(request, agent) else 0
            while units and not (
                (clearing := search.on(agent, units)) and self._commit(claim, clearing, units)
            ):
                units -= 1
            earlier[agent] -= units
        if before and claim.missing:
            self._roll_back(claim, before)

    def _find_room(self, claim: _Claim) -> None:
        request, need = claim.request, claim.request.need
        likeness = (request.bidder, need, claim.missing if need.gang else 0, claim.for_balance)
        if likeness in self._hopeless:
            return
        if self._new_units >= _NEW_UNITS_PER_ROUND:
            self._view.changes_at(self._view.now + self._view.config.preemption_interval)
            return
        before = self._checkpoint() if need.gang else None
        search = self._search(claim)
        while claim.missing and (need.gang or self._new_units < _NEW_UNITS_PER_ROUND):
            clearing = search.best(lambda agent: self._admits(request, agent))
            if not (
                clearing
                and self._commit(claim, clearing, 1, is_first=bool(before and not before[1]))
            ):
                self._hopeless.add(likeness)
                break
            self._new_units += 1
        if before and claim.missing:
            self._roll_back(claim, before)

    def _commit(
        self, claim: _Claim, clearing: Clearing, units: int, *, is_first: bool = False
    ) -> bool:
        """The first claim of a round may ask for more than the round's limit."""
        view, request, room = self._view, claim.request, self._room
        more = sum(
            view.share_of(work.scalars) for work in clearing.victims if work not in self._asked
        )
        past_limit = self._newly_asked + more > view.config.preemption_round_limit + 1e-9
        if more and past_limit and self._newly_asked and not is_first:
            view.changes_at(view.now + view.config.preemption_interval)
            return False
        self._newly_asked += more
        room.take(clearing.sources, request)
        if not request.need.distinct_agents:  # A large victim may make room for further units.
            spare = min(claim.missing, fitting.units_in(room.on(clearing.agent), request))
            units = max(
                units,
                room.units_under_limits(request, clearing.agent, spare if request.need.gang else 0),
            )
        room.use(request, clearing.agent, units)
        self._placed.setdefault(request, Counter())[clearing.agent] += units
        claim.missing -= units
        return True

    def _checkpoint(self) -> tuple[Room, float]:
        return self._room.copy(), self._newly_asked

    def _roll_back(self, claim: _Claim, before: tuple[Room, float]) -> None:
        self._room, self._newly_asked = before
        claim.missing += self._placed.pop(claim.request, Counter()).total()

    def _admits(self, request: Request, agent: AgentLedger) -> bool:
        used = (self._placed.get(request, ()), self._held.get(request, ()))
        if request.need.distinct_agents and any(agent in agents for agents in used):
            return False
        return self._view.allocator.eligibility.admits(agent, request)

    def _search(self, claim: _Claim) -> Search:
        allowed = self._is_allowed_for(claim.request)
        if claim.for_balance:
            allowed = balance.restricted(self._room, allowed)
        return Search(self._room, claim.request, self._asked, allowed)

    def _is_allowed_for(self, request: Request) -> Callable[[Source, list[Source]], bool]:
        def allowed(source: Source, _: list[Source]) -> bool:
            if isinstance(source, Offer) and (source.earmarked or source in self._kept_offers):
                return False
            return not request.implied or presumed.is_on_loan(source, request.bidder)

        return allowed

    def _spare(self, works: Iterable[Work]) -> bool:
        """Those not yet asked are spared first. Return whether any was."""
        room, spared = self._room, False
        for work in sorted(works, key=lambda work: (work.tasks is None, work in self._asked)):
            spared |= not is_run_by(work, room.taken) and room.spare_if_unneeded(work)
        return spared

    def _use_leftovers(self, request: Request, placed: Counter[AgentLedger]) -> None:
        """Move units to room that other victims leave, if that spares one."""
        room = self._room
        for target in room.with_leftovers_for(request):
            for origin in [agent for agent in reversed(placed) if agent is not target]:
                units = min(placed[origin], fitting.units_in(room.on(target), request))
                if not (units and self._admits(request, target)):
                    break
                parts = self._view.workload.by_agent.get(origin, ())
                works = dict.fromkeys(part.work for part in parts if part.work in room.taken)
                if works and origin.total.plain and target.total.plain:
                    room.move(request, origin, target, units)
                    if self._spare(works):
                        placed.update({origin: -units, target: units})
                    else:
                        room.move(request, target, origin, units)

    def _result(self) -> Plan:
        room, plan = self._room, Plan()
        self._spare(source for source in reversed(room.taken) if isinstance(source, Work))
        for request, placed in self._placed.items():
            self._use_leftovers(request, placed)
        plan.victims = {s: request for s, request in room.taken.items() if isinstance(s, Work)}
        plan.offers = [s for s in room.taken if isinstance(s, Offer) and s not in self._kept_offers]
        plan.earmarks = {
            request: Mark(dict(+units), True) for request, units in self._placed.items()
        }
        plan.surplus = room.free
        return plan
