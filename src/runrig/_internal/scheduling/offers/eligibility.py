"""How much of an agent's free resources one framework role may be offered, or why none."""

from typing import NamedTuple

from runrig._internal.resources import Quantities, Resources
from runrig._internal.resources.constraints import region_of
from runrig._internal.resources.quantities import covers
from runrig._internal.scheduling import fitting
from runrig._internal.scheduling.earmarks import unclaimed, unearmarked
from runrig._internal.scheduling.ledger import Ledger
from runrig._internal.scheduling.model import AgentLedger, FrameworkRole, ResourceRequest
from runrig._internal.scheduling.roles import Role
from runrig._internal.scheduling.settings import AllocatorSettings
from runrig.wire.master import ReasonType


class Obstacle(NamedTuple):
    reason: ReasonType
    role: str | None = None  # Whose limit it is.
    until: float | None = None  # When a filter ends.


UNSUITED = Obstacle("CONSTRAINTS")
NO_ROOM = Obstacle("WAITING_ITS_TURN")
_EARMARKED = Obstacle("EARMARKED")
_TOO_SMALL = Obstacle("TOO_SMALL")


def is_large_enough(resources: Resources, minimum: tuple[Quantities, ...]) -> bool:
    amounts = resources.quantities
    for least in minimum:
        if covers(amounts, least):
            return bool(resources)
    return bool(resources) and not minimum


def _adds_a_volume(framework_role: FrameworkRole, agent: AgentLedger, resources: Resources) -> bool:
    """A volume that is back from a resize is of use beside the offer that was made without it."""
    has_volume = any(kind.volume_id and not kind.shared for kind in resources)
    return has_volume and any(offer.framework_role is framework_role for offer in agent.offers)


def _units_guaranteed(request: ResourceRequest) -> int:
    """How many fit in what is unmet of its role's guarantees. A gang fits whole or not at all."""
    lineage = request.framework_role.role.lineage[:-1]
    fits = [
        sum(role.own_headroom(name) for role in lineage) // amount
        for name, amount in request.need.resources.scalars.items()
        if any(name in role.guarantees for role in lineage)
    ]
    units = min(fits, default=0)
    return 0 if request.need.gang and units < request.unserved else units


def _is_owed_some(framework_role: FrameworkRole, free: Resources) -> bool:
    return any(
        role.own_headroom(name)
        for role in framework_role.role.lineage[:-1]
        for name in free.scalars
    )


def filter_on(
    framework_role: FrameworkRole, agent: AgentLedger, resources: Resources
) -> Obstacle | None:
    ends = [
        f.until for f in framework_role.filters.get(agent, ()) if f.resources.contains(resources)
    ]
    return Obstacle("FILTERED", until=max(ends)) if ends else None


class Eligibility:
    def __init__(self, ledger: Ledger, policy: AllocatorSettings) -> None:
        self._ledger = ledger
        self._roles = ledger.roles
        self._policy = policy
        # Framework roles that quota has kept from something, and the names that it cut.
        self.held_back: dict[FrameworkRole, set[str]] = {}

    def offerable(
        self, framework_role: FrameworkRole, agent: AgentLedger, free: Resources
    ) -> Resources | Obstacle:
        """For a framework role that is offered all that it may have."""
        if not self.suits(agent, framework_role):
            return UNSUITED
        resources = self.usable(framework_role, agent, free)
        minimum = framework_role.preferences.minimum
        minimum = self._policy.minimum if minimum is None else minimum
        if not (
            is_large_enough(resources, minimum) or _adds_a_volume(framework_role, agent, resources)
        ):
            return _TOO_SMALL
        return (framework_role.filters and filter_on(framework_role, agent, resources)) or resources

    def usable(
        self, framework_role: FrameworkRole, agent: AgentLedger, free: Resources
    ) -> Resources:
        if agent.earmarks:
            is_owed = _is_owed_some(
                framework_role, free
            )  # If so, quota keeps it to what it is owed.
            free = unclaimed(free, agent) if is_owed else unearmarked(free, agent, framework_role)
        resources = (
            free if free.plain else free.where(lambda kind: fitting.may_use(framework_role, kind))
        )
        return (
            self.within_quota(framework_role, resources)[0] if self._roles.with_quota else resources
        )

    def room_for(
        self, request: ResourceRequest, agent: AgentLedger, free: Resources, most: int
    ) -> tuple[Resources, int] | Obstacle:
        """For up to `most` units of a request: what they take, and how many they are."""
        framework_role = request.framework_role
        if not (units := fitting.units_in(free, request)):
            return NO_ROOM
        if not self.admits(agent, request):
            return UNSUITED
        if agent.earmarks:
            if guaranteed := _units_guaranteed(request):  # Gathering must not take its headroom.
                free, most = unclaimed(free, agent), min(most, guaranteed)
            else:
                free = unearmarked(free, agent, framework_role)
            if not (units := fitting.units_in(free, request)):
                return _EARMARKED
        resources = fitting.part_for(free, request, units := min(units, most))
        if self._roles.with_quota:
            allowed, barrier = self.within_quota(framework_role, resources)
            if barrier:
                if not (units := fitting.units_in(allowed, request)):
                    return barrier
                resources = fitting.part_for(allowed, request, units)
        return (framework_role.filters and filter_on(framework_role, agent, resources)) or (
            resources,
            units,
        )

    def suits(self, agent: AgentLedger, framework_role: FrameworkRole) -> bool:
        policy, preferences = self._policy, framework_role.preferences
        if preferences.runs_jobs and not agent.takes_jobs:
            return False
        if (
            "gpus" in agent.total.scalars
            and policy.keep_gpu_agents_for_gpu_frameworks
            and not preferences.gpus
        ):
            return False
        if (
            agent.info.domain
            and not preferences.other_regions
            and region_of(agent.info) not in (None, policy.region)
        ):
            return False
        return not preferences.constraints or preferences.constraints.allow(agent.info)

    def admits(self, agent: AgentLedger, request: ResourceRequest) -> bool:
        return (
            agent.open
            and fitting.allows(request, agent)
            and self.suits(agent, request.framework_role)
        )

    def could_ever_fit(self, request: ResourceRequest) -> bool:
        """Whether the open agents and the limits would hold it, were nothing else there."""
        if request.possible_at[0] != self._ledger.layout_version:
            request.possible_at = (self._ledger.layout_version, self._could_ever_fit(request))
        return request.possible_at[1]

    def _could_ever_fit(self, request: ResourceRequest) -> bool:
        units = request.count if request.need.gang else 1
        for role in request.framework_role.role.lineage:
            for name, amount in request.need.resources.scalars.items():
                if amount * units > role.limits.get(name, amount * units):
                    return False
        fits = {total: fitting.units_in(total, request) for total in self._ledger.totals}
        if sum(fit * self._ledger.totals[total] for total, fit in fits.items()) < units:
            return False
        for agent in self._ledger.agents.values():
            if (
                agent.open
                and fitting.selects(request.need, agent)
                and self.suits(agent, request.framework_role)
            ):
                units -= fits.get(agent.total, 0)
                if units <= 0:
                    return True
        return False

    def might_fit_now(self, framework_role: FrameworkRole) -> bool:
        """False if the whole cluster has too little available for any request of its."""
        return not framework_role.preferences.demand_driven or any(
            map(self.is_plentiful, framework_role.demand.waiting())
        )

    def is_plentiful(self, request: ResourceRequest) -> bool:
        need, available = request.need, self._roles.available
        units = request.unserved if need.gang else 1
        for name, amount in need.resources.scalars.items() if need.resources.plain else ():
            if amount * units > available(name):
                return False
        return self._spares_headroom(request, units)

    def _spares_headroom(self, request: ResourceRequest, units: int) -> bool:
        """Saves looking at every agent that stands idle for a guarantee."""
        root, framework_role = self._roles.root, request.framework_role
        if root.headroom_below and not root.reserved:
            scalars = request.need.resources.scalars
            for name, allowed in self._ledger.lending.beyond_headroom(framework_role).items():
                if scalars.get(name, 0) * units > allowed:
                    if framework_role.rankings:
                        self.held_back.setdefault(framework_role, set()).add(name)
                    return False
        return True

    def takes_scraps(self, framework_role: FrameworkRole) -> bool:
        """Whether it could be offered less than the master's minimum."""
        if not framework_role.preferences.demand_driven:
            return framework_role.preferences.minimum is not None
        needs = (request.need for request in framework_role.demand.waiting())
        return not all(is_large_enough(need.resources, self._policy.minimum) for need in needs)

    def has_room(self, framework_role: FrameworkRole, names: set[str]) -> bool:
        """Whether quota would let it have some more of any of these."""
        bounds = self._bounds(framework_role, None)
        return any(all(room.get(name, 1) for _, room in bounds) for name in names)

    def within_quota(
        self,
        framework_role: FrameworkRole,
        resources: Resources,
        earmarked_for: ResourceRequest | None = None,
    ) -> tuple[Resources, Obstacle | None]:
        """As much as limits and others' guarantees allow, and the first of them that cut any."""
        if not (bounds := self._bounds(framework_role, earmarked_for)):
            return resources, None
        amounts, barrier = {}, None
        # Reservations and whole disks first, since nobody else may have them, or part of them.
        for kind, amount in sorted(resources.items(), key=lambda i: (not i[0].role, not i[0].size)):
            binding = [
                (role, room) for role, room in bounds if kind.name in room and not role.owns(kind)
            ]
            for role, room in binding if kind.type == "SCALAR" else ():
                if room[kind.name] < amount:
                    amount = 0 if kind.size else room[kind.name]
                    barrier = barrier or _barrier_of(role)
                    if framework_role.rankings and not earmarked_for:
                        self.held_back.setdefault(framework_role, set()).add(kind.name)
            for _, room in binding if kind.type == "SCALAR" else ():
                room[kind.name] -= amount
            if amount:
                amounts[kind] = amount
        return (Resources(amounts) if barrier else resources), barrier

    def _bounds(
        self, framework_role: FrameworkRole, earmarked_for: ResourceRequest | None
    ) -> list[tuple[Role, Quantities]]:
        """How much more each role allows. Earmarks count against all but themselves."""
        roles = self._roles
        bounds = [
            (role, role.short_of(role.limits))
            for role in framework_role.role.lineage
            if role.limits
        ]
        is_claim = earmarked_for and earmarked_for.earmark and earmarked_for.earmark.is_claim
        if roles.root.headroom_below and not is_claim:
            allowed = self._ledger.lending.beyond_headroom(
                framework_role, after_earmarks=not earmarked_for
            )
            bounds.append((roles.root, allowed))
        for role, room in bounds:
            for name in room.keys() & role.earmarked if role.parent and not earmarked_for else ():
                room[name] = max(0, room[name] - role.earmarked[name])
        return bounds


def _barrier_of(role: Role) -> Obstacle:
    return Obstacle("AT_LIMIT", role.name) if role.parent else Obstacle("HELD_FOR_GUARANTEE")
