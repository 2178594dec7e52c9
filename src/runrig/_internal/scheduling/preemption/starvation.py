"""In every mode, a request that starves gets an earmark without victims."""

from collections import Counter
from collections.abc import Iterator

from runrig._internal.resources import NOTHING, Resources, pooled, quantities
from runrig._internal.scheduling import fitting
from runrig._internal.scheduling.earmarks import Earmark
from runrig._internal.scheduling.model import AgentLedger, FrameworkRole, ResourceRequest
from runrig._internal.scheduling.offers.sorter import has_lower_share, precedence
from runrig._internal.scheduling.preemption.plan import PlannedEarmark, RoundPlan, Units
from runrig._internal.scheduling.preemption.view import ClusterView


def add_earmark(view: ClusterView, plan: RoundPlan) -> None:
    """The oldest request that fair order would serve, but that has long found no room."""
    for earmark in view.allocator.earmarks:
        request = earmark.request
        is_whole = not (request.need.gang and request.unserved)
        if (
            not earmark.is_claim
            and request not in plan.earmarks
            and is_whole
            and _lacks_only_room(view, request)
            and not _must_give_way(view, earmark)
        ):
            _gather(plan, request, dict(earmark.units))
            return
    starving = sorted(_long_waiting(view, plan), key=lambda request: request.made_at)
    first = min(_rivals(view), key=precedence, default=None) if starving else None
    for request in starving:
        in_turn = first is None or not has_lower_share(first, request.framework_role)
        if (
            in_turn
            and _lacks_only_room(view, request)
            and (units := _best_place(view, plan, request))
        ):
            _gather(plan, request, units)
            return


def _lacks_only_room(view: ClusterView, request: ResourceRequest) -> bool:
    return _could_be_served(view, request) and not _is_in_hand(request)


def _must_give_way(view: ClusterView, earmark: Earmark) -> bool:
    """Whether a job waits for its own role's tasks, while a role with a lower share waits too.

    Otherwise one user could keep an agent idle for good, with a small job and a large one.
    """
    request, framework_role = earmark.request, earmark.request.framework_role
    waits_for_itself = framework_role.preferences.runs_jobs and any(
        fitting.units_in(agent.total.without(agent.allocated.get(framework_role, NOTHING)), request)
        < units
        for agent, units in earmark.units.items()
    )
    return waits_for_itself and any(
        has_lower_share(rival, framework_role) for rival in _rivals(view)
    )


def _long_waiting(view: ClusterView, plan: RoundPlan) -> Iterator[ResourceRequest]:
    hold = view.allocator.settings.offer_hold
    for framework_role in view.ledger.requesting:
        for request in framework_role.demand.waiting():
            ready_at = max(request.waiting_since + hold, request.backoff.until)
            if not view.changes_at(ready_at) and request not in plan.earmarks:
                yield request


def _rivals(view: ClusterView) -> Iterator[FrameworkRole]:
    """Those whom fair order could serve. One that states no demand counts until it declines."""
    for framework_role in view.ledger.requesting:
        if any(_could_be_served(view, request) for request in framework_role.demand.waiting()):
            yield framework_role
    yield from (b for b in view.ledger.presumed if not b.declined and not b.offers)


def _could_be_served(view: ClusterView, request: ResourceRequest) -> bool:
    """Whether neither a limit nor others' guarantees would forbid it."""
    if not view.allocator.eligibility.could_ever_fit(request):
        return False
    roles, lineage = view.roles, request.framework_role.role.lineage
    if not roles.with_quota:
        return True
    units = request.count - request.offered if request.need.gang else 1
    held = roles.unlent if view.ledger.lending.lends_to(request.framework_role) else None
    for name, amount in request.need.resources.scalars.items():
        if any(
            amount * units > role.short_of(role.limits).get(name, amount * units)
            for role in lineage
        ):
            return False
        others = [top for top in roles.root.children.values() if top is not lineage[-2]]
        kept = (
            held.get(name, 0)
            if held is not None
            else sum(top.guarantees.get(name, 0) for top in others)
        )
        own = sum(role.own_headroom(name) for role in lineage[:-1])
        if amount * units > max(own, roles.capacity.get(name, 0) - kept):
            return False
    return True


def _is_in_hand(request: ResourceRequest) -> bool:
    """Whether the offers of a framework that is offered everything hold it already."""
    if request.framework_role.preferences.demand_driven:
        return False
    pools: dict[AgentLedger, Resources] = {}
    for offer in request.framework_role.offers:
        pools[offer.agent] = (
            pooled(pools[offer.agent], offer.resources) if offer.agent in pools else offer.resources
        )
    units = sum(
        fitting.units_in(pool, request)
        for agent, pool in pools.items()
        if fitting.allows(request, agent)
    )
    return units >= (request.count if request.need.gang else 1)


def _best_place(view: ClusterView, plan: RoundPlan, request: ResourceRequest) -> Units | None:
    """Where most of the room is there already. Units move later, if room comes free elsewhere."""
    scalars = request.need.resources.scalars
    claimed = {agent for mark in plan.earmarks.values() for agent in mark.units}
    agents = [
        a
        for a in view.ledger.agents.values()
        if fitting.units_in(a.total, request) and view.allocator.eligibility.admits(a, request)
    ]

    def lacking(agent: AgentLedger) -> tuple[bool, float]:
        loose = quantities.total(
            agent.available.scalars, *(o.resources.scalars for o in agent.offers)
        )
        return agent in claimed, sum(
            1 - loose.get(name, 0) / n for name, n in scalars.items() if loose.get(name, 0) < n
        )

    agents.sort(key=lacking)
    missing, units = request.unserved if request.need.gang else 1, Counter[AgentLedger]()
    for ready_only in (True, False):
        for agent in agents:
            fit = fitting.units_in(agent.available if ready_only else agent.total, request)
            if count := min(missing, fit - units[agent]):
                units[agent] += count
                missing -= count
            if not missing:
                return dict(units)
    return None


def _gather(plan: RoundPlan, request: ResourceRequest, units: Units) -> None:
    """Others' offers there are rescinded if they hold some of what is missing."""
    plan.earmarks[request] = PlannedEarmark(units, False)
    for agent, count in units.items():
        free = agent.available + agent.shared
        for offer in agent.offers:
            more = pooled(free, offer.resources)
            helps = fitting.part_for(more, request, count) != fitting.part_for(free, request, count)
            if (
                helps
                and offer.framework_role.framework_id != request.framework_role.framework_id
                and not (offer.earmarked or offer in plan.kept_offers)
            ):
                free = more
                if offer not in plan.offers:
                    plan.offers.append(offer)
