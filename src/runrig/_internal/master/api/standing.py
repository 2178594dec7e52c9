"""Figures that the metrics and the page share: who matters most, who waits and who hoards."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from runrig._internal.master.core.cluster import Cluster
from runrig._internal.resources import Quantities, quantities
from runrig._internal.scheduling.allocation.bidder import Bidder
from runrig._internal.scheduling.allocation.roles import Role

_USUAL_RESOURCES = ("cpus", "mem", "gpus", "disk")
_MOST_RESOURCES = 8


def resource_names(cluster: Cluster) -> list[str]:
    """The cluster's scalars, the usual ones first. Agents name the others, so there is a bound."""
    capacity = cluster.allocator.ledger.roles.capacity
    usual = [name for name in _USUAL_RESOURCES if name in capacity]
    return [*usual, *sorted(capacity.keys() - set(usual))][:_MOST_RESOURCES]


def dominant_share(cluster: Cluster, amounts: Quantities) -> float:
    capacity, share = cluster.allocator.ledger.roles.capacity, 0.0
    for name, amount in amounts.items():
        if name in capacity and (part := amount / capacity[name]) > share:
            share = part
    return share


def largest(cluster: Cluster, roles: Iterable[Role], count: int) -> list[Role]:
    """Those that are allocated or guaranteed the most."""

    def size(role: Role) -> tuple[float, bool]:
        shares = dominant_share(cluster, role.allocated), dominant_share(cluster, role.guarantees)
        return max(shares), bool(role.limits or role.reserved or role.offered)

    return heapq.nlargest(count, roles, key=size)


@dataclass(slots=True)
class Waiting:
    since: float  # When the request that has waited longest last found room.
    units: int = 0
    amounts: Quantities = field(default_factory=dict)


def waiting_by_role(cluster: Cluster) -> dict[Role, Waiting]:
    """What frameworks have requested and not launched. A role includes its sub-roles."""
    found = {cluster.allocator.ledger.roles.root: Waiting(cluster.now)}
    for bidder in cluster.allocator.ledger.requesting:
        for request in bidder.demand.requests:
            count = request.count
            amounts = quantities.times(request.need.resources.scalars, count)
            for role in bidder.role.lineage:
                if (waiting := found.get(role)) is None:
                    waiting = found[role] = Waiting(cluster.now)
                waiting.units += count
                waiting.since = min(waiting.since, request.waiting_since)
                quantities.add(waiting.amounts, amounts)
    return found


def is_hoarding(cluster: Cluster, bidder: Bidder) -> bool:
    """It holds an offer past `--offer_hold`, or lost one so and has answered none since."""
    oldest = next(iter(bidder.offers), None)
    is_overdue = oldest is not None and oldest not in cluster.allocator.book.not_overdue
    return is_overdue or (bidder.hoarding and not bidder.suppressed)


def hoarders(cluster: Cluster) -> Iterator[Bidder]:
    for bidders in cluster.allocator.ledger.bidders.values():
        for bidder in bidders.values():
            if (bidder.offers or bidder.hoarding) and is_hoarding(cluster, bidder):
                yield bidder
