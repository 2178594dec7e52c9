"""Each role's ideal share and debt, after the preemption policy of YARN's capacity scheduler.

The *ideal share* is what a role would have if the cluster were divided afresh for the present
demand. It is worked out for one resource at a time, down the tree. Among siblings:

1. each starts with what it consumes within its guarantee, and any excess that cannot be preempted;
2. unmet guarantees that have demand are filled, in proportion to their size;
3. the shares that are lowest for their effective weight rise together, up to demand and limits.

What a role consumes beyond its ideal share is its *debt*. Debts say who pays first for a claim.
They preempt nothing by themselves.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from runrig._internal.resources import Quantities, quantities
from runrig._internal.scheduling import fair_share, quota
from runrig._internal.scheduling.ledger import Ledger
from runrig._internal.scheduling.model import ResourceRequest
from runrig._internal.scheduling.roles import Node, Role
from runrig._internal.scheduling.settings import PreemptionSettings

_OWN_FRAMEWORKS = "/."  # No role's name ends so.


@dataclass(slots=True)
class RoleShare:
    """A role's demand, ideal share and debt, in all resources."""

    demand: Quantities = field(default_factory=dict)
    ideal: Quantities = field(default_factory=dict)
    debt: Quantities = field(default_factory=dict)


@dataclass(slots=True)
class ShareNode:
    """A role's figures for one resource. `consumed` and `pending` include its children's."""

    name: str
    guarantee: float = 0
    consumed: float = 0
    pending: float = 0  # Its unmet demand.
    limit: float = math.inf
    weight: float = 1
    preemptible: bool = True
    children: list["ShareNode"] = field(default_factory=list)


class IdealShare(NamedTuple):
    """A role's ideal share and debt, in one resource."""

    ideal: float
    debt: float


def own_frameworks_key(role: Role) -> str:
    """Return the key in `role_shares` for the role's own frameworks, without its sub-roles."""
    return role.name + _OWN_FRAMEWORKS if role.children else role.name


def role_shares(
    ledger: Ledger,
    requested: Mapping[ResourceRequest, int],
    is_preemptible: Callable[[Role], bool],
    settings: PreemptionSettings,
) -> dict[str, RoleShare]:
    """Return the share of every role, by name, given the units of each request that count.

    A role that has sub-roles has a second entry, for its own frameworks, which compete with the
    sub-roles as one more.
    """
    roles = ledger.roles
    shares = {name: RoleShare() for name in roles.by_name}
    pending = _pending(ledger, requested)
    consumed = {role: role.consumed for role in roles.by_name.values()}

    weights = _weights_in_pools(ledger)

    def within_guarantee(role: Role, name: str) -> int:
        return min(consumed[role].get(name, 0), role.guarantees.get(name, 0))

    def node_for(role: Role, name: str) -> ShareNode:
        node = ShareNode(
            role.name,
            role.guarantees.get(name, 0),
            consumed[role].get(name, 0),
            pending[role].get(name, 0) if role in pending else 0,
            role.limits.get(name, math.inf),
            weights.get(role, role.effective_weight),
            is_preemptible(role),
        )
        if role.children:
            children = [node_for(child, name) for child in role.children.values()]
            own = ShareNode(
                own_frameworks_key(role),
                node.guarantee - sum(child.guarantee for child in children),
                max(0, node.consumed - sum(child.consumed for child in children)),
                node.pending,
                weight=weights.get(role.frameworks, role.frameworks.effective_weight),
                preemptible=node.preemptible,
            )
            shares.setdefault(own.name, RoleShare())
            node.children = [*children, own]
            node.pending = sum(child.pending for child in node.children)
        if name in role.limits:  # What it would forbid with all uncovered work gone is no demand.
            allowed = quota.under_own_limits(role, as_if=within_guarantee)[name]
            node.pending = min(node.pending, allowed)
        if node.pending:
            shares[role.name].demand[name] = int(node.pending)
        return node

    in_use = quantities.total(roles.root.consumed, *pending.values())
    for name, capacity in roles.capacity.items():
        if name not in in_use:
            continue
        nodes = [node_for(role, name) for role in roles.root.children.values()]
        found = ideal_shares(
            nodes, capacity, dead_zone=settings.dead_zone, balance=settings.balance
        )
        for key, (ideal, debt) in found.items():
            if ideal >= 1:
                shares[key].ideal[name] = round(ideal)
            if debt >= 1:
                shares[key].debt[name] = round(debt)
    return shares


def _weights_in_pools(ledger: Ledger) -> dict[Node, float]:
    """Return weights by which a role's own work and its pooled sub-roles together weigh as one."""
    weights: dict[Node, float] = {}
    for own, pooled in ledger.roles.pools.items():
        pool = next(iter(pooled)).pool
        weights |= dict.fromkeys((own, *pooled, *(role.frameworks for role in pooled)), 0.0)
        for role, part in fair_share.parts_of_pool(ledger, pool).items():
            for node in role.frameworks.chain[: -len(pool.chain)]:
                weights[node] += part * own.effective_weight
    return weights


def _pending(ledger: Ledger, requested: Mapping[ResourceRequest, int]) -> dict[Role, Quantities]:
    """Return the unmet demand of each role's own frameworks, stated or implicit."""
    pending: dict[Role, Quantities] = {}
    for request, units in requested.items():
        if units:
            amounts = quantities.times(request.need.resources.scalars, units)
            quantities.add(pending.setdefault(request.framework_role.role, {}), amounts)
    for role in dict.fromkeys(each.role for each in ledger.implicitly_requesting):
        guarantor = next((r for r in role.lineage if r.guarantees), role)
        unmet = quantities.excess(guarantor.guarantees, guarantor.consumed)
        unmet = quantities.excess(unmet, guarantor.out_of_reach)
        stated_beyond = quantities.excess(pending.get(role, {}), unmet)
        pending[role] = quantities.total(unmet, stated_beyond)
    return pending


def ideal_shares(
    nodes: list[ShareNode], capacity: float, *, dead_zone: float, balance: bool
) -> dict[str, IdealShare]:
    """Divide `capacity` among siblings, and each one's share among its children.

    Without `balance`, a leaf's share does not rise past both its guarantee and what it consumes.
    A role has no debt until it is the fraction `dead_zone` above its guarantee.
    """
    shares: dict[str, IdealShare] = {}

    def most(node: ShareNode) -> float:
        wanted = min(node.consumed + node.pending, node.limit)
        if node.children or balance:
            return wanted
        return min(wanted, max(node.guarantee, node.consumed))

    ideals = [min(node.consumed, node.guarantee) + _unpreemptible_excess(node) for node in nodes]
    _fill(ideals, nodes, capacity, lambda n: n.guarantee, lambda n: min(n.guarantee, most(n)))
    _fill(ideals, nodes, capacity, lambda n: n.weight, most)
    for node, ideal in zip(nodes, ideals, strict=True):
        keeps = max(ideal, min(node.consumed + node.pending, node.guarantee))
        in_debt = node.consumed > node.guarantee * (1 + dead_zone)
        shares[node.name] = IdealShare(ideal, max(0, node.consumed - keeps) if in_debt else 0)
        if node.children:
            shares |= ideal_shares(node.children, ideal, dead_zone=dead_zone, balance=balance)
    return shares


def _unpreemptible_excess(node: ShareNode) -> float:
    """Return what it has beyond its guarantee that cannot be preempted."""
    return max(0, node.consumed - node.guarantee) - _preemptible_excess(node)


def _preemptible_excess(node: ShareNode) -> float:
    excess = max(0, node.consumed - node.guarantee)
    if node.children:
        return min(excess, sum(map(_preemptible_excess, node.children)))
    return excess if node.preemptible else 0


def _fill(
    ideals: list[float],
    nodes: list[ShareNode],
    capacity: float,
    weight_of: Callable[[ShareNode], float],
    most_of: Callable[[ShareNode], float],
) -> None:
    """Raise the ideals that are lowest for their weight, together, until `capacity` is used.

    This is water-filling: it finds the level at which each has `level * weight`, within its bounds.
    """
    left = capacity - sum(ideals)
    rising = {
        index: (weight, most)
        for index, node in enumerate(nodes)
        if (most := most_of(node)) > ideals[index] and (weight := weight_of(node))
    }
    if left <= 0 or not rising:
        return
    # At each of these levels a node starts or stops rising.
    changes = [(ideals[index] / weight, weight) for index, (weight, _) in rising.items()]
    changes += [(most / weight, -weight) for weight, most in rising.values()]
    level = rate = 0.0
    for next_level, change in sorted(changes):
        if rate > 0 and rate * (next_level - level) >= left:
            level += left / rate
            break
        left -= rate * (next_level - level)
        level, rate = next_level, rate + change
    for index, (weight, most) in rising.items():
        ideals[index] = min(most, max(ideals[index], level * weight))
