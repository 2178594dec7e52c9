"""Planning the claims of covered demand. This is a pure function of the view and what stands."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from runrig._internal.resources import quantities
from runrig._internal.scheduling import fitting
from runrig._internal.scheduling.model import AgentLedger, Offer, ResourceRequest
from runrig._internal.scheduling.offers.sorter import precedence
from runrig._internal.scheduling.preemption import balance, implicit_demand
from runrig._internal.scheduling.preemption.plan import PlannedEarmark, RoundPlan, Units
from runrig._internal.scheduling.preemption.reprieve import spare_unneeded
from runrig._internal.scheduling.preemption.satisfied_demand import SatisfiedDemand
from runrig._internal.scheduling.preemption.snapshot import Occupant, Snapshot
from runrig._internal.scheduling.preemption.victims import Candidate, VictimSearch
from runrig._internal.scheduling.preemption.view import ClusterView
from runrig._internal.scheduling.preemption.workload import Work

# These bound a round's pause. A gang is planned whole, whatever its size.
_NEW_UNITS_PER_ROUND = 500
_MOST_PLACES = 2000  # A place is one request's earmark on one agent. Every round checks each again.


@dataclass(slots=True)
class _Claim:
    request: ResourceRequest
    missing: int
    for_balance: bool = False

    @property
    def may_be_split(self) -> bool:
        """Whether it is a gang that could find room for only a part."""
        return self.request.need.gang and self.missing > 1


def plan_claims(
    view: ClusterView, standing: Mapping[ResourceRequest, Units], asked: Collection[Work]
) -> RoundPlan:
    """`standing` is the last round's claims as they are now, and `asked` its victims."""
    requests = [request for of_role in view.requests.values() for request in of_role]
    claims = [
        _Claim(request, units) for request in requests if (units := view.coverage.units(request))
    ]
    claims.sort(
        key=lambda claim: (precedence(claim.request.framework_role), -claim.request.need.priority)
    )
    if view.settings.balance:
        claims += [
            _Claim(request, units, True) for request, units in balance.within_ideal(view, requests)
        ]
    hopefuls = implicit_demand.hopefuls(view, standing)
    if not claims and not hopefuls:
        return RoundPlan()
    return _Planner(view, standing, asked).plan(claims, hopefuls)


class _Planner:
    def __init__(
        self, view: ClusterView, standing: Mapping[ResourceRequest, Units], asked: Collection[Work]
    ) -> None:
        self._view = view
        self._standing = {request: dict(units) for request, units in standing.items()}
        self._asked = asked
        self._room = Snapshot.of(view)
        self._holdings = SatisfiedDemand(self._room)
        self._placed: defaultdict[ResourceRequest, Counter[AgentLedger]] = defaultdict(Counter)
        self._newly_asked = 0.0  # As a share of the cluster.
        self._units_left = min(
            _NEW_UNITS_PER_ROUND, _MOST_PLACES - sum(map(len, standing.values()))
        )
        self._hopeless: set[object] = set()

    def plan(
        self, claims: list[_Claim], hopefuls: list[implicit_demand.ImplicitDemand]
    ) -> RoundPlan:
        for count in (self._holdings.count_offered, self._holdings.count_free):
            for claim in claims:
                claim.missing -= count(claim.request, claim.missing) if claim.missing else 0
        for claim in claims:
            if claim.missing and (earlier := self._standing.get(claim.request)):
                self._keep_standing(claim, earlier)
        hopefuls = [self._keep_presumed(hopeful) for hopeful in hopefuls]
        for claim in claims:
            if claim.missing and not self._view.changes_at(claim.request.backoff.until):
                self._find_room(claim)
        for hopeful in hopefuls:
            if request := implicit_demand.best_request(
                self._room, hopeful, self._presumed_agents()
            ):
                self._find_room(_Claim(request, 1))
        spare_unneeded(self._room, self._placed, self._asked)
        for request, agent, units in self._holdings.give_way():
            self._placed[request][agent] += units
        return self._result()

    def _keep_standing(self, claim: _Claim, earlier: Units) -> None:
        """Place it where it was. What is placed is taken off `earlier`."""
        request = claim.request
        before = self._checkpoint() if claim.may_be_split else None
        search = self._search(claim)
        for agent, count in list(earlier.items()):
            units = min(count, claim.missing) if self._room.admits(request, agent) else 0
            while units and not (
                (clearing := search.on(agent, units)) and self._commit(claim, clearing, units)
            ):
                units -= 1
            earlier[agent] -= units
        if before and claim.missing:
            self._roll_back(claim, before)

    def _keep_presumed(
        self, hopeful: implicit_demand.ImplicitDemand
    ) -> implicit_demand.ImplicitDemand:
        """Return it with what is on loan beyond the claims that stand."""
        on_loan = hopeful.on_loan
        for request, agent in implicit_demand.renewed(
            self._room, hopeful, self._standing, self._asked
        ):
            self._keep_standing(claim := _Claim(request, 1), {agent: 1})
            if not claim.missing:
                on_loan = quantities.excess(on_loan, request.need.resources.scalars)
        return hopeful._replace(on_loan=on_loan)

    def _presumed_agents(self) -> set[AgentLedger]:
        return {a for request, units in self._placed.items() if request.implied for a in units}

    def _find_room(self, claim: _Claim) -> None:
        request, need = claim.request, claim.request.need
        likeness = (
            request.framework_role,
            need,
            claim.missing if need.gang else 0,
            claim.for_balance,
        )
        if likeness in self._hopeless:
            return
        if self._units_left <= 0:
            self._continue_next_round()
            return
        before = self._checkpoint() if claim.may_be_split else None
        is_first_gang = need.gang and not self._newly_asked
        search = self._search(claim)
        while claim.missing and (need.gang or self._units_left > 0):
            clearing = search.best(lambda agent: self._room.admits(request, agent))
            if not (clearing and self._commit(claim, clearing, 1, unlimited=is_first_gang)):
                self._hopeless.add(likeness)
                break
            self._units_left -= 1
        if before and claim.missing:
            self._roll_back(claim, before)
        elif claim.missing and self._units_left <= 0:
            self._continue_next_round()

    def _commit(
        self, claim: _Claim, clearing: Candidate, units: int, *, unlimited: bool = False
    ) -> bool:
        """Return False if that would ask for more than one round may."""
        view, request, room, agent = self._view, claim.request, self._room, clearing.agent
        more = sum(
            view.share_of(work.scalars) for work in clearing.victims if work not in self._asked
        )
        past_limit = self._newly_asked + more > view.settings.round_limit + 1e-9
        if more and past_limit and self._newly_asked and not unlimited:
            self._continue_next_round()
            return False
        self._newly_asked += more
        room.take(clearing.sources, request)
        if request.need.gang:  # A large victim may make room for further units.
            fit = min(claim.missing, fitting.units_in(room.on(agent), request))
            units = max(units, room.units_under_limits(request, agent, fit))
        room.use(request, agent, units)
        self._placed[request][agent] += units
        claim.missing -= units
        return True

    def _continue_next_round(self) -> None:
        self._view.changes_at(self._view.now + self._view.settings.interval)

    def _checkpoint(self) -> tuple[Snapshot, float]:
        return self._room.copy(), self._newly_asked

    def _roll_back(self, claim: _Claim, before: tuple[Snapshot, float]) -> None:
        room, self._newly_asked = before
        self._room.restore(room)
        claim.missing += self._placed.pop(claim.request, Counter()).total()

    def _search(self, claim: _Claim) -> VictimSearch:
        request = claim.request

        def allowed(source: Occupant, _: list[Occupant]) -> bool:
            if request.implied:
                return implicit_demand.is_on_loan(source, request.framework_role)
            return not implicit_demand.is_won_back(source)

        return VictimSearch(
            self._room,
            request,
            self._asked,
            balance.restricted(self._room, allowed) if claim.for_balance else allowed,
        )

    def _result(self) -> RoundPlan:
        taken, kept = self._room.taken, self._holdings.kept_offers()
        return RoundPlan(
            earmarks={r: PlannedEarmark(dict(+units), True) for r, units in self._placed.items()},
            victims={s: request for s, request in taken.items() if isinstance(s, Work)},
            offers=[s for s in taken if isinstance(s, Offer) and s not in kept],
            surplus=self._room.free,
            kept_offers=kept,
            in_offers=self._holdings.in_offers(),
        )
