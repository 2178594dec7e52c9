"""How much of an agent's free resources one bidder may be offered."""

from dataclasses import dataclass

from runrig.allocation.bidder import Bidder
from runrig.allocation.constraints import region_of
from runrig.allocation.ledger import AgentLedger
from runrig.allocation.roles import Role, RoleTree
from runrig.resources import Kind, Quantities, Resources
from runrig.resources.names import is_within
from runrig.resources.quantities import covers


@dataclass(frozen=True)
class Policy:
    """The master's settings for allocation. Times are in seconds."""

    interval: float = 1.0
    offer_hold: float = 30.0
    offer_timeout: float | None = None
    minimum: tuple[Quantities, ...] = ()  # An offer must have one of these, if there are any.
    keep_gpu_agents_for_gpu_frameworks: bool = True
    unweighed_names: frozenset[str] = frozenset()  # Resources that do not count toward shares.
    region: str | None = None


def is_large_enough(resources: Resources, minimum: tuple[Quantities, ...]) -> bool:
    amounts = resources.quantities
    for least in minimum:
        if covers(amounts, least):
            return bool(resources)
    return bool(resources) and not minimum


def _adds_a_volume(bidder: Bidder, agent: AgentLedger, resources: Resources) -> bool:
    """A volume that is back from a resize is of use beside the offer that was made without it."""
    has_volume = any(kind.volume_id and not kind.shared for kind in resources)
    return has_volume and any(offer.bidder is bidder for offer in agent.offers)


def may_use(bidder: Bidder, kind: Kind) -> bool:
    preferences = bidder.preferences
    return not kind.role or (
        is_within(bidder.role.name, kind.role)
        and (preferences.shared_volumes or not kind.shared)
        and (preferences.refined_reservations or len(kind.reservations) == 1)
    )


class Eligibility:
    def __init__(self, roles: RoleTree, policy: Policy) -> None:
        self._roles = roles
        self._policy = policy
        # Bidders that quota has kept from something, and the names that it cut.
        self.held_back: dict[Bidder, set[str]] = {}

    def offerable(self, bidder: Bidder, agent: AgentLedger, free: Resources) -> Resources | None:
        if not self.suits(agent, bidder):
            return None
        resources = free if free.plain else free.where(lambda kind: may_use(bidder, kind))
        if self._roles.quotas:
            resources = self._within_quota(bidder, resources)
        minimum = bidder.preferences.minimum
        minimum = self._policy.minimum if minimum is None else minimum
        if not (is_large_enough(resources, minimum) or _adds_a_volume(bidder, agent, resources)):
            return None
        for refused in bidder.filters.get(agent, ()):
            if refused.resources.contains(resources):
                return None
        return resources

    def suits(self, agent: AgentLedger, bidder: Bidder) -> bool:
        policy, preferences = self._policy, bidder.preferences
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

    def has_room(self, bidder: Bidder, names: set[str]) -> bool:
        """Whether quota would let it have some more of any of these."""
        bounds = self._bounds(bidder)
        return any(all(room.get(name, 1) for _, room in bounds) for name in names)

    def _bounds(self, bidder: Bidder) -> list[tuple[Role, Quantities]]:
        """How much more each role allows. What is reserved for a role it has consumed already."""
        bounds = [(role, role.short_of(role.limits)) for role in bidder.role.lineage if role.limits]
        if self._roles.root.headroom_below:
            bounds.append((self._roles.root, self._roles.beyond_headroom(bidder.role)))
        return bounds

    def _within_quota(self, bidder: Bidder, resources: Resources) -> Resources:
        if not (bounds := self._bounds(bidder)):
            return resources
        amounts, cut = {}, set()
        # Reservations and whole disks first, since nobody else may have them, or part of them.
        for kind, amount in sorted(resources.items(), key=lambda i: (not i[0].role, not i[0].size)):
            if kind.type == "SCALAR":
                rooms = [room for role, room in bounds if kind.name in room and not role.owns(kind)]
                if (allowed := min([room[kind.name] for room in rooms], default=amount)) < amount:
                    cut.add(kind.name)
                    amount = 0 if kind.size else allowed
                for room in rooms:
                    room[kind.name] -= amount
            if amount:
                amounts[kind] = amount
        if not cut:
            return resources
        self.held_back.setdefault(bidder, set()).update(cut)
        return Resources(amounts)
