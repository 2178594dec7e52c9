"""A role's settings: reading them from a master or a role file, and changing them all or none."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from runrig._internal.cli.amounts import (
    Amounts,
    amount_text,
    amounts_text,
    from_scalars,
    parse_amount,
    to_scalars,
    usual_order,
)
from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.toml_file import Key, TomlFile
from runrig._internal.flags.parsers import BOOLEAN, DURATION, POSITIVE_DURATION, Parser
from runrig._internal.flags.resources import ROLE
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
class RoleSettings:
    """All that an operator can set for a role. The fields are the keys of the role file."""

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
        """Return all but the weight, as UPDATE_QUOTA takes it."""
        guarantees, limits = to_scalars(self.guarantee), to_scalars(self.limit)
        times = (self.grace, self.min_run, self.keep)
        return QuotaConfig(role, guarantees, limits, self.preemptible, *times)

    def inheritable(self) -> dict[str, bool | float | None]:
        return {name: getattr(self, name) for name in INHERITED}

    def texts(self) -> dict[str, str]:
        """Return each setting as people write it, and "" for one that is not set."""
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
class RoleChange:
    """One role's settings before and after a command."""

    role: str
    before: RoleSettings
    after: RoleSettings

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


def read_settings(operator: Operator) -> dict[str, RoleSettings]:
    """Return the settings of every role that the master knows."""
    weights = {name: role.weight for name, role in operator.accounts().items()}
    quota = operator.quota()
    return {
        name: RoleSettings.of(weights.get(name, 1.0), quota.get(name, QuotaConfig(name)))
        for name in weights.keys() | quota.keys()
    }


def changes_between(
    present: Mapping[str, RoleSettings], wanted: Mapping[str, RoleSettings]
) -> list[RoleChange]:
    changes = (
        RoleChange(role, present.get(role, RoleSettings()), wanted[role]) for role in sorted(wanted)
    )
    return [change for change in changes if change.before != change.after]


def apply_changes(operator: Operator, changes: list[RoleChange], *, force: bool) -> None:
    """Send the changes, and undo the quota if the weights are then refused.

    Quota goes first, since that is what a master is likely to refuse.
    """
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


def guarantee_warnings(
    roles: Mapping[str, RoleSettings], changes: list[RoleChange]
) -> Iterator[str]:
    """Yield a warning for each guarantee that omits a resource which another one names.

    Only pairs of roles that the changes touch are considered.
    """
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


_Parsed = TypeVar("_Parsed")


def read_role_file(path: Path) -> dict[str, RoleSettings]:
    """Return the settings in a file for `role apply`, by role."""
    file = TomlFile(path)
    file.table((), known=["roles"])
    if not (roles := file.table(("roles",))):
        raise CommandError(f"{path} names no role; begin one with a line such as [roles.vision]")
    return {role: _settings_in_file(file, ("roles", role)) for role in roles}


def _settings_in_file(file: TomlFile, key: Key) -> RoleSettings:
    _parsed(file, key, ROLE.parse, key[-1])
    table = file.table(key, known=["weight", "guarantee", "limit", *INHERITED])
    weight = _parsed(file, (*key, "weight"), parse_weight, table.get("weight", 1))
    guarantee, limit = _amounts(file, (*key, "guarantee")), _amounts(file, (*key, "limit"))
    for name, most in limit.items():
        if guarantee.get(name, 0) > most:
            problem = f"is above the limit of {amount_text(name, most, exact=True)}"
            raise file.mistake((*key, "guarantee", name), problem)
    guarantee = {name: amount for name, amount in guarantee.items() if amount}
    inheritable = {
        name: _parsed(file, (*key, name), parser.parse, table[name])
        for name, parser in INHERITED.items()
        if name in table
    }
    return RoleSettings(weight, guarantee, limit, **inheritable)


def _amounts(file: TomlFile, key: Key) -> Amounts:
    return {
        name: _parsed(file, (*key, name), partial(parse_amount, name), value)
        for name, value in file.table(key).items()
    }


def _parsed(file: TomlFile, key: Key, parse: Callable[[str], _Parsed], value: object) -> _Parsed:
    """Return `parse` of the value's text, or raise an error that names the key's line."""
    try:
        return parse(str(value).lower() if isinstance(value, bool) else str(value))
    except ValueError as error:
        raise file.mistake(key, f"{value!r} will not do: {error}") from None
