"""Where every unit of every agent is: available, offered, allocated or withheld."""

from __future__ import annotations

from collections.abc import Callable

from runrig._internal.resources import (
    NOTHING,
    Quantities,
    ResourceKind,
    Resources,
    quantities,
    unshared,
)
from runrig._internal.resources.conversions import Conversion
from runrig._internal.scheduling.lending import Lending
from runrig._internal.scheduling.model import AgentLedger, FrameworkRole, Offer
from runrig._internal.scheduling.roles import Node, Role, RoleTree
from runrig._internal.scheduling.shares import dominant_share

_Change = Callable[[Quantities, Quantities], None]


class Ledger:
    """Every move starts or ends at `available`, and keeps the accounts of the roles in step."""

    def __init__(self, excluded_from_shares: frozenset[str] = frozenset()) -> None:
        self.excluded_from_shares = excluded_from_shares
        self.roles = RoleTree()
        self.agents: dict[str, AgentLedger] = {}
        self.framework_roles: dict[
            str, dict[str, FrameworkRole]
        ] = {}  # By framework id, then by role.
        self.lending = Lending(self.roles, self.framework_roles)
        self.changed: dict[Node, None] = {}  # Nodes whose rank, and whose ancestors', is stale.
        self.capacity_changed = False
        self.totals: dict[Resources, int] = {}  # How many agents are of each make.
        self.layout_version = (
            0  # Moves on whenever what could ever be offered to whom may have changed.
        )
        # Unsuppressed framework roles: those with requests, and those taken to want all their
        # guarantee.
        self.requesting: dict[FrameworkRole, None] = {}
        self.presumed: dict[FrameworkRole, None] = {}

    def dominant_share(self, amounts: Quantities) -> float:
        """Return the dominant share of the cluster that `amounts` is."""
        return dominant_share(amounts, self.roles.capacity, self.excluded_from_shares)

    def note_wishes(self, framework_role: FrameworkRole) -> None:
        if framework_role.demand.requests and not framework_role.suppressed:
            self.requesting[framework_role] = None
        else:
            self.requesting.pop(framework_role, None)
        presumed = not (
            framework_role.suppressed
            or framework_role.demand.stated
            or framework_role.preferences.demand_driven
        )
        if presumed != (framework_role in self.presumed):
            if presumed:
                self.presumed[framework_role] = None
            else:
                del self.presumed[framework_role]
            self.roles.count_presumed(framework_role.role, 1 if presumed else -1)

    def framework_role(self, framework_id: str, role: str) -> FrameworkRole:
        framework_roles = self.framework_roles.setdefault(framework_id, {})
        if role not in framework_roles:
            framework_roles[role] = FrameworkRole(
                framework_id, self.roles.acquire(role), next(self.roles.serials)
            )
        return framework_roles[role]

    def drop_if_unused(self, framework_role: FrameworkRole) -> None:
        if not (framework_role.subscribed or framework_role.allocated_on or framework_role.offers):
            framework_roles = self.framework_roles[framework_role.framework_id]
            del framework_roles[framework_role.role.name]
            if not framework_roles:
                del self.framework_roles[framework_role.framework_id]
            self.roles.release(framework_role.role)

    def convert(self, agent: AgentLedger, conversion: Conversion) -> None:
        """Change what the agent has. All that goes must be available."""
        before, after = conversion
        total = conversion.applied_to(agent.total)
        agent.available = agent.available - unshared(before) + unshared(after)
        agent.shared = NOTHING if total.plain else total.where(lambda kind: kind.shared)
        self.roles.add_capacity(total)
        self.roles.remove_capacity(agent.total)
        self.capacity_changed |= total.scalars != agent.total.scalars
        self.layout_version += 1
        if agent.total and (others := self.totals.pop(agent.total) - 1):
            self.totals[agent.total] = others
        if total:
            self.totals[total] = self.totals.get(total, 0) + 1
        agent.total = total

    def offer(self, offer: Offer) -> None:
        agent, framework_role = offer.agent, offer.framework_role
        agent.available -= unshared(offer.resources)
        agent.offers[offer] = framework_role.offers[offer] = None
        self._count(framework_role, agent, offer.resources, 1, 0)

    def withdraw(self, offer: Offer) -> None:
        agent, framework_role = offer.agent, offer.framework_role
        del agent.offers[offer], framework_role.offers[offer]
        agent.available += unshared(offer.resources)
        self._count(framework_role, agent, offer.resources, -1, 0)

    def allocate(
        self, framework_role: FrameworkRole, agent: AgentLedger, resources: Resources
    ) -> None:
        agent.available -= unshared(resources)
        held = agent.allocated.get(framework_role, NOTHING) + resources
        if held:
            agent.allocated[framework_role] = framework_role.allocated_on[agent] = held
        self._count(framework_role, agent, resources, 0, 1)

    def release(
        self, framework_role: FrameworkRole, agent: AgentLedger, resources: Resources
    ) -> None:
        if held := agent.allocated[framework_role] - resources:
            agent.allocated[framework_role] = framework_role.allocated_on[agent] = held
        else:
            del agent.allocated[framework_role], framework_role.allocated_on[agent]
        agent.available += unshared(resources)
        self._count(framework_role, agent, resources, 0, -1)

    def withhold(self, agent: AgentLedger, resources: Resources) -> None:
        agent.available -= resources
        agent.withheld += resources

    def stop_withholding(self, agent: AgentLedger, resources: Resources) -> None:
        agent.withheld -= resources
        agent.available += resources

    def _count(
        self,
        framework_role: FrameworkRole,
        agent: AgentLedger,
        resources: Resources,
        offers: int,
        tasks: int,
    ) -> None:
        """One of `offers` and `tasks` is 1 or -1, and says which account changes and how."""
        change = quantities.add if offers + tasks > 0 else quantities.subtract
        if resources.plain:
            amounts = resources.quantities
            for node in framework_role.chain:
                change(node.offered if offers else node.allocated, amounts)
        else:
            for kind, amount in resources.items():
                for node in framework_role.chain:
                    if kind.shared:
                        _count_shared(node, (agent.id, kind), offers, tasks)
                    else:
                        _count_one(node, kind, amount, change, offered=bool(offers))
        self.changed[framework_role] = None
        if self.roles.with_quota:
            self.roles.update_headroom(framework_role.role)


def _count_one(
    node: Node, kind: ResourceKind, amount: object, change: _Change, *, offered: bool
) -> None:
    amounts = Resources({kind: amount}).quantities
    change(node.offered if offered else node.allocated, amounts)
    if isinstance(node, Role) and node.owns(kind):
        change(node.offered_of_reserved if offered else node.allocated_of_reserved, amounts)


def _count_shared(node: Node, volume: tuple[str, ResourceKind], offers: int, tasks: int) -> None:
    """However many hold it, it counts once: as allocated if any task does, or else as offered."""
    kind = volume[1]
    in_offers, in_tasks = node.shared_holds.pop(volume, (0, 0))
    if in_offers or in_tasks:
        _count_one(node, kind, kind.size, quantities.subtract, offered=not in_tasks)
    in_offers, in_tasks = in_offers + offers, in_tasks + tasks
    if in_offers or in_tasks:
        node.shared_holds[volume] = (in_offers, in_tasks)
        _count_one(node, kind, kind.size, quantities.add, offered=not in_tasks)
