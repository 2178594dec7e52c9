"""An earmark without victims for a request that starves, in every mode of preemption.

On a busy cluster, each task that ends frees a little room, which a small request takes at once. A
large one can wait for ever, though fair order would serve it first. So the oldest request that has
found no room for `--offer_hold` gets an earmark, and room gathers there as tasks end.

Gathering leaves resources idle. So there is one such earmark at a time, and none for a request that
a limit or a budget would refuse anyway, or while a framework with a lower share could be served.
Nor does room gather where a task must end first whose own jobs are waiting: see `waivers`.
"""

from collections import Counter
from collections.abc import Callable, Iterator

from runrig._internal.resources import NOTHING, Resources, pooled, quantities
from runrig._internal.scheduling import quota
from runrig._internal.scheduling.model import AgentLedger, Earmark, FrameworkRole, ResourceRequest
from runrig._internal.scheduling.offers.sorter import has_lower_share, precedence
from runrig._internal.scheduling.preemption.allowances import Allowances
from runrig._internal.scheduling.preemption.snapshot import PlannedEarmark, RoundPlan, Units
from runrig._internal.scheduling.preemption.view import RoundView
from runrig._internal.scheduling.waivers import Parent


def add_earmark(view: RoundView, plan: RoundPlan) -> None:
    """Add to the plan the earmark that is gathering already, or else one for a starving request."""
    for earmark in view.allocator.earmarks:
        if _may_go_on(view, plan, earmark):
            _gather(plan, earmark.request, dict(earmark.units))
            return
    if not (starving := sorted(_long_waiting(view, plan), key=lambda request: request.made_at)):
        return
    allowances = _left_by(view, plan)
    first = min(_rivals(view, allowances), key=precedence, default=None)
    for request in starving:
        if first and has_lower_share(first, request.framework_role):
            continue
        if _lacks_only_room(view, plan, request, allowances) and (
            units := _best_agents(view, plan, request)
        ):
            _gather(plan, request, units)
            return


def _left_by(view: RoundView, plan: RoundPlan) -> Allowances:
    """Return what user limits and model limits allow, beside offers and the plan's earmarks."""
    allowances = view.allowances(with_offers=True)
    for request, planned in plan.earmarks.items() if view.roles.with_holdings else ():
        for agent, units in planned.units.items():
            allowances.take_on(request, agent, units)
    return allowances


def _may_go_on(view: RoundView, plan: RoundPlan, earmark: Earmark) -> bool:
    request = earmark.request
    is_part_of_a_gang = request.need.gang and request.unserved
    if earmark.is_claim or request in plan.earmarks or is_part_of_a_gang:
        return False
    allowances = _left_by(view, plan)
    if not _lacks_only_room(view, plan, request, allowances):
        return False
    if _must_give_way(view, earmark, allowances):
        return False
    for agent, units in earmark.units.items():
        if allowances.units_on(request, agent, units) < units:
            return False
        if _units_beside_parents(view, plan, request, agent, units) < units:
            return False
        allowances.take_on(request, agent, units)
    return True


def _units_beside_parents(
    view: RoundView, plan: RoundPlan, request: ResourceRequest, agent: AgentLedger, units: int
) -> int:
    """Return how many of these units may gather on the agent."""
    if not (parents := view.allocator.parents.get(agent.id)):
        return units

    def fitting_beside(staying: list[Parent]) -> int:
        room = agent.total
        for parent in staying:
            room = room.without(parent.resources)
        return min(units, request.units_in(room))

    return _beside_waived(view, plan, request, parents, fitting_beside)


def _quota_allows_beside_parents(
    view: RoundView, plan: RoundPlan, request: ResourceRequest
) -> bool:
    """Return whether others' guarantees leave room for the request, wherever parents run."""
    if not view.allocator.parents:
        return True
    amounts = quantities.times(request.need.resources.scalars, _units_at_once(request))

    def allows_beside(staying: list[Parent]) -> bool:
        held = quantities.total(*(parent.resources.scalars for parent in staying))
        return quota.would_allow_once_free(view.ledger, request.framework_role, amounts, held)

    parents = [parent for each in view.allocator.parents.values() for parent in each]
    return bool(_beside_waived(view, plan, request, parents, allows_beside))


def _beside_waived(
    view: RoundView,
    plan: RoundPlan,
    request: ResourceRequest,
    parents: list[Parent],
    fitting_beside: Callable[[list[Parent]], int],
) -> int:
    """Return what fits beside the parents that the request's waiver covers, renewed if due."""
    waiver = plan.waivers.get(request, request.waiver)
    held_since = request.waiting_since + view.allocator.settings.offer_hold
    covered = [parent for parent in parents if waiver.covers(parent.started_at, held_since)]
    if (allowed := fitting_beside(covered)) == fitting_beside(parents):
        return allowed
    waits_since = min(parent.waits_since for parent in parents if parent not in covered)
    if view.must_wait_until(waiver.renewable_at(waits_since, held_since)):
        return allowed
    plan.waivers[request] = waiver.renewed(view.now, held_since)
    return fitting_beside(parents)


def _lacks_only_room(
    view: RoundView, plan: RoundPlan, request: ResourceRequest, allowances: Allowances
) -> bool:
    return (
        _could_be_served(view, request, allowances)
        and not _is_in_own_offers(request)
        and _quota_allows_beside_parents(view, plan, request)
    )


def _units_at_once(request: ResourceRequest) -> int:
    return request.count - request.offered if request.need.gang else 1


def _must_give_way(view: RoundView, earmark: Earmark, allowances: Allowances) -> bool:
    """Return whether a job waits for its own role's tasks, while a lower share waits too.

    Otherwise one user could keep an agent idle for good, with a small job and a large one.
    """
    request, taker = earmark.request, earmark.request.framework_role
    waits_for_itself = taker.preferences.runs_jobs and any(
        request.units_in(agent.total.without(agent.allocated.get(taker, NOTHING))) < units
        for agent, units in earmark.units.items()
    )
    return waits_for_itself and any(
        has_lower_share(rival, taker) for rival in _rivals(view, allowances)
    )


def _long_waiting(view: RoundView, plan: RoundPlan) -> Iterator[ResourceRequest]:
    """Yield the requests that have found no room for `--offer_hold`, and have no earmark."""
    hold = view.allocator.settings.offer_hold
    for framework_role in view.ledger.requesting:
        for request in framework_role.demand.waiting():
            starves_at = max(request.waiting_since + hold, request.backoff.until)
            if not view.must_wait_until(starves_at) and request not in plan.earmarks:
                yield request


def _rivals(view: RoundView, allowances: Allowances) -> Iterator[FrameworkRole]:
    """Yield those whom fair order could serve.

    One that states no demand counts while it has neither declined nor an offer to answer.
    """
    for rival in view.ledger.requesting:
        if any(_could_be_served(view, request, allowances) for request in rival.demand.waiting()):
            yield rival
    for rival in view.ledger.implicitly_requesting:
        if not (rival.declined or rival.offers or allowances.is_barred(rival)):
            yield rival


def _could_be_served(view: RoundView, request: ResourceRequest, allowances: Allowances) -> bool:
    """Return whether it would be offered, once enough of others' tasks had ended."""
    if not view.allocator.eligibility.could_ever_fit(request):
        return False
    units = _units_at_once(request)
    if not allowances.allows(request, units):
        return False
    amounts = quantities.times(request.need.resources.scalars, units)
    return quota.would_allow_once_free(view.ledger, request.framework_role, amounts)


def _is_in_own_offers(request: ResourceRequest) -> bool:
    """Return whether the offers of a framework that is offered everything hold it already."""
    if request.framework_role.preferences.demand_driven:
        return False
    pools: dict[AgentLedger, Resources] = {}
    for offer in request.framework_role.offers:
        pools[offer.agent] = pooled(pools.get(offer.agent, NOTHING), offer.resources)
    units = sum(request.units_in(pool) for agent, pool in pools.items() if request.allows(agent))
    return units >= (request.count if request.need.gang else 1)


def _best_agents(view: RoundView, plan: RoundPlan, request: ResourceRequest) -> Units | None:
    """Place one unit, or a whole gang, where most of the room is there already.

    A poor choice does little harm, since units move when room comes free elsewhere.
    """
    scalars, earmarked = request.need.resources.scalars, plan.earmarked_agents()
    agents = [
        agent
        for agent in view.ledger.agents.values()
        if request.units_in(agent.total) and view.allocator.eligibility.admits(agent, request)
    ]

    def remoteness(agent: AgentLedger) -> tuple[bool, float]:
        offered = (offer.resources.scalars for offer in agent.offers)
        unused = quantities.total(agent.available.scalars, *offered)
        lacking = sum(max(0, 1 - unused.get(name, 0) / n) for name, n in scalars.items())
        return agent in earmarked, lacking

    agents.sort(key=remoteness)
    missing = request.unserved if request.need.gang else 1
    units, allowances = Counter[AgentLedger](), _left_by(view, plan)
    for only_available in (True, False):
        for agent in agents:
            fitting = request.units_in(agent.available if only_available else agent.total)
            most = _units_beside_parents(
                view, plan, request, agent, min(fitting, units[agent] + missing)
            )
            if count := allowances.units_on(request, agent, max(0, most - units[agent])):
                allowances.take_on(request, agent, count)
                units[agent] += count
                missing -= count
            if not missing:
                return dict(units)
    return None


def _gather(plan: RoundPlan, request: ResourceRequest, units: Units) -> None:
    """Plan the earmark, and rescind others' offers there that hold some of what is missing."""
    plan.earmarks[request] = PlannedEarmark(units, is_claim=False)
    for agent, count in units.items():
        free = agent.free
        for offer in agent.offers:
            is_own = offer.framework_role.framework_id == request.framework_role.framework_id
            if is_own or offer.earmarked or offer in plan.kept_offers:
                continue
            with_offer = pooled(free, offer.resources)
            if request.part_for(with_offer, count) != request.part_for(free, count):
                free = with_offer
                if offer not in plan.offers:
                    plan.offers.append(offer)
