"""A role's settings: reading them from a master or a role file, and changing them all or none."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from runrig._internal.cli.amounts import (
    Amounts,
    amount_text,
    budget_text,
    from_scalars,
    parse_amount,
    parse_budget,
    to_scalars,
    usual_order,
)
from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.toml_file import Key, TomlFile
from runrig._internal.flags.parsers import BOOLEAN, DURATION, POSITIVE_DURATION, Parser
from runrig._internal.flags.resources import ROLE
from runrig.client import Operator
from runrig.wire.quota import QuotaConfig, RolePolicy


def parse_weight(text: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not 1e-9 <= weight <= 1e9:  # What the master takes.
        raise ValueError("write a number above 0, from 1e-9 to 1e9")
    return weight


def parse_members(text: str) -> tuple[str, ...]:
    """Return the users and groups in `USER,@GROUP`, sorted. Raises ValueError."""
    members = {member for member in re.split(r"[,\s]+", text) if member}
    if not members or "@" in members:
        raise ValueError("write users and @groups with commas between, such as ana,@vision")
    return tuple(sorted(members))


class AmountsKind(NamedTuple):
    """How one amount of a setting is read and written, given its resource's name."""

    parse: Callable[[str, str], float]
    show: Callable[[str, float], str]
    example: str


_HELD = AmountsKind(parse_amount, partial(amount_text, exact=True), "cpus=64,mem=256G")
_SPENT = AmountsKind(parse_budget, budget_text, "gpus=500h,cpus=20000h")

# The settings that have an amount for each resource.
AMOUNTS = {
    "guarantee": _HELD,
    "limit": _HELD,
    "user_limit": _HELD,
    "budget": _SPENT,
    "user_budget": _SPENT,
}
# The settings that have one value, or None.
VALUES: dict[str, Parser[Any]] = {
    "preemptible": BOOLEAN,
    "grace": DURATION,
    "min_run": DURATION,
    "keep": POSITIVE_DURATION,
    "max_time": POSITIVE_DURATION,
    "default_time": POSITIVE_DURATION,
    "budget_period": POSITIVE_DURATION,
    "idle_gpu_limit": POSITIVE_DURATION,
}
# Those that a role takes from its parent, and at the top from the master, while None.
INHERITED = ("preemptible", "grace", "min_run", "keep")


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
    members: tuple[str, ...] = ()
    user_limit: Amounts = field(default_factory=dict)
    max_time: float | None = None
    default_time: float | None = None
    budget: Amounts = field(default_factory=dict)  # Both budgets are amounts times seconds.
    user_budget: Amounts = field(default_factory=dict)
    budget_period: float | None = None
    idle_gpu_limit: float | None = None

    @classmethod
    def of(cls, weight: float, quota: QuotaConfig) -> Self:
        policy = quota.policy or RolePolicy()
        return cls(
            weight=weight,
            guarantee=from_scalars(quota.guarantees),
            limit=from_scalars(quota.limits),
            preemptible=quota.preemptible,
            grace=quota.grace_seconds,
            min_run=quota.min_run_seconds,
            keep=quota.keep_seconds,
            members=tuple(sorted(policy.members)),
            user_limit=from_scalars(policy.user_limits),
            max_time=policy.max_seconds,
            default_time=policy.default_seconds,
            budget=from_scalars(policy.budget),
            user_budget=from_scalars(policy.user_budget),
            budget_period=policy.budget_period_seconds,
            idle_gpu_limit=policy.idle_gpu_seconds,
        )

    def quota(self, role: str) -> QuotaConfig:
        """Return all but the weight, as the master takes it."""
        guarantees, limits = to_scalars(self.guarantee), to_scalars(self.limit)
        times = (self.grace, self.min_run, self.keep)
        return QuotaConfig(role, guarantees, limits, self.preemptible, *times, self.policy())

    def policy(self) -> RolePolicy:
        return RolePolicy(
            members=self.members,
            user_limits=to_scalars(self.user_limit),
            max_seconds=self.max_time,
            default_seconds=self.default_time,
            budget=to_scalars(self.budget),
            user_budget=to_scalars(self.user_budget),
            budget_period_seconds=self.budget_period,
            idle_gpu_seconds=self.idle_gpu_limit,
        )

    def texts(self) -> dict[str, str]:
        """Return each setting as people write it, and "" for one that is not set."""
        return {name: _text(name, value) for name, value in asdict(self).items()}


def _text(setting: str, value: Any) -> str:
    if kind := AMOUNTS.get(setting):
        names = sorted(value, key=usual_order)
        return ",".join(f"{name}={kind.show(name, value[name])}" for name in names)
    if parser := VALUES.get(setting):
        return "" if value is None else parser.show(value)
    return ",".join(value) if setting == "members" else f"{value:.15g}"


def resource_name(text: str) -> str:
    """Return the name under which the master counts a resource. A GPU's model has no case."""
    return text.lower() if text.lower().startswith("gpus:") else text


@dataclass(frozen=True)
class RoleChange:
    """One role's settings before and after a command."""

    role: str
    before: RoleSettings
    after: RoleSettings
    defined: bool  # Afterwards. A role can be so with every setting at its default.

    def lines(self) -> Iterator[str]:
        if self.before == self.after:
            yield f"{self.role}: {'defined' if self.defined else 'no longer defined'}"
        before = self.before.texts()
        for setting, after in self.after.texts().items():
            if after != before[setting]:
                unset = "inherited" if setting in INHERITED else "none"
                yield f"{self.role}: {setting} {before[setting] or unset} -> {after or unset}"


def changes_between(
    defined: Mapping[str, RoleSettings], wanted: Mapping[str, RoleSettings | None]
) -> list[RoleChange]:
    """Return what must change for roles to be as wanted. None is a role that is not defined."""
    unset = RoleSettings()
    return [
        RoleChange(role, defined.get(role, unset), settings or unset, settings is not None)
        for role, settings in sorted(wanted.items())
        if settings != defined.get(role)
    ]


class PresentRoles:
    """The roles' settings as a master has them at one moment, from which changes are made."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self.accounts = operator.accounts()
        self._quota, self._weights = operator.quota(), operator.weights()
        self.settings = {
            name: RoleSettings.of(self._weights.get(name, 1.0), self._config(name))
            for name in {*self.accounts, *self._quota, *self._weights}
        }

    def changes_to(self, wanted: Mapping[str, RoleSettings | None]) -> list[RoleChange]:
        defined = self._weights.keys() | self._quota.keys()
        return changes_between({role: self.settings[role] for role in defined}, wanted)

    def apply(self, changes: list[RoleChange], *, force: bool, check_only: bool) -> None:
        """Make all the changes or none. Raise `Refused` with 409 if another's came between."""
        quota = [c for c in changes if c.before.quota(c.role) != c.after.quota(c.role)]
        weights: dict[str, float | None] = {}
        for change in changes:
            if not change.defined:
                weights |= {change.role: None} if change.role in self._weights else {}
            elif change.before.weight != change.after.weight or change.after == RoleSettings():
                weights[change.role] = change.after.weight  # Even a weight of 1 defines a role.
        self._operator.update_roles(
            [change.after.quota(change.role) for change in quota],
            weights,
            expected=[self._config(change.role) for change in quota],
            force=force,
            check_only=check_only,
        )

    def _config(self, role: str) -> QuotaConfig:
        return self._quota.get(role, QuotaConfig(role))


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
    table = file.table(key, known=RoleSettings().texts())
    weight = _parsed(file, (*key, "weight"), parse_weight, table.get("weight", 1))
    amounts = {name: _amounts(file, (*key, name)) for name in AMOUNTS}
    for name, most in amounts["limit"].items():
        if amounts["guarantee"].get(name, 0) > most:
            problem = f"is above the limit of {amount_text(name, most, exact=True)}"
            raise file.mistake((*key, "guarantee", name), problem)
    amounts["guarantee"] = {name: amount for name, amount in amounts["guarantee"].items() if amount}
    values = {
        name: _parsed(file, (*key, name), parser.parse, table[name])
        for name, parser in VALUES.items()
        if name in table
    }
    if values.get("default_time", 0) > values.get("max_time", math.inf):
        raise file.mistake((*key, "default_time"), "is above max_time")
    members = _members(file, (*key, "members"), table.get("members", []))
    settings: dict[str, Any] = amounts | values
    return RoleSettings(weight, members=members, **settings)


def _members(file: TomlFile, key: Key, value: object) -> tuple[str, ...]:
    """Return the members in a list, or in a string as the command line has them."""
    names: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise file.mistake(key, 'must be a list of names, such as ["ana", "@vision"]')
    return _parsed(file, key, parse_members, ",".join(names)) if names else ()


def _amounts(file: TomlFile, key: Key) -> Amounts:
    amounts: Amounts = {}
    for given, value in file.table(key).items():
        if (name := resource_name(given)) in amounts:
            raise file.mistake((*key, given), f"{name} is given twice")
        amounts[name] = _parsed(file, (*key, given), partial(AMOUNTS[key[-1]].parse, name), value)
    return amounts


def _parsed(file: TomlFile, key: Key, parse: Callable[[str], _Parsed], value: object) -> _Parsed:
    """Return `parse` of the value's text, or raise an error that names the key's line."""
    try:
        return parse(str(value).lower() if isinstance(value, bool) else str(value))
    except ValueError as error:
        raise file.mistake(key, f"{value!r} will not do: {error}") from None
