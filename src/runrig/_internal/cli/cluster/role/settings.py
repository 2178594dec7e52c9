"""A role's settings: reading them, and changing several roles' all or none."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from runrig._internal.cli.amounts import (
    Amounts,
    amounts_text,
    from_scalars,
    to_scalars,
    usual_order,
)
from runrig._internal.flags.parsers import BOOLEAN, DURATION, POSITIVE_DURATION, Parser
from runrig.client import ClientError, Operator, Refused
from runrig.wire.quota import QuotaConfig

# The settings that a role takes from its parent, and at the top from the master, while None.
INHERITED: dict[str, Parser[Any]] = {
    "preemptible": BOOLEAN,
    "grace": DURATION,
    "min_run": DURATION,
    "keep": POSITIVE_DURATION,
}


@dataclass(frozen=True)
class Settings:
    weight: float = 1.0
    guarantee: Amounts = field(default_factory=dict)
    limit: Amounts = field(default_factory=dict)
    preemptible: bool | None = None
    grace: float | None = None
    min_run: float | None = None
    keep: float | None = None

    @classmethod
    def of(cls, weight: float, quota: QuotaConfig) -> Self:
        guarantee, limit = from_scalars(quota.guarantees), from_scalars(quota.limits)
        times = (quota.grace_seconds, quota.min_run_seconds, quota.keep_seconds)
        return cls(weight, guarantee, limit, quota.preemptible, *times)

    def quota(self, role: str) -> QuotaConfig:
        guarantees, limits = to_scalars(self.guarantee), to_scalars(self.limit)
        times = (self.grace, self.min_run, self.keep)
        return QuotaConfig(role, guarantees, limits, self.preemptible, *times)

    def inheritable(self) -> dict[str, bool | float | None]:
        return {name: getattr(self, name) for name in INHERITED}

    def texts(self) -> dict[str, str]:
        return {
            "weight": f"{self.weight:.15g}",
            "guarantee": amounts_text(self.guarantee, exact=True),
            "limit": amounts_text(self.limit, exact=True),
            **{
                name: "" if value is None else INHERITED[name].show(value)
                for name, value in self.inheritable().items()
            },
        }


@dataclass(frozen=True)
class Change:
    role: str
    before: Settings
    after: Settings

    def lines(self) -> Iterator[str]:
        before = self.before.texts()
        for setting, after in self.after.texts().items():
            if after != before[setting]:
                unset = "inherited" if setting in INHERITED else "none"
                yield f"{self.role}: {setting} {before[setting] or unset} -> {after or unset}"


def parse_weight(text: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not 1e-9 <= weight <= 1e9:  # What the master takes.
        raise ValueError("write a number above 0, from 1e-9 to 1e9")
    return weight


def read_settings(operator: Operator) -> dict[str, Settings]:
    """For every role that the master knows."""
    weights = {name: role.weight for name, role in operator.accounts().items()}
    quota = operator.quota()
    return {
        name: Settings.of(weights.get(name, 1.0), quota.get(name, QuotaConfig(name)))
        for name in weights.keys() | quota.keys()
    }


def changes_between(
    present: Mapping[str, Settings], wanted: Mapping[str, Settings]
) -> list[Change]:
    changes = (Change(role, present.get(role, Settings()), wanted[role]) for role in sorted(wanted))
    return [change for change in changes if change.before != change.after]


def apply_changes(operator: Operator, changes: list[Change], *, force: bool) -> None:
    """Quota goes first, since that is what a master is likely to refuse."""
    quota = [c for c in changes if c.before.quota(c.role) != c.after.quota(c.role)]
    weights = {c.role: c.after.weight for c in changes if c.before.weight != c.after.weight}
    if quota:
        operator.update_quota([c.after.quota(c.role) for c in quota], force=force)
    try:
        if weights:
            operator.update_weights(weights)
    except ClientError as error:
        if quota and isinstance(error, Refused):
            operator.update_quota([c.before.quota(c.role) for c in quota], force=True)
        elif quota:
            error.add_note("the quota has changed, but the weights may not have: run this again")
        raise


def omissions(roles: Mapping[str, Settings], changes: list[Change]) -> Iterator[str]:
    """Warnings about guarantees that leave out what another names, if the changes touch either."""
    changed = {c.role for c in changes if c.before.guarantee != c.after.guarantee}
    naming: dict[str, list[str]] = {}
    for role in sorted(roles):
        for name in roles[role].guarantee:
            naming.setdefault(name, []).append(role)
    for role, settings in sorted(roles.items()):
        for name in sorted(naming.keys() - settings.guarantee.keys(), key=usual_order):
            others = [other for other in naming[name] if role in changed or other in changed]
            if others and settings.guarantee:
                yield (
                    f"the guarantee of {role} omits {name}, which that of {others[0]} names,"
                    f" so {role} may find no {name} to go with what it is guaranteed"
                )
