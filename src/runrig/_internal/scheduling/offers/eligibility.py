"""How much of an agent's free resources one framework may be offered, or why none.

There are two questions. `offerable` is for a framework that is offered all that it may have, as in
Mesos. `room_for` is for one request of a demand-driven framework. Both apply the same rules:

1. the agent suits the framework (capabilities, region, constraints) and the request;
2. earmarks for others come first;
3. reservations go only to their roles, and a request must fit;
4. `quota` cuts the rest down, and whoever it cuts is noted in `waiting_for_quota`;
5. what is left is not below the minimum (for `offerable`), and no filter contains it.

EXPLAIN calls the same methods, so it cannot disagree with the allocator.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from runrig._internal.resources import NOTHING, Quantities, Resources, quantities
from runrig._internal.resources.constraints import region_of
from runrig._internal.resources.gpus import model_in
from runrig._internal.resources.quantities import covers
from runrig._internal.scheduling import quota
from runrig._internal.scheduling.earmarks import unclaimed, unearmarked
from runrig._internal.scheduling.holdings import limits_on, nothing_held, passed_limit
from runrig._internal.scheduling.ledger import Ledger
from runrig._internal.scheduling.model import AgentLedger, Earmark, FrameworkRole, ResourceRequest
from runrig._internal.scheduling.offers.sorter import DRFSorter
from runrig._internal.scheduling.settings import AllocatorSettings
from runrig.wire.master import ReasonType


class Obstacle(NamedTuple):
    """Why something cannot be offered, as one of EXPLAIN's reasons."""

    reason: ReasonType
    role: str | None = None  # The one that sets the limit or the budget.
    until: float | None = None  # When a filter ends, or the budget's period turns.
    resource: str | None = None  # What the limit or the budget is of.


UNSUITED = Obstacle("CONSTRAINTS")
NO_ROOM = Obstacle("WAITING_ITS_TURN")
EARMARKED = Obstacle("EARMARKED")
_TOO_SMALL = Obstacle("TOO_SMALL")
_HELD_FOR_GUARANTEE = Obstacle("HELD_FOR_GUARANTEE")
_ANYTHING = ""  # In a `quota.Want`: no limit has this name, so only a budget holds it back.


class Eligibility:
    """Applies the rules above to the ledger as it is."""

    def __init__(self, ledger: Ledger, sorter: DRFSorter, settings: AllocatorSettings) -> None:
        self._ledger = ledger
        self._roles = ledger.roles
        self._wanting_offers = sorter.members
        self._settings = settings
        # Frameworks that quota has kept from something, with what it cut and for whom.
        # `DirtyAgents` wakes each when quota has room for it again.
        self.waiting_for_quota: dict[FrameworkRole, set[quota.Want]] = {}

    # What may be offered on one agent

    def offerable(
        self, taker: FrameworkRole, agent: AgentLedger, free: Resources
    ) -> Resources | Obstacle:
        """Return all of `free` that the framework may be offered, or why it may have none."""
        if not self.suits(agent, taker):
            return UNSUITED
        resources = self.usable(taker, agent, free)
        minimum = taker.preferences.minimum
        if minimum is None:
            minimum = self._settings.minimum
        if not (is_large_enough(resources, minimum) or _adds_a_volume(taker, agent, resources)):
            return _TOO_SMALL
        if taker.filters and (obstacle := filter_on(taker, agent, resources)):
            return obstacle
        return resources

    def usable(self, taker: FrameworkRole, agent: AgentLedger, free: Resources) -> Resources:
        """Return what earmarks, others' reservations and quota leave of `free`."""
        if agent.earmarks:
            # Room that only gathers must not keep a role from its guarantee. Quota, below, then
            # keeps the role to what it is owed.
            is_owed = any(quota.owed(taker.role, name) for name in free.scalars)
            free = unclaimed(free, agent) if is_owed else unearmarked(free, agent, taker)
        if not free.plain:
            free = free.where(taker.may_use)
        if self._roles.bounded:
            free, _ = self.within_quota(taker, taker.owner, free, agent.gpu_models)
        return free

    def room_for(
        self,
        request: ResourceRequest,
        agent: AgentLedger,
        free: Resources,
        most: int,
        beside: Quantities | None = None,
    ) -> tuple[Resources, int] | Obstacle:
        """Return what up to `most` units would take of `free` and their count, or why none may.

        `beside` is what the rest of a gang would take of each GPU model, on other agents.
        """
        taker = request.framework_role
        if not (units := request.units_in(free)):
            return NO_ROOM
        if not self.admits(agent, request):
            return UNSUITED
        if agent.earmarks:
            if owed := quota.units_owed(request):  # Room that only gathers must not take these.
                free, most = unclaimed(free, agent), min(most, owed)
            else:
                free = unearmarked(free, agent, taker)
            if not (units := request.units_in(free)):
                return EARMARKED
        units = min(units, most)
        resources = request.part_for(free, units)
        if self._roles.bounded:
            allowed, obstacle = self.within_quota(
                taker, request.user, resources, agent.gpu_models, beside
            )
            if obstacle:
                if not (units := request.units_in(allowed)):
                    return obstacle
                resources = request.part_for(allowed, units)
        if taker.filters and (obstacle := filter_on(taker, agent, resources)):
            return obstacle
        return resources, units

    def suits(self, agent: AgentLedger, taker: FrameworkRole) -> bool:
        """Return whether the framework may be offered this agent at all, whatever is free."""
        settings, preferences = self._settings, taker.preferences
        if preferences.runs_jobs and not agent.takes_jobs:
            return False
        if agent.has_gpus and settings.keep_gpu_agents_for_gpu_frameworks and not preferences.gpus:
            return False
        if (
            agent.info.domain
            and not preferences.other_regions
            and region_of(agent.info) not in (None, settings.region)
        ):
            return False
        return not preferences.constraints or preferences.constraints.allow(agent.info)

    def admits(self, agent: AgentLedger, request: ResourceRequest) -> bool:
        """Return whether a further unit of the request may go there, if there is room."""
        return agent.open and request.allows(agent) and self.suits(agent, request.framework_role)

    # Waiting for quota

    def within_quota(
        self,
        taker: FrameworkRole,
        user: str,
        resources: Resources,
        models: tuple[str, ...] = (),
        beside: Quantities | None = None,
    ) -> tuple[Resources, Obstacle | None]:
        """Return as much of `resources` as quota allows the user, and the first bound that cut any.

        Its GPUs are of `models`, and `beside` is taken to be held already. If quota cuts, a
        framework that wants offers begins to wait for it.
        """
        if obstacle := self._spent_budget(taker, user):
            return NOTHING, obstacle
        if not (bounds := quota.bounds(self._ledger, taker, user)):
            return resources, None
        if beside:
            for bound in bounds:
                quota.spend(bound.allowance, beside)
        allowed, cuts = quota.clip(resources, bounds, models)
        return allowed, self._wait_for_cuts(taker, cuts)

    def quota_against(
        self,
        request: ResourceRequest,
        parts: Mapping[AgentLedger, Resources],
        delivering: Earmark | None = None,
    ) -> Obstacle | None:
        """Return what keeps the request from having all these parts together, if quota does.

        An earmark that is being delivered is tried again by `EarmarkDelivery`, and does not wait.
        """
        taker = request.framework_role
        if obstacle := self._spent_budget(taker, request.user):
            return obstacle
        bounds = quota.bounds(self._ledger, taker, request.user, delivering)
        for agent, resources in parts.items() if bounds else ():
            if cuts := quota.clip(resources, bounds, agent.gpu_models).cuts:
                return _obstacle_of(*cuts[0]) if delivering else self._wait_for_cuts(taker, cuts)
        return None

    def units_under_model_limits(
        self, request: ResourceRequest, agent: AgentLedger, most: int
    ) -> int:
        """Return how many more units, up to `most`, the limits on the agent's GPU models allow."""
        of_models = agent.of_models(request.need.resources)
        for bound in quota.bounds(self._ledger, request.framework_role, request.user):
            most = quota.units_allowed(bound.allowance, of_models, most)
        return most

    def _spent_budget(self, taker: FrameworkRole, user: str) -> Obstacle | None:
        if not (spent := self._ledger.usage.spent_budget(taker.role.name, user)):
            return None
        is_own = spent.user is not None
        self.wait_for_quota(taker, [(user if is_own else taker.owner, _ANYTHING)])
        reason: ReasonType = "USER_BUDGET_SPENT" if is_own else "BUDGET_SPENT"
        return Obstacle(reason, spent.role, spent.turns_at, spent.name)

    def _wait_for_cuts(
        self, taker: FrameworkRole, cuts: list[tuple[quota.Bound, str]]
    ) -> Obstacle | None:
        """Have the framework wait for what was cut, and return the obstacle of the first cut."""
        if not cuts:
            return None
        self.wait_for_quota(taker, [(bound.user or taker.owner, name) for bound, name in cuts])
        return _obstacle_of(*cuts[0])

    def wait_for_quota(self, taker: FrameworkRole, wants: Iterable[quota.Want]) -> None:
        """Have the framework woken when quota allows it more of these, if it wants offers."""
        if taker in self._wanting_offers:
            self.waiting_for_quota.setdefault(taker, set()).update(wants)

    def quota_has_room(self, taker: FrameworkRole, wants: set[quota.Want]) -> bool:
        """Return whether quota would let it have some more of any of these resources."""
        return quota.has_room(self._ledger, taker, wants)

    # Checks on the whole cluster, which save looking at each agent

    def could_ever_fit(self, request: ResourceRequest) -> bool:
        """Return whether the open agents and the limits would hold it, were nothing else there."""
        version, could_fit = request.feasibility
        if version != self._ledger.layout_version:
            could_fit = self._could_ever_fit(request)
            request.feasibility = (self._ledger.layout_version, could_fit)
        return could_fit

    def _could_ever_fit(self, request: ResourceRequest) -> bool:
        ledger, taker, need = self._ledger, request.framework_role, request.need
        missing = request.count if need.gang else 1
        whole = quantities.times(need.resources.scalars, missing)
        if quota.exceeded_limit(taker.role, whole, as_if=quota.nothing_consumed):
            return False
        if ledger.roles.with_holdings and passed_limit(
            taker.role, request.user, whole, nothing_held
        ):
            return False
        fits = {total: request.units_in(total) for total in ledger.agents_by_total}
        if sum(fits[total] * count for total, count in ledger.agents_by_total.items()) < missing:
            return False
        of_models = self._model_allowances(request)
        for agent in ledger.agents.values():
            if agent.open and need.selects(agent) and self.suits(agent, taker):
                units = fits.get(agent.total, 0)
                if of_models:
                    each = agent.of_models(need.resources)
                    units = quota.units_allowed(of_models, each, units)
                    quota.spend(of_models, each, units)
                missing -= units
                if missing <= 0:
                    return True
        return False

    def _model_allowances(self, request: ResourceRequest) -> quota.Allowance:
        """Return the lowest limit on each GPU model that binds the request, if it needs GPUs."""
        lowest: quota.Allowance = {}
        if self._roles.with_holdings and "gpus" in request.need.resources.scalars:
            for _, limits in limits_on(request.framework_role.role, request.user):
                lowest |= {n: min(a, lowest.get(n, a)) for n, a in limits.items() if model_in(n)}
        return lowest

    def might_fit_now(self, taker: FrameworkRole) -> bool:
        """Return False if the whole cluster has too little available for each of its requests."""
        if not taker.preferences.demand_driven:
            return True
        return any(map(self.cluster_has_enough, taker.demand.waiting()))

    def cluster_has_enough(self, request: ResourceRequest) -> bool:
        """Return False if all agents together have too little for one unit, or for a whole gang.

        What stands idle for others' guarantees does not count, nor what its user may not have.
        """
        roles, taker, resources = self._roles, request.framework_role, request.need.resources
        units = request.unserved if request.need.gang else 1
        if resources.plain:
            for name, amount in resources.scalars.items():
                if amount * units > roles.available(name):
                    return False
        if roles.root.headroom_below and not roles.root.reserved:
            for name, allowed in quota.beyond_headroom(self._ledger, taker).items():
                if resources.scalars.get(name, 0) * units > allowed:
                    self.wait_for_quota(taker, [(taker.owner, name)])
                    return False
        return not (roles.bounded and self._is_user_out_of_room(request, units))

    def _is_user_out_of_room(self, request: ResourceRequest, units: int) -> bool:
        """Return whether a budget or a user limit forbids so many units, on whichever agents."""
        taker, scalars = request.framework_role, request.need.resources.scalars
        if self._spent_budget(taker, request.user):
            return True
        cuts = [
            (bound, name)
            for bound in quota.user_bounds(
                self._ledger, taker.role, request.user, [self._ledger.in_offers]
            )
            for name, left in bound.allowance.items()
            if scalars.get(name, 0) * units > left
        ]
        return self._wait_for_cuts(taker, cuts) is not None

    def takes_less_than_minimum(self, taker: FrameworkRole) -> bool:
        """Return whether it could be offered less than the master's minimum."""
        if not taker.preferences.demand_driven:
            return taker.preferences.minimum is not None
        needs = (request.need for request in taker.demand.waiting())
        return not all(is_large_enough(need.resources, self._settings.minimum) for need in needs)


def _obstacle_of(bound: quota.Bound, name: str) -> Obstacle:
    if not bound.role.parent:
        return _HELD_FOR_GUARANTEE
    reason: ReasonType = "AT_LIMIT" if bound.user is None else "AT_USER_LIMIT"
    return Obstacle(reason, bound.role.name, resource=name)


def is_large_enough(resources: Resources, minimum: tuple[Quantities, ...]) -> bool:
    """Return whether `resources` is not empty, and reaches one of `minimum` if there are any."""
    amounts = resources.quantities
    for least in minimum:
        if covers(amounts, least):
            return bool(resources)
    return bool(resources) and not minimum


def filter_on(taker: FrameworkRole, agent: AgentLedger, resources: Resources) -> Obstacle | None:
    """Return the obstacle if one of its filters on the agent contains all of `resources`."""
    ends = [f.until for f in taker.filters.get(agent, ()) if f.resources.contains(resources)]
    return Obstacle("FILTERED", until=max(ends)) if ends else None


def _adds_a_volume(taker: FrameworkRole, agent: AgentLedger, resources: Resources) -> bool:
    """Return whether `resources` has a volume, on an agent where `taker` holds an offer.

    A volume that is back from a resize is of use beside the offer that was made without it.
    """
    has_volume = any(kind.volume_id and not kind.shared for kind in resources)
    return has_volume and any(offer.framework_role is taker for offer in agent.offers)
