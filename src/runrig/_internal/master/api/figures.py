"""Figures that several answers share: roles' accounts and demand, and who hoards offers."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from runrig._internal.master.core.views import ClusterView
from runrig._internal.resources import Quantities, quantities
from runrig._internal.scheduling.model import FrameworkRole
from runrig._internal.scheduling.roles import Role

_ACCOUNTS = ("offered", "allocated", "reserved", "consumed")
_USUAL_RESOURCES = ("cpus", "mem", "gpus", "disk")
_MOST_RESOURCES = 8


def resource_names(cluster: ClusterView) -> list[str]:
    """Return the names of the cluster's scalars, the usual ones first.

    Agents name the others, so their number is bounded.
    """
    capacity = cluster.ledger.roles.capacity
    usual = [name for name in _USUAL_RESOURCES if name in capacity]
    return [*usual, *sorted(capacity.keys() - set(usual))][:_MOST_RESOURCES]


def largest(cluster: ClusterView, roles: Iterable[Role], count: int) -> list[Role]:
    """Return the roles with the largest dominant share, allocated or guaranteed."""

    def size(role: Role) -> tuple[float, bool]:
        shares = (
            cluster.ledger.dominant_share(role.allocated),
            cluster.ledger.dominant_share(role.guarantees),
        )
        return max(shares), bool(role.limits or role.reserved or role.offered)

    return heapq.nlargest(count, roles, key=size)


@dataclass(slots=True)
class RoleDemand:
    """What a role's frameworks have requested and not launched."""

    since: float  # When the request that has waited longest last found room.
    units: int = 0
    amounts: Quantities = field(default_factory=dict)


def waiting_by_role(cluster: ClusterView) -> dict[Role, RoleDemand]:
    """Return the demand of the root, and of each role that has any. It includes sub-roles'."""
    found = {cluster.ledger.roles.root: RoleDemand(cluster.now)}
    for framework_role in cluster.ledger.requesting:
        for request in framework_role.demand.requests:
            count = request.count
            amounts = quantities.times(request.need.resources.scalars, count)
            for role in framework_role.role.lineage:
                if (waiting := found.get(role)) is None:
                    waiting = found[role] = RoleDemand(cluster.now)
                waiting.units += count
                waiting.since = min(waiting.since, request.waiting_since)
                quantities.add(waiting.amounts, amounts)
    return found


def is_hoarding(cluster: ClusterView, framework_role: FrameworkRole) -> bool:
    """Return whether it holds an offer past --offer_hold, or lost one so and is silent since."""
    oldest = next(iter(framework_role.offers), None)
    is_overdue = oldest is not None and cluster.is_overdue(oldest)
    return is_overdue or (framework_role.hoarding and not framework_role.suppressed)


def hoarders(cluster: ClusterView) -> Iterator[FrameworkRole]:
    """Yield each framework's role for which `is_hoarding` holds."""
    for framework_roles in cluster.ledger.framework_roles.values():
        for framework_role in framework_roles.values():
            if (framework_role.offers or framework_role.hoarding) and is_hoarding(
                cluster, framework_role
            ):
                yield framework_role


class RoleSnapshot(NamedTuple):
    """A role's accounts at one moment. The amounts include its sub-roles; the frameworks do not."""

    name: str
    weight: float
    frameworks: list[str]
    accounts: dict[str, Quantities]  # One for each of `_ACCOUNTS`.
    guarantees: Quantities
    limits: Quantities


def role_snapshots(cluster: ClusterView) -> list[RoleSnapshot]:
    """Return each role that is in use or is listed in --roles, by name."""
    ledger = cluster.ledger
    members: dict[str, list[str]] = {}
    for framework_id, framework_roles in ledger.framework_roles.items():
        for name in framework_roles:
            members.setdefault(name, []).append(framework_id)
    views = {
        name: RoleSnapshot(name, 1.0, [], {account: {} for account in _ACCOUNTS}, {}, {})
        for name in ((*cluster.settings.roles, "*") if cluster.settings.roles is not None else ())
    }
    for name, role in ledger.roles.by_name.items():
        accounts = {account: dict(getattr(role, account)) for account in _ACCOUNTS}
        if role.model_limits:  # What counts against them. No other model is listed.
            held = ledger.usage.held(name)
            accounts["consumed"] |= {each: held[each] for each in role.model_limits if each in held}
        views[name] = RoleSnapshot(
            name, role.weight, members.get(name, []), accounts, role.guarantees, role.limits
        )
    return [views[name] for name in sorted(views)]
