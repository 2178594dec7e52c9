"""What is held under user limits, and under limits on a GPU model.

A role's accounts do not say whose work holds what, and the job queue has no ledger at all. Yet both
must keep these limits: the master when it makes an offer, and the queue when it chooses whose task
goes in one. So both count in a `Holdings`. The queue decides with `passed_limit`, as the master
does at a launch. Offers are cut down by `quota.bounds`.

Such a limit counts all that the work holds in the role and its sub-roles, reserved or not. Amounts
here name their GPUs' models too, as `resources.gpus.with_models` gives them.
"""

from collections.abc import Callable
from typing import NamedTuple

from runrig._internal.resources import Quantities, quantities
from runrig._internal.resources.names import is_within
from runrig._internal.scheduling.roles import Role

Holder = tuple[str, str | None]  # The name of a role, and a user in it or None for all together.
HeldBy = Callable[[str, str | None], Quantities]  # What a `Holder` is taken to hold.


class PassedLimit(NamedTuple):
    """A limit that some amounts would pass."""

    role: str  # The one that sets it.
    user: str | None  # None if it is for the whole role.
    name: str  # Of the resource, or `gpus:MODEL`.
    limit: int
    held: int


def limits_on(role: Role, user: str) -> list[tuple[Holder, Quantities]]:
    """Return the user limits and model limits that bind the user's work, from the role upward."""
    found: list[tuple[Holder, Quantities]] = []
    for limited in role.lineage:
        if limited.user_limits:
            found.append(((limited.name, user), limited.user_limits))
        if limited.model_limits:
            found.append(((limited.name, None), limited.model_limits))
    return found


def passed_limit(role: Role, user: str, amounts: Quantities, held_by: HeldBy) -> PassedLimit | None:
    """Return the first of `limits_on` that would be passed if the user took `amounts` more."""
    for holder, limits in limits_on(role, user):
        held = held_by(*holder)
        for name, limit in limits.items():
            if name in amounts and held.get(name, 0) + amounts[name] > limit:
                return PassedLimit(*holder, name, limit, held.get(name, 0))
    return None


def nothing_held(role: str, user: str | None) -> Quantities:
    """Count nothing, to ask whether something could ever be within the limits."""
    return {}


class Holdings:
    """Sums for each `Holder` that has a limit, so that a role with none costs nothing.

    When a role gains or loses its limits, whoever keeps the sums must count that tree again.
    """

    def __init__(self) -> None:
        self.sums: dict[Holder, Quantities] = {}
        self.version = 0  # Rises whenever a sum changes.

    def of(self, role: str, user: str | None) -> Quantities:
        """Return one sum, which must not be changed."""
        return self.sums.get((role, user), {})

    def count(self, role: Role, user: str, amounts: Quantities, units: int) -> None:
        """Add so many units of size `amounts`, or with a negative number take them off."""
        change = quantities.add if units > 0 else quantities.subtract
        for holder, _ in limits_on(role, user):
            change(self.sums.setdefault(holder, {}), quantities.times(amounts, abs(units)))
            if not self.sums[holder]:
                del self.sums[holder]
            self.version += 1

    def forget(self, role: str) -> None:
        """Drop the sums of the role and its sub-roles."""
        self.sums = {key: held for key, held in self.sums.items() if not is_within(key[0], role)}
        self.version += 1
