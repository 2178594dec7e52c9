"""What is spent of each budget in its present period. Nothing here decays."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from runrig._internal.resources import Quantities
from runrig._internal.scheduling.policy import Policy

Usage = dict[str, float]  # By resource, in thousandths times seconds.


class SpentBudget(NamedTuple):
    """A budget that is used up, under which nothing starts until `turns_at`."""

    role: str  # The one that sets it.
    user: str | None  # None if it binds every user of the role.
    name: str  # Of the resource.
    amount: float  # The whole budget, in thousandths times seconds.
    turns_at: float


def period_at(policy: Policy, now: float) -> tuple[float, float]:
    """Return when the period of the role's budgets that `now` is in begins, and when it turns."""
    start, length = policy.period_start(now), policy.budget_period
    if start + length <= now:  # Rounding, at the very turn.
        start += length
    return start, start + length


class Spending:
    """What a role, or one user in it, has spent in one period, with its sub-roles."""

    __slots__ = ("at", "begins_at", "held", "policy", "role", "spent", "turns_at", "user")

    def __init__(self, role: str, user: str | None, policy: Policy, now: float) -> None:
        self.role, self.user, self.policy = role, user, policy
        self.held: Quantities = {}
        self.at = now  # Up to when `spent` has been charged.
        self.spent: Usage = {}
        self.begins_at, self.turns_at = period_at(policy, now)

    @property
    def budget(self) -> Usage:
        if self.user is not None:
            return self.policy.user_budget
        # A budget of nothing for each user is the role's, so that it binds those with no account.
        nothing = {name: amount for name, amount in self.policy.user_budget.items() if not amount}
        return self.policy.budget | nothing

    def accrue(self, now: float) -> None:
        """Charge what is held up to `now`, in a new period if this one has turned."""
        if now >= self.turns_at:
            self.begins_at, self.turns_at = period_at(self.policy, now)
            self.spent = {}
        self.charge(self.held, self.at, now)
        self.at = now

    def charge(self, amounts: Mapping[str, float], start: float, end: float) -> None:
        """Add what was held between two times, as far as that was in this period."""
        if (seconds := end - max(start, self.begins_at)) > 0:
            for name, amount in amounts.items():
                self.spent[name] = self.spent.get(name, 0.0) + amount * seconds

    def review(self, now: float) -> tuple[SpentBudget | None, float]:
        """Return the budget that is spent, if one is, and when that may next change by itself."""
        self.accrue(now)
        next_change = math.inf
        for name, amount in self.budget.items():
            left = amount - self.spent.get(name, 0.0)
            runs_out_at = now + left / self.held[name] if name in self.held else math.inf
            if left <= 0 or runs_out_at <= now:
                if left > 0:  # Less than the clock can tell, which must not come back.
                    self.spent[name] = amount
                return SpentBudget(self.role, self.user, name, amount, self.turns_at), self.turns_at
            next_change = min(next_change, runs_out_at)
        return None, next_change
