"""A role's policy: who may use it, and for how long and how much.

A policy is part of a role's `Quota`, so the master, the queue and the replay all have it. It binds
the role's sub-roles too. This module has the record and its wire form, and enforces nothing.
"""

import re
from collections.abc import Mapping
from typing import Self

import msgspec

from runrig._internal.base.errors import Refusal
from runrig._internal.base.units import exact_duration_text
from runrig._internal.resources import Quantities, ResourceError, quantities
from runrig.wire import mesos
from runrig.wire.quota import RolePolicy

DEFAULT_BUDGET_PERIOD_SECONDS = 30 * 86400.0
_LONGEST_SECONDS = 9e9  # Mesos counts nanoseconds in 64 bits.
_LARGEST_BUDGET = 1e21  # A petabyte, in MB, for 30,000 years.
_MOST_MEMBERS = 2000
_MEMBER = re.compile(r"@?[^@,][^,]{0,199}")
_TIMES = ("max_seconds", "default_seconds", "budget_period_seconds", "idle_gpu_seconds")


class Policy(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one role itself sets. It is stored as it is, so a new field needs a default.

    In limits and budgets a missing name is unlimited, and a zero allows none. A name may be
    `gpus:MODEL`.
    """

    members: tuple[str, ...] = ()  # Users, and Unix groups as `@GROUP`.
    user_limits: Quantities = {}  # For each user, in thousandths.
    max_seconds: float | None = None
    default_seconds: float | None = None
    budget: dict[str, float] = {}  # For each period, in thousandths times seconds.
    user_budget: dict[str, float] = {}  # The same, for each user.
    budget_period_seconds: float | None = None  # As set. `budget_period` has what holds.
    budget_start: float | None = None  # When a period began. The master sets it with a budget.
    idle_gpu_seconds: float | None = None

    @property
    def has_budget(self) -> bool:
        return bool(self.budget or self.user_budget)

    @property
    def budget_period(self) -> float:
        """The seconds for which a budget lasts."""
        return self.budget_period_seconds or DEFAULT_BUDGET_PERIOD_SECONDS

    @property
    def resource_names(self) -> set[str]:
        """The resources that it limits or budgets."""
        return {*self.user_limits, *self.budget, *self.user_budget}

    def period_start(self, now: float) -> float:
        """Return when the budget period that has `now` began."""
        start, length = self.budget_start or 0.0, self.budget_period
        return start + max(0.0, now - start) // length * length

    def succeeding(self, old: Self, now: float) -> Self:
        """Return this policy with the `budget_start` that it has once it replaces `old`.

        The first period begins with the role's first budget. The present one goes on through any
        change, so that what is spent stays spent.
        """
        if not self.has_budget:
            start = None
        elif not old.has_budget:
            start = now
        elif self.budget_period == old.budget_period:
            start = old.budget_start
        else:
            start = old.period_start(now)
        return msgspec.structs.replace(self, budget_start=start)

    @classmethod
    def from_wire(cls, message: RolePolicy) -> Self:
        """Return the policy in a message, or refuse one that is not valid."""
        for field in _TIMES:
            seconds = getattr(message, field)
            if seconds is not None and not 0 < seconds <= _LONGEST_SECONDS:
                raise Refusal(f"{field} must be above 0, and at most {_LONGEST_SECONDS:.0e}")
        default, most = message.default_seconds, message.max_seconds
        if default and most and default > most:
            raise Refusal(
                f"the default time, {exact_duration_text(default)}, would be above the maximum"
                f" time, {exact_duration_text(most)}; lower --default-time, or set it to none"
            )
        if len(message.members) > _MOST_MEMBERS:
            raise Refusal(f"it may list at most {_MOST_MEMBERS:,} members; use a group")
        for member in message.members:
            if not (_MEMBER.fullmatch(member) and member.isprintable()):
                raise Refusal(f"members: {member[:100]!r} is no name of a user or of a @group")
        try:
            user_limits = quantities.from_scalars(message.user_limits, "user_limits")
        except ResourceError as error:
            raise Refusal(str(error)) from None
        return cls(
            members=tuple(sorted(set(message.members))),
            user_limits=user_limits,
            budget=_budget_from(message.budget, "budget"),
            user_budget=_budget_from(message.user_budget, "user_budget"),
            **{field: getattr(message, field) for field in _TIMES},
        )

    def to_wire(self) -> RolePolicy:
        return RolePolicy(
            members=self.members,
            user_limits=quantities.to_scalars(self.user_limits),
            budget=_budget_scalars(self.budget),
            user_budget=_budget_scalars(self.user_budget),
            budget_start=self.budget_start,
            **{field: getattr(self, field) for field in _TIMES},
        )


NO_POLICY = Policy()


def _budget_from(scalars: Mapping[str, mesos.Value.Scalar] | None, field: str) -> dict[str, float]:
    budget = {}
    for name, scalar in (scalars or {}).items():
        if not 0 <= scalar.value <= _LARGEST_BUDGET:
            raise Refusal(f"{field}[{name!r}] must be a number from 0 to {_LARGEST_BUDGET:.0e}")
        budget[name] = float(round(scalar.value * 1000))
    return budget


def _budget_scalars(budget: Mapping[str, float]) -> dict[str, mesos.Value.Scalar] | None:
    return {name: mesos.Value.Scalar(amount / 1000) for name, amount in budget.items()} or None
