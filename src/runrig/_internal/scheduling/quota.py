"""What a role may still have.

An allowance is `Quantities` in which a missing name is unlimited and a zero means "no more".
"""

from collections.abc import Callable
from typing import NamedTuple

from runrig._internal.resources import Quantities
from runrig._internal.scheduling.roles import Role

Allowance = Quantities
# How much of a resource a role, with its sub-roles, is taken to consume.
Consumption = Callable[[Role, str], int]


def consumed_now(role: Role, name: str) -> int:
    """Count what the role is allocated, offered or has reserved."""
    return role.consumed_or_offered(name)


def nothing_consumed(role: Role, name: str) -> int:
    """Count nothing, to ask whether something could ever fit."""
    return 0


class ExceededLimit(NamedTuple):
    """A limit that some amounts would pass."""

    role: Role
    name: str  # Of the resource.
    remaining: int


def limit_margin(role: Role, *, as_if: Consumption = consumed_now) -> Quantities:
    """Return how far the role is below each of its own limits. It is negative above one."""
    return {name: limit - as_if(role, name) for name, limit in role.limits.items()}


def remaining(role: Role, *, as_if: Consumption = consumed_now) -> Allowance:
    """Return how much more the limits of the role and all its ancestors allow."""
    allowance: Allowance = {}
    for limited in role.lineage:
        if limited.limits:
            for name, margin in limit_margin(limited, as_if=as_if).items():
                allowance[name] = max(0, min(margin, allowance.get(name, margin)))
    return allowance


def exceeded_limit(
    role: Role, amounts: Quantities, *, as_if: Consumption = consumed_now
) -> ExceededLimit | None:
    """Return the first limit, from the role upward, that would be passed if it took `amounts`."""
    for limited in role.lineage:
        if limited.limits:
            margin = limit_margin(limited, as_if=as_if)
            for name, amount in amounts.items():
                if name in margin and amount > (left := max(0, margin[name])):
                    return ExceededLimit(limited, name, left)
    return None


def allows(allowance: Allowance, amounts: Quantities) -> bool:
    """Return whether `amounts` is within the allowance."""
    for name, left in allowance.items():  # noqa: SIM110 (hot; a generator takes twice as long)
        if amounts.get(name, 0) > left:
            return False
    return True


def units_allowed(allowance: Allowance, each: Quantities, most: int) -> int:
    """Return how many units of size `each`, up to `most`, are within the allowance."""
    return min([most, *(allowance[name] // n for name, n in each.items() if name in allowance)])


def spend(allowance: Allowance, each: Quantities, units: int = 1) -> None:
    """Lower the allowance, in place, by `units` of size `each`. It may become negative."""
    for name in allowance:
        allowance[name] -= each.get(name, 0) * units
