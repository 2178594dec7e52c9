"""Passing unanswered offers to demand-driven requests, in every mode of preemption.

An ordinary framework is offered all that is free, and may keep it for `--offer_hold`. A request
should not wait that long for room that nobody uses. So once an offer is *stale*, it is rescinded if
a request of another framework would then fit, and the request gets an earmark there.
"""

from collections import Counter
from collections.abc import Collection

from runrig._internal.scheduling.model import AgentLedger, Offer, ResourceRequest
from runrig._internal.scheduling.offers.eligibility import filter_on
from runrig._internal.scheduling.offers.sorter import precedence
from runrig._internal.scheduling.preemption.snapshot import (
    Occupant,
    PlannedEarmark,
    RoundPlan,
    Snapshot,
)
from runrig._internal.scheduling.preemption.victims import VictimSearch
from runrig._internal.scheduling.preemption.view import RoundView
from runrig._internal.scheduling.quota import HeadroomTrial

_STALE_PART_OF_HOLD = 1 / 6
_UNITS_PER_ROUND = 1000  # Of one request, unless it is a gang.


def add_earmarks(view: RoundView, plan: RoundPlan) -> None:
    """Add to the plan the stale offers to rescind, and earmarks for those who get their room."""
    takers = [
        taker
        for taker in view.ledger.requesting
        if taker.preferences.demand_driven and taker.demand.waiting()
    ]
    if not takers or not (stale := _stale_offers(view) - plan.kept_offers):
        return
    snapshot = Snapshot(view)
    for request, planned in plan.earmarks.items():
        snapshot.promise(request, planned.units)
    for taker in sorted(takers, key=precedence):
        for request in taker.demand.waiting():
            has_earmark = request in plan.earmarks or request.earmark
            if has_earmark or view.must_wait_until(request.backoff.until):
                continue
            if view.is_demand(request):
                _pass_offers(snapshot, request, stale, plan)


def _stale_offers(view: RoundView) -> set[Offer]:
    timeout = view.allocator.settings.offer_hold * _STALE_PART_OF_HOLD
    stale = set()
    for offer in view.allocator.offers.values():  # Oldest first.
        if view.must_wait_until(offer.made_at + timeout):
            break
        if not offer.earmarked:
            stale.add(offer)
    return stale


def _pass_offers(
    snapshot: Snapshot, request: ResourceRequest, stale: set[Offer], plan: RoundPlan
) -> None:
    """Plan an earmark for one request, if rescinding stale offers would help it."""
    trial = snapshot.copy()
    wanted = request.unserved if request.need.gang else min(request.unserved, _UNITS_PER_ROUND)
    units = _place(trial, request, wanted, stale, plan)
    offers = [o for o in trial.evicted if isinstance(o, Offer) and o not in snapshot.evicted]
    if offers and (units.total() == wanted or not request.need.gang):
        snapshot.restore(trial)
        plan.earmarks[request] = PlannedEarmark(dict(units), is_claim=False)
        plan.offers = list(dict.fromkeys([*plan.offers, *offers]))


def _place(
    snapshot: Snapshot, request: ResourceRequest, wanted: int, stale: set[Offer], plan: RoundPlan
) -> Counter[AgentLedger]:
    """Place up to `wanted` units in free room and stale offers, as far as quota allows."""
    taker, earmarked = request.framework_role, plan.earmarked_agents()

    def may_evict(occupant: Occupant, _: Collection[Occupant]) -> bool:
        return occupant in stale and occupant.framework_role.framework_id != taker.framework_id

    def admits(agent: AgentLedger) -> bool:
        if agent in earmarked or agent.earmarks or filter_on(taker, agent, request.need.resources):
            return False
        return snapshot.admits(request, agent)

    search = VictimSearch(snapshot, request, (), may_evict, only_offers=True)
    headroom = HeadroomTrial(snapshot.view.ledger, request)
    units = Counter[AgentLedger]()
    while units.total() < wanted and (candidate := search.best(admits)):
        if not headroom.take_unit(o for o in candidate.occupants if isinstance(o, Offer)):
            break
        snapshot.evict(candidate.occupants, request)
        snapshot.place(request, candidate.agent, 1)
        units[candidate.agent] += 1
    return units
