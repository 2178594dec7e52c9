"""Where every unit of every agent is: available, offered, allocated or withheld.

Every move starts or ends at `available`, and updates the sums of the framework and of each role
above it. The ledger checks no policy, and does not know who wants an offer. `audit` recounts it.
"""

from collections.abc import Callable, Mapping

from runrig._internal.resources import (
    NOTHING,
    Quantities,
    ResourceKind,
    Resources,
    quantities,
    unshared,
)
from runrig._internal.resources.conversions import Conversion
from runrig._internal.scheduling.holdings import Holdings
from runrig._internal.scheduling.lending import Lending
from runrig._internal.scheduling.model import AgentLedger, FrameworkRole, Offer, ResourceRequest
from runrig._internal.scheduling.roles import Node, Quota, Role, RoleTree, UserNode
from runrig._internal.scheduling.shares import dominant_share
from runrig._internal.scheduling.usage.meter import DEFAULT_HALF_LIFE, Meter

_Change = Callable[[Quantities, Quantities], None]  # `quantities.add` or `quantities.subtract`.


class Ledger:
    """The agents, the roles and the frameworks, and who holds what."""

    def __init__(
        self,
        excluded_from_shares: frozenset[str] = frozenset(),
        usage_half_life: float = DEFAULT_HALF_LIFE,
    ) -> None:
        self.excluded_from_shares = excluded_from_shares
        self.roles = RoleTree()
        self.usage = Meter(usage_half_life)
        self.agents: dict[str, AgentLedger] = {}
        self.agents_by_total: dict[Resources, int] = {}  # How many have each total.
        # By framework id, then by role.
        self.framework_roles: dict[str, dict[str, FrameworkRole]] = {}
        self.owners: dict[str, str] = {}  # By framework id, as in `FrameworkRole.owner`.
        self.lending = Lending(self.roles, self.framework_roles)
        # Unsuppressed frameworks that have requests.
        self.requesting: dict[FrameworkRole, None] = {}
        # Unsuppressed frameworks that state no demand, and are taken to want all their guarantee.
        self.implicitly_requesting: dict[FrameworkRole, None] = {}
        # What counts under user limits beside what is allocated, which `usage` knows.
        self.in_offers, self.in_earmarks = Holdings(), Holdings()
        self.in_frameworks = Holdings()  # For the job queue: what is allocated to all but itself.
        self.layout_version = 0  # Rises when what could ever be offered to whom may have changed.
        # For the sorter, which resets them: whose ranks are stale, along with their ancestors'.
        self.stale_ranks: dict[Node, None] = {}
        self.capacity_changed = False

    def dominant_share(self, amounts: Mapping[str, float]) -> float:
        """Return the dominant share of the cluster that `amounts` is."""
        return dominant_share(amounts, self.roles.capacity, self.excluded_from_shares)

    def framework_role(self, framework_id: str, role: str) -> FrameworkRole:
        """Return the record of the framework in that role, adding one if need be."""
        if (by_role := self.framework_roles.get(framework_id)) is None:
            by_role = self.framework_roles[framework_id] = {}
        if role not in by_role:
            user = self._user_node(self.roles.acquire(role), self.owners.get(framework_id, ""))
            by_role[role] = added = FrameworkRole(framework_id, user, next(self.roles.serials))
            added.is_alone = not user.framework_roles
            if (first := next(iter(user.framework_roles), None)) and first.is_alone:
                first.is_alone = False
                self.stale_ranks[first] = None
            user.framework_roles[added] = None
        return by_role[role]

    def _user_node(self, role: Role, user: str) -> UserNode:
        """Return the user's node. A new one gives rivals to nodes that may have had none."""
        if user not in role.users:
            rivals: list[Node] = [above.frameworks for above in role.lineage[1:-1]]
            node = UserNode(user, role, next(self.roles.serials))
            node.is_alone = True
            if role.users:
                rivals += node, next(iter(role.users.values()))
            role.users[user] = node
            for rival in rivals:
                rival.is_alone = False
                self.stale_ranks[rival] = None
        return role.users[user]

    def drop_if_unused(self, framework_role: FrameworkRole) -> None:
        """Remove the record if the framework has left the role and holds nothing in it."""
        if not (framework_role.subscribed or framework_role.allocated_on or framework_role.offers):
            by_role = self.framework_roles[framework_role.framework_id]
            del by_role[framework_role.role.name]
            if not by_role:
                del self.framework_roles[framework_role.framework_id]
            user = framework_role.role.users[framework_role.owner]
            del user.framework_roles[framework_role]
            if not user.framework_roles:
                del user.role.users[user.name]
            self.roles.release(framework_role.role)

    def index_demand(self, framework_role: FrameworkRole) -> None:
        """Update its place in `requesting` and `implicitly_requesting`."""
        demand = framework_role.demand
        active = framework_role.admitted and not framework_role.suppressed
        if active and demand.requests:
            self.requesting[framework_role] = None
        else:
            self.requesting.pop(framework_role, None)
        is_implicit = active and not (demand.stated or framework_role.preferences.demand_driven)
        was_implicit = framework_role in self.implicitly_requesting
        if is_implicit and not was_implicit:
            self.implicitly_requesting[framework_role] = None
            self.roles.count_implicit_demand(framework_role.role, 1)
        elif was_implicit and not is_implicit:
            del self.implicitly_requesting[framework_role]
            self.roles.count_implicit_demand(framework_role.role, -1)

    def set_quota(self, name: str, quota: Quota) -> None:
        """Replace the role's quota, and count its tree again if that has or had holdings."""
        had_holdings = name in self.roles.with_holdings
        self.roles.set_quota(name, quota)
        self.usage.set_policy(name, quota.policy)
        self.layout_version += 1
        if had_holdings or name in self.roles.with_holdings:
            top = name.partition("/")[0]
            for holdings in (self.in_offers, self.in_earmarks, self.in_frameworks):
                holdings.forget(top)
            for by_role in self.framework_roles.values():
                for framework_role in by_role.values():
                    if framework_role.role.top_level.name == top:
                        self._count_holdings(framework_role)

    def _count_holdings(self, holder: FrameworkRole) -> None:
        for offer in holder.offers:
            self._count_offer(offer, 1)
        for request in holder.demand.requests:
            for agent, units in request.earmark.units.items() if request.earmark else ():
                count_units(self.in_earmarks, request, agent, units)
        for agent, held in holder.allocated_on.items() if holder.owner else ():
            self.in_frameworks.count(holder.role, holder.owner, agent.counted(unshared(held)), 1)

    def convert(self, agent: AgentLedger, conversion: Conversion) -> None:
        """Change what the agent has. All that goes must be available."""
        before, after = conversion
        total = conversion.applied_to(agent.total)
        agent.available = agent.available - unshared(before) + unshared(after)
        agent.shared = NOTHING if total.plain else total.where(lambda kind: kind.shared)
        self.roles.add_capacity(total)
        if agent.total is not NOTHING:
            self.roles.remove_capacity(agent.total)
        self.capacity_changed |= total.scalars != agent.total.scalars
        self.layout_version += 1
        if agent.total and (others := self.agents_by_total.pop(agent.total) - 1):
            self.agents_by_total[agent.total] = others
        if total:
            self.agents_by_total[total] = self.agents_by_total.get(total, 0) + 1
        agent.total, agent.has_gpus = total, "gpus" in total.scalars

    def offer(self, offer: Offer) -> None:
        """Move its resources from available to offered."""
        agent, framework_role = offer.agent, offer.framework_role
        agent.available -= unshared(offer.resources)
        agent.offers[offer] = framework_role.offers[offer] = None
        self._count(framework_role, agent, offer.resources, offers=1)
        if self.roles.with_holdings:
            self._count_offer(offer, 1)

    def withdraw(self, offer: Offer) -> None:
        """Undo `offer`."""
        agent, framework_role = offer.agent, offer.framework_role
        del agent.offers[offer], framework_role.offers[offer]
        agent.available += unshared(offer.resources)
        self._count(framework_role, agent, offer.resources, offers=-1)
        if self.roles.with_holdings:
            self._count_offer(offer, -1)

    def serve(self, offer: Offer, request: ResourceRequest, units: int) -> None:
        """Record that the offer holds so many more units of a request."""
        offer.units = {**offer.units, request: offer.units.get(request, 0) + units}
        if self.roles.with_holdings and not offer.framework_role.owner:
            count_units(self.in_offers, request, offer.agent, units)

    def _count_offer(self, offer: Offer, sign: int) -> None:
        """Count it for its framework's owner, or else for the users whose requests it serves."""
        taker, agent = offer.framework_role, offer.agent
        if taker.owner:
            self.in_offers.count(taker.role, taker.owner, agent.counted(offer.resources), sign)
        else:
            for request, units in offer.units.items():
                count_units(self.in_offers, request, agent, sign * units)

    def allocate(
        self,
        framework_role: FrameworkRole,
        agent: AgentLedger,
        resources: Resources,
        user: str = "",
    ) -> None:
        """Move some resources from available to allocated, for work of `user`."""
        agent.available -= unshared(resources)
        held = agent.allocated.get(framework_role)
        held = resources if held is None else held + resources
        agent.allocated[framework_role] = framework_role.allocated_on[agent] = held
        self._count(framework_role, agent, resources, tasks=1)
        self.usage.hold(framework_role.role.name, user, agent.counted(resources))

    def release(
        self,
        framework_role: FrameworkRole,
        agent: AgentLedger,
        resources: Resources,
        user: str = "",
    ) -> None:
        """Undo `allocate`."""
        if (held := agent.allocated[framework_role] - resources) is not NOTHING:
            agent.allocated[framework_role] = framework_role.allocated_on[agent] = held
        else:
            del agent.allocated[framework_role], framework_role.allocated_on[agent]
        agent.available += unshared(resources)
        self._count(framework_role, agent, resources, tasks=-1)
        self.usage.release(framework_role.role.name, user, agent.counted(resources))

    def withhold(self, agent: AgentLedger, resources: Resources) -> None:
        """Move resources from available to withheld."""
        agent.available -= resources
        agent.withheld += resources

    def stop_withholding(self, agent: AgentLedger, resources: Resources) -> None:
        """Undo `withhold`."""
        agent.withheld -= resources
        agent.available += resources

    def _count(
        self,
        framework_role: FrameworkRole,
        agent: AgentLedger,
        resources: Resources,
        *,
        offers: int = 0,
        tasks: int = 0,
    ) -> None:
        """Update the sums up the tree, for one offer or task that has come (1) or gone (-1)."""
        has_come = offers + tasks > 0
        change_each = quantities.add_to_each if has_come else quantities.subtract_from_each
        if resources.plain:
            sums = framework_role.offered_sums if offers else framework_role.allocated_sums
            change_each(sums, resources.quantities)
        else:
            change = quantities.add if has_come else quantities.subtract
            for kind, amount in resources.items():
                for node in framework_role.chain:
                    if kind.shared:
                        _count_shared(node, agent, kind, offers, tasks)
                    else:
                        _count_kind(node, kind, amount, change, offered=bool(offers))
        if agent.gpu_models and (of_models := agent.of_models(resources)):
            change_each([role.of_models for role in framework_role.role.lineage], of_models)
        if tasks and self.roles.with_holdings and (owner := framework_role.owner):
            held = agent.counted(unshared(resources))
            self.in_frameworks.count(framework_role.role, owner, held, tasks)
        self.stale_ranks[framework_role] = None
        if self.roles.with_quota:
            self.roles.update_headroom(framework_role.role)


def count_units(
    holdings: Holdings, request: ResourceRequest, agent: AgentLedger, units: int
) -> None:
    """Add units of a request on one agent to the holdings, or take a negative number off."""
    each = agent.counted(request.need.resources)
    holdings.count(request.framework_role.role, request.user, each, units)


def _count_kind(
    node: Node, kind: ResourceKind, amount: object, change: _Change, *, offered: bool
) -> None:
    """Update one node's sums for one kind, which may be reserved."""
    amounts = Resources({kind: amount}).quantities
    change(node.offered if offered else node.allocated, amounts)
    if isinstance(node, Role) and node.owns(kind):
        change(node.offered_of_reserved if offered else node.allocated_of_reserved, amounts)


def _count_shared(
    node: Node, agent: AgentLedger, volume: ResourceKind, offers: int, tasks: int
) -> None:
    """Update one node's sums for a shared volume.

    However many hold it, it counts once: as allocated if any task does, or else as offered.
    """
    in_offers, in_tasks = node.shared_volumes.pop((agent.id, volume), (0, 0))
    if in_offers or in_tasks:
        _count_kind(node, volume, volume.size, quantities.subtract, offered=not in_tasks)
    in_offers, in_tasks = in_offers + offers, in_tasks + tasks
    if in_offers or in_tasks:
        node.shared_volumes[agent.id, volume] = (in_offers, in_tasks)
        _count_kind(node, volume, volume.size, quantities.add, offered=not in_tasks)
