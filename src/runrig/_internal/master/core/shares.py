"""Weights and quota: how an operator divides the cluster."""

import math
from collections.abc import Iterable

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.master.core import registry
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.framework_validation import check_role
from runrig._internal.master.core.records import Answer
from runrig._internal.resources import Quantities, ResourceError, from_wire, quantities, unreserved
from runrig._internal.scheduling.model import Offer
from runrig._internal.scheduling.roles import NO_QUOTA, Quota, Role, guaranteed_in_all
from runrig.wire import mesos
from runrig.wire.quota import QuotaConfig, QuotaRequest

_WEIGHTS = (1e-9, 1e9)
_LONGEST_SECONDS = 1e9
_LONGEST_KEEP_SECONDS = 1e10


def update_weights(cluster: Cluster, infos: Iterable[mesos.WeightInfo], answer: Answer) -> None:
    weights: dict[str, float] = {}
    writes: registry.Records = {}
    for info in infos:
        role = (info.role or "").strip()
        check_role(cluster.config, role)
        if math.isnan(info.weight) or not _WEIGHTS[0] <= info.weight <= _WEIGHTS[1]:
            raise Refusal(
                f"The weight of role {role!r} must be from 1e-9 to 1e9, not {info.weight}"
            )
        weights[role] = info.weight
        writes |= registry.WEIGHTS.put(role, info.weight)

    def apply() -> None:
        roles = cluster.allocator.ledger.roles
        changed = {role for role, weight in weights.items() if weight != roles.weights.get(role, 1)}
        for role, weight in weights.items():
            cluster.allocator.set_weight(role, weight)
        # As in Mesos, offers are made afresh so that the new weights show at once.
        framework_roles = (
            b
            for by_role in cluster.allocator.ledger.framework_roles.values()
            for b in by_role.values()
        )
        if any(
            role.name in changed
            for framework_role in framework_roles
            for role in framework_role.role.lineage
        ):
            for offer in list(cluster.allocator.offers.values()):
                cluster.rescind(offer)

    cluster.commit(writes, apply, answer)


def update_quota(
    cluster: Cluster, configs: Iterable[QuotaConfig], force: bool, answer: Answer
) -> None:
    changes: dict[str, Quota] = {}
    for config in configs:
        if config.role in changes:
            raise Refusal(f"quota_configs has the role {config.role!r} twice")
        try:
            guarantees = quantities.from_scalars(
                config.guarantees, f"role {config.role!r}: guarantees"
            )
            limits = quantities.from_scalars(config.limits, f"role {config.role!r}: limits")
        except ResourceError as error:
            raise Refusal(str(error)) from None
        for field in ("grace_seconds", "min_run_seconds"):
            if not 0 <= (getattr(config, field) or 0) <= _LONGEST_SECONDS:
                raise Refusal(
                    f"role {config.role!r}: {field} must be from 0 to {_LONGEST_SECONDS:.0e}"
                )
        if (keep := config.keep_seconds) is not None and not 0 < keep <= _LONGEST_KEEP_SECONDS:
            raise Refusal(
                f"role {config.role!r}: keep_seconds must be above 0, and at most"
                f" {_LONGEST_KEEP_SECONDS:.0e}"
            )
        settings = (config.preemptible, config.grace_seconds, config.min_run_seconds, keep)
        changes[config.role] = Quota(quantities.excess(guarantees, {}), limits, *settings)
    _change_quota(cluster, changes, answer, check_capacity=not force, check_consumption=not force)


def set_quota(cluster: Cluster, request: QuotaRequest, answer: Answer) -> None:
    """The older call, whose guarantee is also the limit."""
    role = request.role or ""
    if role in cluster.allocator.ledger.roles.with_quota:
        raise Refusal(f"Role {role!r} already has quota; use UPDATE_QUOTA")
    try:
        resources = from_wire(request.guarantee)
    except ResourceError as error:
        raise Refusal(f"guarantee: {error}") from None
    if not request.guarantee or any(
        k.role or k.disk or k.revocable or k.type != "SCALAR" for k in resources
    ):
        raise Refusal("guarantee must have unreserved scalars, and nothing else")
    limits = {
        resource.name: resources.scalars.get(resource.name, 0) for resource in request.guarantee
    }
    if len(limits) < len(request.guarantee):
        raise Refusal("guarantee names a resource twice")
    changes = {role: Quota(resources.scalars, limits, keep=keep_of(cluster, role))}
    _change_quota(
        cluster, changes, answer, check_capacity=not request.force, capacity_code=ErrorCode.CONFLICT
    )


def remove_quota(cluster: Cluster, role: str, answer: Answer) -> None:
    if role not in cluster.allocator.ledger.roles.with_quota:
        raise Refusal(f"Role {role[:300]!r} has no quota")
    _change_quota(cluster, {role: Quota({}, {}, keep=keep_of(cluster, role))}, answer)


def keep_of(cluster: Cluster, role: str) -> float | None:
    """What the role itself sets."""
    return cluster.allocator.ledger.roles.quotas.get(role, NO_QUOTA).keep


def _change_quota(
    cluster: Cluster,
    changes: dict[str, Quota],
    answer: Answer,
    *,
    check_capacity: bool = False,
    check_consumption: bool = False,
    capacity_code: ErrorCode = ErrorCode.INVALID,
) -> None:
    roles = cluster.allocator.ledger.roles
    writes: registry.Records = {}
    for name, quota in changes.items():
        _check_quota(cluster, name, quota)
        if check_consumption and (role := roles.by_name.get(name)):
            _check_consumption(role, quota.limits)
        stored = registry.StoredQuota(*quota)
        writes |= (
            registry.QUOTAS.delete(name) if quota == NO_QUOTA else registry.QUOTAS.put(name, stored)
        )
    guaranteed = guaranteed_in_all(roles.quotas | changes)
    # What was forced earlier does not stand in the way of a change that asks for no more.
    raised = quantities.excess(guaranteed, guaranteed_in_all(roles.quotas))
    if check_capacity and not raised.keys().isdisjoint(
        quantities.excess(guaranteed, roles.capacity)
    ):
        raise Refusal(
            f"The guarantees would add up to {quantities.to_text(guaranteed)}, but the cluster has "
            f"{quantities.to_text(roles.capacity)}; use force to allow that",
            capacity_code,
        )

    def apply() -> None:
        for name, quota in changes.items():
            cluster.allocator.set_quota(name, quota)
        cluster.outbox.changes.quotas = True
        _rescind_offers_in_the_way(cluster)

    cluster.commit(writes, apply, answer)


def _check_quota(cluster: Cluster, role: str, quota: Quota) -> None:
    check_role(cluster.config, role)
    if role == "*" and quota.bears_on_sharing:
        raise Refusal("The role '*' cannot have quota")
    if "" in quota.guarantees or "" in quota.limits:
        raise Refusal(f"The quota of role {role!r} has a resource without a name")
    for name, limit in quota.limits.items():
        if quota.guarantees.get(name, 0) > limit:
            raise Refusal(f"The guarantee of {name} for role {role!r} is above its limit")


def _check_consumption(role: Role, limits: Quantities) -> None:
    if over := {name: n for name, n in role.consumed.items() if n > limits.get(name, n)}:
        raise Refusal(
            f"Role {role.name!r} already consumes {quantities.to_text(over)}, which is above the "
            "limits; use force to allow that"
        )


def _rescind_offers_in_the_way(cluster: Cluster) -> None:
    """The newest go first, and no more than must."""
    for offer in reversed(list(cluster.allocator.offers.values())):
        if _is_past_a_limit(offer) or _eats_headroom(cluster, offer):
            cluster.rescind(offer)


def _is_past_a_limit(offer: Offer) -> bool:
    return any(
        role.consumed_or_offered(kind.name) > role.limits[kind.name]
        for role in offer.framework_role.role.lineage
        for kind in offer.resources
        if kind.name in role.limits and kind.type == "SCALAR" and not role.owns(kind)
    )


def _eats_headroom(cluster: Cluster, offer: Offer) -> bool:
    """Whether guarantees lack room, and rescinding the offer would give them some."""
    roles, role = cluster.allocator.ledger.roles, offer.framework_role.role
    held = cluster.allocator.ledger.lending.held_from(offer.framework_role)
    for name in unreserved(offer.resources).scalars:
        available = roles.capacity[name] - roles.root.consumed_or_offered(name)
        is_covered = any(
            r.consumed_or_offered(name) <= r.guarantees.get(name, 0) for r in role.lineage
        )
        if available < held.get(name, 0) and not is_covered:
            return True
    return False
