"""Weights, quota and policy: the operator's calls that divide the cluster among roles.

What follows from a quota is worked out in `scheduling.quota`.
"""

import math
from collections.abc import Iterable, Mapping

from msgspec.structs import astuple

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.spelling import is_near_miss, listed, nearest_clause
from runrig._internal.master.core.effects import Answer
from runrig._internal.master.core.state import registry
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.registry import Changeset
from runrig._internal.master.core.validation import check_role
from runrig._internal.master.core.work.members import Members
from runrig._internal.master.core.work.offers import Offers
from runrig._internal.resources import Quantities, ResourceError, from_wire, gpus, quantities
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.policy import Policy
from runrig._internal.scheduling.quota import consumed_beyond, stands_in_the_way
from runrig._internal.scheduling.roles import NO_QUOTA, Quota, Role, guaranteed_in_all
from runrig.wire import mesos
from runrig.wire.master import Call
from runrig.wire.quota import QuotaConfig, QuotaRequest

_WEIGHTS = (1e-9, 1e9)
_USUAL_RESOURCES = ("cpus", "mem", "disk", "gpus")
_LONGEST_SECONDS = 1e9
_LONGEST_KEEP_SECONDS = 1e10


class Quotas:
    """Checks and stores weights and quota, and gives them to the allocator."""

    def __init__(
        self, context: Context, allocator: Allocator, offers: Offers, members: Members
    ) -> None:
        self._context = context
        self._members = members
        self._allocator = allocator
        self._offers = offers
        self._roles = allocator.ledger.roles

    def recover(self, stored: Mapping[str, bytes]) -> None:
        weights = {**self._context.settings.weights, **registry.WEIGHTS.read(stored)}
        for role, weight in weights.items():
            self._allocator.set_weight(role, weight)
        for role, quota in registry.QUOTAS.read(stored).items():
            self._allocator.set_quota(role, Quota(*astuple(quota)))
        self._members.quotas_changed()

    def of(self, role: str) -> Quota:
        """Return what the role itself sets, and not its ancestors."""
        return self._roles.quotas.get(role, NO_QUOTA)

    def update_weights(self, infos: Iterable[mesos.WeightInfo], answer: Answer) -> None:
        self._commit({}, answer, self._checked_weights(infos))

    def update_quota(self, configs: Iterable[QuotaConfig], force: bool, answer: Answer) -> None:
        self._commit(self._checked_quotas(configs, force=force), answer)

    def update_roles(self, call: Call.UpdateRoles, answer: Answer) -> None:
        """Change quotas and weights in one commit, unless a quota is no longer as expected."""
        for expected in call.expected_configs:
            if expected != self.of(expected.role).to_wire(expected.role):
                raise Refusal(
                    f"The settings of role {expected.role[:300]!r} have changed meanwhile",
                    ErrorCode.CONFLICT,
                )
        changes = self._checked_quotas(call.quota_configs, force=bool(call.force))
        if not call.force:
            self._check_resource_names(changes)
        # A weight from the master's flags would return at its next start.
        flagged = self._context.settings.weights
        weights = {role: 1.0 if role in flagged else None for role in call.unweighted}
        weights |= self._checked_weights(call.weight_infos)
        if call.check_only:
            answer(None)
        else:
            self._commit(changes, answer, weights)

    def _checked_weights(self, infos: Iterable[mesos.WeightInfo]) -> dict[str, float]:
        weights = {}
        for info in infos:
            role = (info.role or "").strip()
            check_role(self._context.settings, role)
            if math.isnan(info.weight) or not _WEIGHTS[0] <= info.weight <= _WEIGHTS[1]:
                raise Refusal(
                    f"The weight of role {role!r} must be from 1e-9 to 1e9, not {info.weight}"
                )
            weights[role] = info.weight
        return weights

    def _checked_quotas(self, configs: Iterable[QuotaConfig], *, force: bool) -> dict[str, Quota]:
        changes: dict[str, Quota] = {}
        for config in configs:
            if config.role in changes:
                raise Refusal(f"quota_configs has the role {config.role!r} twice")
            changes[config.role] = _quota_from(config, self.policy_from(config))
        for name, quota in changes.items():
            self._check_quota(name, quota)
            if not force and (role := self._roles.by_name.get(name)):
                _check_consumption(role, quota.limits)
        self._check_guarantees(changes, force=force)
        return changes

    def policy_from(self, config: QuotaConfig) -> Policy:
        """Return the policy that a config leaves its role with. Mesos's clients send none."""
        old = self.of(config.role).policy
        if config.policy is None:
            return old
        try:
            return Policy.from_wire(config.policy).succeeding(old, self._context.now)
        except Refusal as refusal:
            raise Refusal(f"role {config.role!r}: {refusal}") from None

    def set_quota(self, request: QuotaRequest, answer: Answer) -> None:
        """Handle SET_QUOTA, the older call, whose guarantee is also the limit."""
        role = request.role or ""
        if role in self._roles.with_quota:
            raise Refusal(f"Role {role!r} already has quota; use UPDATE_QUOTA")
        try:
            resources = from_wire(request.guarantee)
        except ResourceError as error:
            raise Refusal(f"guarantee: {error}") from None
        if not request.guarantee or any(
            kind.role or kind.disk or kind.revocable or kind.type != "SCALAR" for kind in resources
        ):
            raise Refusal("guarantee must have unreserved scalars, and nothing else")
        limits = {each.name: resources.scalars.get(each.name, 0) for each in request.guarantee}
        if len(limits) < len(request.guarantee):
            raise Refusal("guarantee names a resource twice")
        quota = self.of(role)._replace(guarantees=resources.scalars, limits=limits)
        self._check_quota(role, quota)
        self._check_guarantees({role: quota}, force=bool(request.force), code=ErrorCode.CONFLICT)
        self._commit({role: quota}, answer)

    def remove_quota(self, role: str, answer: Answer) -> None:
        if role not in self._roles.with_quota:
            raise Refusal(f"Role {role[:300]!r} has no quota")
        check_role(self._context.settings, role)
        old = self.of(role)
        changes = {role: Quota({}, {}, keep=old.keep, policy=old.policy)}
        self._check_guarantees(changes, force=True)
        self._commit(changes, answer)

    def _check_quota(self, role: str, quota: Quota) -> None:
        check_role(self._context.settings, role)
        if role == "*" and quota.bears_on_sharing:
            raise Refusal("The role '*' cannot have quota")
        if {"", "gpus:"} & _resource_names(quota):
            raise Refusal(f"The quota of role {role!r} has a resource without a name")
        for name in _resource_names(quota):
            if (model := gpus.model_in(name)) and name in quota.guarantees:
                raise Refusal(
                    f"Role {role!r} cannot be guaranteed {name}: a guarantee takes no GPU model."
                    " Guarantee gpus, and limit the other models"
                )
            if model and name != gpus.name_of(model):
                raise Refusal(f"Write {name[:100]!r} as {gpus.name_of(model)[:100]!r}")
        for name, limit in quota.limits.items():
            if quota.guarantees.get(name, 0) > limit:
                raise Refusal(f"The guarantee of {name} for role {role!r} is above its limit")

    def _check_resource_names(self, changes: dict[str, Quota]) -> None:
        """Refuse a new name that no agent has, since a limit on it would bind nothing.

        A plain guarantee or limit may come before its agents, so there only a slip is refused.
        """
        known = {*_USUAL_RESOURCES, *self._roles.capacity}
        new = {
            role: _resource_names(quota) - _resource_names(self.of(role)) - known
            for role, quota in changes.items()
        }
        if not any(new.values()):
            return
        for agent in self._allocator.ledger.agents.values():
            known.update(map(gpus.name_of, gpus.models_of(agent.info)))
        for role, names in new.items():
            for name in sorted(names - known):
                is_strict = gpus.model_in(name) or name in changes[role].policy.resource_names
                is_processor = name[1:] == "pus"  # Such as `tpus`, which is no slip for `gpus`.
                is_slip = not is_processor and any(is_near_miss(name, each) for each in known)
                if is_strict or is_slip:
                    raise Refusal(f"{_unknown(name, known)}. Use --force for one that comes later")

    def _check_guarantees(
        self, changes: dict[str, Quota], *, force: bool, code: ErrorCode = ErrorCode.INVALID
    ) -> None:
        """Check that each role's guarantee covers its children's, and unless forced, that all fit.

        What was forced earlier does not stand in the way of a change that asks for no more.
        """
        roles = self._roles
        guaranteed = guaranteed_in_all(roles.quotas | changes)
        raised = quantities.excess(guaranteed, guaranteed_in_all(roles.quotas))
        if not force and raised.keys() & quantities.excess(guaranteed, roles.capacity).keys():
            raise Refusal(
                f"The guarantees would add up to {quantities.to_text(guaranteed)}, but the cluster"
                f" has {quantities.to_text(roles.capacity)}; use force to allow that",
                code,
            )

    def _commit(
        self,
        changes: dict[str, Quota],
        answer: Answer,
        weights: Mapping[str, float | None] = {},
    ) -> None:
        """Store quotas and weights together, and then apply them. None removes a weight."""

        def apply() -> None:
            self._context.outbox.changes.quotas = True
            if changes:
                self._apply_quotas(changes)
            if weights:
                self._apply_weights(weights)

        writes: Changeset = {}
        for name, quota in changes.items():
            if quota == NO_QUOTA:
                writes |= registry.QUOTAS.delete(name)
            else:
                writes |= registry.QUOTAS.put(name, registry.StoredQuota(*quota))
        for name, weight in weights.items():
            writes |= (
                registry.WEIGHTS.put(name, weight) if weight else registry.WEIGHTS.delete(name)
            )
        self._context.commit(writes, apply, answer)

    def _apply_quotas(self, changes: dict[str, Quota]) -> None:
        for name, quota in changes.items():
            self._allocator.set_quota(name, quota)
        self._members.quotas_changed()
        # The newest offers go first, and no more than must.
        for offer in reversed(list(self._allocator.offers.values())):
            if stands_in_the_way(self._allocator.ledger, offer):
                self._offers.rescind(offer)

    def _apply_weights(self, weights: Mapping[str, float | None]) -> None:
        before = self._roles.weights
        changed = {role for role, weight in weights.items() if (weight or 1) != before.get(role, 1)}
        for role, weight in weights.items():
            self._allocator.set_weight(role, weight)
        affects_a_framework = any(
            role.name in changed
            for by_role in self._allocator.ledger.framework_roles.values()
            for framework_role in by_role.values()
            for role in framework_role.role.lineage
        )
        if affects_a_framework:  # As in Mesos, offers are made afresh so that it shows at once.
            for offer in list(self._allocator.offers.values()):
                self._offers.rescind(offer)


def _quota_from(config: QuotaConfig, policy: Policy) -> Quota:
    role = f"role {config.role!r}"
    try:
        guarantees = quantities.from_scalars(config.guarantees, f"{role}: guarantees")
        limits = quantities.from_scalars(config.limits, f"{role}: limits")
    except ResourceError as error:
        raise Refusal(str(error)) from None
    for field in ("grace_seconds", "min_run_seconds"):
        if not 0 <= (getattr(config, field) or 0) <= _LONGEST_SECONDS:
            raise Refusal(f"{role}: {field} must be from 0 to {_LONGEST_SECONDS:.0e}")
    if (keep := config.keep_seconds) is not None and not 0 < keep <= _LONGEST_KEEP_SECONDS:
        raise Refusal(
            f"{role}: keep_seconds must be above 0, and at most {_LONGEST_KEEP_SECONDS:.0e}"
        )
    guarantees = {name: amount for name, amount in guarantees.items() if amount > 0}
    times = (config.grace_seconds, config.min_run_seconds, keep)
    return Quota(guarantees, limits, config.preemptible, *times, policy)


def _resource_names(quota: Quota) -> set[str]:
    return {*quota.guarantees, *quota.limits, *quota.policy.resource_names}


def _unknown(name: str, known: set[str]) -> str:
    """Return a sentence on a resource or a GPU model that no agent has, with the nearest."""
    if model := gpus.model_in(name):
        if not (known := set(filter(gpus.model_in, known))):
            return f"No agent has GPUs of model {model[:100]!r}, and none advertises any model"
        missing = f"GPUs of model {model[:100]!r}"
    else:
        missing = f"a scalar resource named {name[:100]!r}"
    present = f"; they have {listed(sorted(known))}" if known else ""
    return f"No agent has {missing}{nearest_clause(name, known) or present}"


def _check_consumption(role: Role, limits: Quantities) -> None:
    """Check that the role does not already consume more than its new limits."""
    if over := consumed_beyond(role, limits):
        raise Refusal(
            f"Role {role.name!r} already consumes {quantities.to_text(over)}, which is above the "
            "limits; use force to allow that"
        )
