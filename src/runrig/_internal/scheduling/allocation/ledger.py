"""Where every unit of every agent is: available, offered, allocated or withheld."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from runrig._internal.resources import NOTHING, Kind, Quantities, Resources, quantities
from runrig._internal.resources.conversions import Conversion
from runrig._internal.scheduling.allocation.demand import Request
from runrig._internal.scheduling.allocation.framework_role import FrameworkRole
from runrig._internal.scheduling.allocation.lending import Lending
from runrig._internal.scheduling.allocation.roles import Node, Role, RoleTree
from runrig._internal.scheduling.shares import dominant_share
from runrig.wire import mesos

if TYPE_CHECKING:
    from runrig._internal.scheduling.allocation.earmarks import Earmark

_Change = Callable[[Quantities, Quantities], None]


class AgentLedger:
    """`total` is `available`, the offers, `allocated`, `withheld` and `shared` together.

    A shared volume always stays in `shared`. Offers and tasks hold copies of it.
    """

    __slots__ = (
        "allocated",
        "available",
        "earmarks",
        "id",
        "idle_turn_at",
        "info",
        "last_offer_was_idle",
        "offers",
        "open",
        "shared",
        "takes_jobs",
        "total",
        "withheld",
    )

    def __init__(self, agent_id: str, info: mesos.AgentInfo) -> None:
        self.id = agent_id
        self.info = info
        self.total = self.available = self.withheld = self.shared = NOTHING
        self.offers: dict[Offer, None] = {}
        self.allocated: dict[FrameworkRole, Resources] = {}
        self.earmarks: dict[Earmark, None] = {}
        self.open = False  # Whether its resources may be offered.
        self.takes_jobs = True  # Whether they may be offered to the job queue too.
        self.idle_turn_at = -math.inf
        self.last_offer_was_idle = False


@dataclass(eq=False, slots=True)
class Offer:
    id: str
    framework_role: FrameworkRole
    agent: AgentLedger
    resources: Resources
    made_at: float
    units: Mapping[Request, int] = field(default_factory=dict)  # The requests that it serves.
    earmarked: bool = False


def unshared(resources: Resources) -> Resources:
    return resources if resources.plain else resources.where(lambda kind: not kind.shared)


def pooled(one: Resources, other: Resources) -> Resources:
    """Two offers as one, in which a shared volume appears once."""
    return one + (
        other if other.plain else other.where(lambda kind: not (kind.shared and kind in one))
    )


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
        self.layout = 0  # Moves on whenever what could ever be offered to whom may have changed.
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
        self.layout += 1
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


def _count_one(node: Node, kind: Kind, amount: object, change: _Change, *, offered: bool) -> None:
    amounts = Resources({kind: amount}).quantities
    change(node.offered if offered else node.allocated, amounts)
    if isinstance(node, Role) and node.owns(kind):
        change(node.offered_of_reserved if offered else node.allocated_of_reserved, amounts)


def _count_shared(node: Node, volume: tuple[str, Kind], offers: int, tasks: int) -> None:
    """However many hold it, it counts once: as allocated if any task does, or else as offered."""
    kind = volume[1]
    in_offers, in_tasks = node.shared_holds.pop(volume, (0, 0))
    if in_offers or in_tasks:
        _count_one(node, kind, kind.size, quantities.subtract, offered=not in_tasks)
    in_offers, in_tasks = in_offers + offers, in_tasks + tasks
    if in_offers or in_tasks:
        node.shared_holds[volume] = (in_offers, in_tasks)
        _count_one(node, kind, kind.size, quantities.add, offered=not in_tasks)
