"""In every mode, a demand-driven request does not wait long for another's unanswered offer."""

from collections import Counter

from runrig._internal.scheduling.model import AgentLedger, Offer, ResourceRequest
from runrig._internal.scheduling.offers.eligibility import filter_on
from runrig._internal.scheduling.offers.sorter import precedence
from runrig._internal.scheduling.preemption.plan import PlannedEarmark, RoundPlan
from runrig._internal.scheduling.preemption.snapshot import Occupant, Snapshot
from runrig._internal.scheduling.preemption.victims import VictimSearch
from runrig._internal.scheduling.preemption.view import ClusterView
from runrig._internal.scheduling.roles import Role

_STALE_PART_OF_HOLD = 1 / 6
_UNITS_PER_ROUND = 1000


def add_earmarks(view: ClusterView, plan: RoundPlan) -> None:
    framework_roles = [
        b for b in view.ledger.requesting if b.preferences.demand_driven and b.demand.waiting()
    ]
    patience = view.allocator.settings.offer_hold * _STALE_PART_OF_HOLD
    if not framework_roles or not (stale := _stale_offers(view, patience) - plan.kept_offers):
        return
    room = Snapshot(view)
    for framework_role in sorted(framework_roles, key=precedence):
        for request in framework_role.demand.waiting():
            has_earmark = request in plan.earmarks or request.earmark
            if not (has_earmark or view.changes_at(request.backoff.until)):
                _pass_offers(room, request, stale, plan)


def _stale_offers(view: ClusterView, patience: float) -> set[Offer]:
    stale = set()
    for offer in view.allocator.offers.values():  # Oldest first.
        if view.changes_at(offer.made_at + patience):
            break
        if not offer.earmarked:
            stale.add(offer)
    return stale


def _pass_offers(
    room: Snapshot, request: ResourceRequest, stale: set[Offer], plan: RoundPlan
) -> None:
    trial = room.copy()
    wanted = request.unserved if request.need.gang else min(request.unserved, _UNITS_PER_ROUND)
    units = _place(trial, request, wanted, stale, plan)
    offers = [s for s in trial.taken if isinstance(s, Offer) and s not in room.taken]
    if offers and (units.total() == wanted or not request.need.gang):
        room.restore(trial)
        plan.earmarks[request] = PlannedEarmark(dict(units), False)
        plan.offers = list(dict.fromkeys([*plan.offers, *offers]))


def _place(
    room: Snapshot, request: ResourceRequest, wanted: int, stale: set[Offer], plan: RoundPlan
) -> Counter[AgentLedger]:
    framework_role, resources, units = (
        request.framework_role,
        request.need.resources,
        Counter[AgentLedger](),
    )
    claimed = {agent for mark in plan.earmarks.values() for agent in mark.units}

    def may_take(source: Occupant, _: list[Occupant]) -> bool:
        return source in stale and source.framework_role.framework_id != framework_role.framework_id

    def admits(agent: AgentLedger) -> bool:
        is_spoken_for = (
            agent in claimed or agent.earmarks or filter_on(framework_role, agent, resources)
        )
        return not is_spoken_for and room.admits(request, agent)

    search = VictimSearch(room, request, (), may_take, tasks_too=False)
    allowance = _Allowance(room.view, request)
    while units.total() < wanted and (clearing := search.best(admits)):
        if not allowance.pays_for_a_unit(clearing.sources):
            break
        room.take(clearing.sources, request)
        room.use(request, clearing.agent, 1)
        units[clearing.agent] += 1
    return units


class _Allowance:
    """How much others' guarantees would let a request have, as offers are rescinded for it."""

    def __init__(self, view: ClusterView, request: ResourceRequest) -> None:
        roles, self._taker = view.roles, request.framework_role.role
        self._borrows = view.ledger.lending.lends_to(request.framework_role)
        self._need = request.need.resources.scalars
        allowed = view.ledger.lending.beyond_headroom(request.framework_role)
        self._left = {name: allowed.get(name, roles.available(name)) for name in self._need}
        self._rescinded = Counter[tuple[Role, str]]()

    def pays_for_a_unit(self, rescinded: list[Occupant]) -> bool:
        for name, amount in self._need.items():
            freed = (self._free(offer, name) for offer in rescinded if isinstance(offer, Offer))
            self._left[name] += sum(freed) - amount
        return min(self._left.values(), default=0) >= 0

    def _free(self, offer: Offer, name: str) -> int:
        """The part of an offer that would not then be held for its own role's guarantee."""
        free = amount = offer.resources.scalars.get(name, 0)
        for role in offer.framework_role.role.lineage:
            is_held = role not in self._taker.lineage and (role.presumed or not self._borrows)
            if is_held and name in role.guarantees:
                holds = role.consumed_or_offered(name) - self._rescinded[role, name]
                free = min(free, max(0, holds - role.guarantees[name]))
                self._rescinded[role, name] += amount
        return free
