"""Figures that the metrics and the page share: who matters most, who waits and who hoards."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from runrig._internal.master.core.views import ClusterView
from runrig._internal.resources import Quantities, quantities
from runrig._internal.scheduling.model import FrameworkRole
from runrig._internal.scheduling.roles import Role

_USUAL_RESOURCES = ("cpus", "mem", "gpus", "disk")
_MOST_RESOURCES = 8


def resource_names(cluster: ClusterView) -> list[str]:
    """The cluster's scalars, the usual ones first. Agents name the others, so there is a bound."""
    capacity = cluster.ledger.roles.capacity
    usual = [name for name in _USUAL_RESOURCES if name in capacity]
    return [*usual, *sorted(capacity.keys() - set(usual))][:_MOST_RESOURCES]


def largest(cluster: ClusterView, roles: Iterable[Role], count: int) -> list[Role]:
    """Those that are allocated or guaranteed the most."""

    def size(role: Role) -> tuple[float, bool]:
        shares = (
            cluster.ledger.dominant_share(role.allocated),
            cluster.ledger.dominant_share(role.guarantees),
        )
        return max(shares), bool(role.limits or role.reserved or role.offered)

    return heapq.nlargest(count, roles, key=size)


@dataclass(slots=True)
class Waiting:
    since: float  # When the request that has waited longest last found room.
    units: int = 0
    amounts: Quantities = field(default_factory=dict)


def waiting_by_role(cluster: ClusterView) -> dict[Role, Waiting]:
    """What frameworks have requested and not launched. A role includes its sub-roles."""
    found = {cluster.ledger.roles.root: Waiting(cluster.now)}
    for framework_role in cluster.ledger.requesting:
        for request in framework_role.demand.requests:
            count = request.count
            amounts = quantities.times(request.need.resources.scalars, count)
            for role in framework_role.role.lineage:
                if (waiting := found.get(role)) is None:
                    waiting = found[role] = Waiting(cluster.now)
                waiting.units += count
                waiting.since = min(waiting.since, request.waiting_since)
                quantities.add(waiting.amounts, amounts)
    return found


def is_hoarding(cluster: ClusterView, framework_role: FrameworkRole) -> bool:
    """It holds an offer past `--offer_hold`, or lost one so and has answered none since."""
    oldest = next(iter(framework_role.offers), None)
    is_overdue = oldest is not None and cluster.is_overdue(oldest)
    return is_overdue or (framework_role.hoarding and not framework_role.suppressed)


def hoarders(cluster: ClusterView) -> Iterator[FrameworkRole]:
    for framework_roles in cluster.ledger.framework_roles.values():
        for framework_role in framework_roles.values():
            if (framework_role.offers or framework_role.hoarding) and is_hoarding(
                cluster, framework_role
            ):
                yield framework_role
