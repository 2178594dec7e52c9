"""Planning a round's claims: where covered demand will get its room, and who must go for it.

The plan is a pure function of the view and of the last round's claims and notices. Claimants are
served in fair order, in these steps:

1. Units that the claimant's own offers or free resources hold already need no claim.
2. Earlier claims are placed where they were, so that victims and deadlines stay the same.
3. New room is found for the rest, within the bounds on one round.
4. Victims that turn out not to be needed are reprieved, and `own_priority` exchanges others.
5. An offer from step 1 is rescinded if a claim needs the rest of it. Its units become claims.

Last, `own_priority` lets the requests that are left displace their own users' work.

With `--preemption_balance`, uncovered requests claim too, after the covered ones, as long as their
role stays within its ideal share and the victims' roles stay at or above theirs.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from runrig._internal.resources import Quantities, quantities
from runrig._internal.scheduling.model import AgentLedger, Offer, ResourceRequest
from runrig._internal.scheduling.offers.sorter import precedence
from runrig._internal.scheduling.preemption import implicit_demand, own_priority
from runrig._internal.scheduling.preemption.implicit_demand import ImplicitDemand
from runrig._internal.scheduling.preemption.satisfied_demand import SatisfiedDemand
from runrig._internal.scheduling.preemption.snapshot import (
    Occupant,
    PlannedEarmark,
    RoundPlan,
    Snapshot,
    Units,
)
from runrig._internal.scheduling.preemption.victims import (
    Candidate,
    VictimSearch,
    reprieve_unneeded,
)
from runrig._internal.scheduling.preemption.view import RoundView
from runrig._internal.scheduling.preemption.workload import Work
from runrig._internal.scheduling.roles import Rank, Role

# These bound a round's pause. A gang is planned whole, whatever its size.
_NEW_UNITS_PER_ROUND = 500
_MOST_PLACES = 2000  # A place is one request's earmark on one agent. Every round checks each again.


@dataclass(slots=True)
class _Claim:
    """A request's units that may claim room, and have found none so far."""

    request: ResourceRequest
    missing: int
    for_balance: bool = False

    @property
    def may_need_rollback(self) -> bool:
        """Whether it is a gang that could find room for only a part."""
        return self.request.need.gang and self.missing > 1


def plan_claims(
    view: RoundView, earlier: Mapping[ResourceRequest, Units], deadlines: Mapping[Work, float]
) -> RoundPlan:
    """Return a round's claims and victims, given the last round's claims and its victims' times."""
    requests = [request for of_role in view.requests.values() for request in of_role]
    claims = [_Claim(r, units) for r in requests if (units := view.coverage.units(r))]
    claims.sort(key=lambda claim: _claim_order(claim.request))
    if view.settings.balance:
        claims += _claims_for_balance(view, requests)
    implicit = implicit_demand.find(view, earlier)
    displacers = own_priority.displacing_requests(view)
    if not (claims or implicit or displacers):
        return RoundPlan()
    snapshot = Snapshot.after_departures(view)
    if not displacers:
        return _Planner(snapshot, earlier, deadlines).plan(claims, implicit)

    displacer = own_priority.Displacer(snapshot, displacers, deadlines)
    kept, claimed = displacer.keep_earmarked(), Counter[ResourceRequest]()
    for claim in claims:
        claimed[claim.request] += claim.missing
    earlier = {r: Counter(units) - kept.get(r, Counter()) for r, units in earlier.items()}
    plan = _Planner(snapshot, earlier, deadlines).plan(claims, implicit)
    displacer.add_to(plan, claimed)
    return plan


def _claim_order(request: ResourceRequest) -> tuple[list[Rank], int]:
    return precedence(request.framework_role), -request.need.priority


class _Planner:
    """The state of one call of `plan_claims`."""

    def __init__(
        self,
        snapshot: Snapshot,
        earlier: Mapping[ResourceRequest, Units],
        notified: Collection[Work],
    ) -> None:
        self._view = snapshot.view
        self._earlier = {request: dict(units) for request, units in earlier.items()}
        self._notified = notified
        self._snapshot = snapshot
        self._satisfied = SatisfiedDemand(self._snapshot)
        self._placed: defaultdict[ResourceRequest, Counter[AgentLedger]] = defaultdict(Counter)
        self._new_victims_size = 0.0  # As a part of the cluster.
        places = sum(map(len, earlier.values()))
        self._units_left = min(_NEW_UNITS_PER_ROUND, _MOST_PLACES - places)
        self._failed: set[object] = set()  # Claims like these will find no room either.

    def plan(self, claims: list[_Claim], implicit: list[ImplicitDemand]) -> RoundPlan:
        """Take the five steps at the top of this module."""
        snapshot, satisfied = self._snapshot, self._satisfied

        for count in (satisfied.count_offered, satisfied.count_free):
            for claim in claims:
                if claim.missing:
                    claim.missing -= count(claim.request, claim.missing)

        for claim in claims:
            if claim.missing and (earlier := self._earlier.get(claim.request)):
                self._renew(claim, earlier)
        implicit = [self._renew_implicit(demand) for demand in implicit]

        for claim in claims:
            if claim.missing and not self._view.must_wait_until(claim.request.backoff.until):
                self._find_room(claim)
        for demand in implicit:
            claimed = {a for r, units in self._placed.items() if r.implicit for a in units}
            if request := implicit_demand.best_request(snapshot, demand, claimed):
                self._find_room(_Claim(request, 1))

        reprieve_unneeded(snapshot, self._placed, self._notified)
        stand_ins = own_priority.spare_urgent(snapshot, self._placed, self._notified)

        for request, agent, units in satisfied.give_up_needed_offers():
            self._placed[request][agent] += units
        return self._result(stand_ins)

    def _renew(self, claim: _Claim, earlier: Units) -> None:
        """Place a claim where it was. What is placed is taken off `earlier`."""
        checkpoint = self._checkpoint() if claim.may_need_rollback else None
        search = self._search(claim)
        for agent, count in list(earlier.items()):
            if not self._snapshot.admits(claim.request, agent):
                continue
            for units in range(min(count, claim.missing), 0, -1):
                candidate = search.on(agent, units)
                if candidate and self._commit(claim, candidate, units):
                    earlier[agent] -= units
                    break
        if checkpoint and claim.missing:
            self._roll_back(claim, checkpoint)

    def _renew_implicit(self, demand: ImplicitDemand) -> ImplicitDemand:
        """Renew its earlier claims, and return it with what is on loan beyond those."""
        on_loan = demand.on_loan
        renewed = implicit_demand.renewed(self._snapshot, demand, self._earlier, self._notified)
        for request, agent in renewed:
            claim = _Claim(request, 1)
            self._renew(claim, {agent: 1})
            if not claim.missing:
                on_loan = quantities.excess(on_loan, request.need.resources.scalars)
        return demand._replace(on_loan=on_loan)

    def _find_room(self, claim: _Claim) -> None:
        """Place the missing units one at a time, each where it is cheapest."""
        request, need = claim.request, claim.request.need
        gang_size = claim.missing if need.gang else 0
        likeness = (request.framework_role, need, gang_size, claim.for_balance)
        if likeness in self._failed:
            return
        if self._units_left <= 0:
            self._view.continue_next_round()
            return
        checkpoint = self._checkpoint() if claim.may_need_rollback else None
        is_first_gang = need.gang and not self._new_victims_size
        search = self._search(claim)
        while claim.missing and (need.gang or self._units_left > 0):
            candidate = search.best(lambda agent: self._snapshot.admits(request, agent))
            if not (candidate and self._commit(claim, candidate, 1, unlimited=is_first_gang)):
                self._failed.add(likeness)
                break
            self._units_left -= 1
        if checkpoint and claim.missing:
            self._roll_back(claim, checkpoint)
        elif claim.missing and self._units_left <= 0:
            self._view.continue_next_round()

    def _commit(
        self, claim: _Claim, candidate: Candidate, units: int, *, unlimited: bool = False
    ) -> bool:
        """Evict the candidate's occupants and place the units.

        Return False instead if its new victims would pass `--preemption_round_limit`. A round's
        first new victims always pass, or a large claim would never be met. Return False too if a
        victim is its own user's and more urgent, since that would only displace it again.
        """
        view, snapshot, request, agent = self._view, self._snapshot, claim.request, candidate.agent
        if own_priority.is_outranked(request, candidate.victims):
            return False
        more = sum(view.size_of(w.scalars) for w in candidate.victims if w not in self._notified)
        is_past_limit = self._new_victims_size + more > view.settings.round_limit + 1e-9
        if more and is_past_limit and self._new_victims_size and not unlimited:
            view.continue_next_round()
            return False
        self._new_victims_size += more
        snapshot.evict(candidate.occupants, request)
        if request.need.gang:  # A large victim may make room for further units.
            fitting = min(claim.missing, request.units_in(snapshot.free_on(agent)))
            units = max(units, snapshot.units_under_limits(request, agent, fitting))
        snapshot.place(request, agent, units)
        self._placed[request][agent] += units
        claim.missing -= units
        return True

    def _checkpoint(self) -> tuple[Snapshot, float]:
        return self._snapshot.copy(), self._new_victims_size

    def _roll_back(self, claim: _Claim, checkpoint: tuple[Snapshot, float]) -> None:
        """Undo the part of a gang that was placed since the checkpoint."""
        snapshot, self._new_victims_size = checkpoint
        self._snapshot.restore(snapshot)
        claim.missing += self._placed.pop(claim.request, Counter()).total()

    def _search(self, claim: _Claim) -> VictimSearch:
        request = claim.request

        def may_evict(occupant: Occupant, chosen: Collection[Occupant]) -> bool:
            if isinstance(occupant, Offer) and occupant.claimed and occupant.displacer:
                return False
            if claim.for_balance and not _is_within_debt(self._snapshot, occupant, chosen):
                return False
            if request.implicit:
                return implicit_demand.is_on_loan(occupant, request.framework_role)
            return not implicit_demand.is_won_back(occupant)

        return VictimSearch(self._snapshot, request, self._notified, may_evict)

    def _result(self, stand_ins: dict[Work, list[Work]]) -> RoundPlan:
        evicted, kept = self._snapshot.evicted, self._satisfied.kept_offers()
        return RoundPlan(
            earmarks={
                request: PlannedEarmark({a: n for a, n in units.items() if n > 0}, is_claim=True)
                for request, units in self._placed.items()
            },
            victims={each: request for each, request in evicted.items() if isinstance(each, Work)},
            stand_ins=stand_ins,
            margin_waived=set(self._snapshot.margin_waived),
            offers=[each for each in evicted if isinstance(each, Offer) and each not in kept],
            surplus=self._snapshot.free,
            kept_offers=kept,
            in_offers=self._satisfied.units_in_offers(),
        )


# Balancing: claims beyond guarantees, toward weighted fair shares


def _claims_for_balance(view: RoundView, requests: list[ResourceRequest]) -> Iterator[_Claim]:
    """Yield the uncovered units with which each role would still be within its ideal share."""
    left: dict[Role, Quantities] = {}
    for request in requests:
        role = request.framework_role.role
        if role not in left:
            left[role] = quantities.excess(view.own_share(role).ideal, _consumed_by_own(role))
        covered = quantities.times(request.need.resources.scalars, view.coverage.units(request))
        left[role] = quantities.excess(left[role], covered)
    for request in sorted(requests, key=_claim_order):
        role, scalars = request.framework_role.role, request.need.resources.scalars
        uncovered = max(0, view.allowed_units[request] - view.coverage.units(request))
        units = quantities.units_in(left[role], scalars, uncovered)
        if units and scalars and (units == uncovered or not request.need.gang):
            left[role] = quantities.excess(left[role], quantities.times(scalars, units))
            yield _Claim(request, units, for_balance=True)


def _is_within_debt(snapshot: Snapshot, occupant: Occupant, chosen: Collection[Occupant]) -> bool:
    """Return whether its role has a debt, and would stay at or above its ideal share without it.

    An offer may always go.
    """
    if isinstance(occupant, Offer):
        return True
    role = occupant.framework_role.role
    debt = snapshot.view.own_share(role).debt
    also_chosen = [
        other.scalars
        for other in chosen
        if isinstance(other, Work) and other.framework_role.role is role
    ]
    going = quantities.total(snapshot.given_up.get(role, {}), occupant.scalars, *also_chosen)
    owed = debt.keys() & occupant.scalars
    return bool(owed) and all(going[name] <= debt[name] for name in owed)


def _consumed_by_own(role: Role) -> Quantities:
    """Return what the role consumes apart from its sub-roles."""
    by_children = quantities.total(*(child.consumed for child in role.children.values()))
    return quantities.excess(role.consumed, by_children)
