"""Arithmetic on amounts by name alone, in thousandths.

A missing name means zero, and no name maps to zero. Limits are the exception: there a missing name
is unlimited, and `scheduling.quota` has the functions for them.
"""

from collections.abc import Iterable, Mapping

from runrig._internal.resources.amounts import scalar_text, to_thousandths
from runrig.wire import mesos

Quantities = dict[str, int]


def add(target: Quantities, change: Quantities) -> None:
    """Add `change` to `target`, in place."""
    for name, amount in change.items():
        target[name] = target.get(name, 0) + amount


def subtract(target: Quantities, change: Quantities) -> None:
    """Subtract `change` from `target`, in place. All of it must be there."""
    for name, amount in change.items():
        if left := target[name] - amount:
            target[name] = left
        else:
            del target[name]


def add_to_each(targets: Iterable[Quantities], change: Quantities) -> None:
    """As `add`, for several targets. One call is much quicker than a call for each."""
    items = change.items()
    for target in targets:
        for name, amount in items:
            target[name] = target[name] + amount if name in target else amount


def subtract_from_each(targets: Iterable[Quantities], change: Quantities) -> None:
    """As `subtract`, for several targets."""
    items = change.items()
    for target in targets:
        for name, amount in items:
            if left := target[name] - amount:
                target[name] = left
            else:
                del target[name]


def total(*parts: Quantities) -> Quantities:
    result: Quantities = {}
    for part in parts:
        add(result, part)
    return result


def times(each: Quantities, count: int) -> Quantities:
    return {name: amount * count for name, amount in each.items()}


def excess(whole: Quantities, part: Quantities) -> Quantities:
    """Return by how much `whole` exceeds `part`, where it does: a subtraction that stops at 0."""
    return {
        name: left for name, amount in whole.items() if (left := amount - part.get(name, 0)) > 0
    }


def common(one: Quantities, other: Quantities) -> Quantities:
    """Return the most that both cover. That may be `one` itself."""
    if covers(other, one):
        return one
    return {name: min(amount, other[name]) for name, amount in one.items() if name in other}


def covers(whole: Quantities, part: Quantities) -> bool:
    """Return whether `whole` has at least `part` of every resource."""
    for name, amount in part.items():  # noqa: SIM110 (hot; a generator takes twice as long)
        if whole.get(name, 0) < amount:
            return False
    return True


def units_in(whole: Quantities, each: Quantities, most: int) -> int:
    """Return how many times `each` fits in `whole`, up to `most`."""
    return min([most, *(whole.get(name, 0) // amount for name, amount in each.items())])


def from_scalars(scalars: Mapping[str, mesos.Value.Scalar] | None, field: str) -> Quantities:
    """Return the quantities in a map from the wire, with any zeros. An error names `field`."""
    return {
        name: to_thousandths(scalar.value, f"{field}[{name!r}]")
        for name, scalar in (scalars or {}).items()
    }


def to_scalars(quantities: Quantities) -> dict[str, mesos.Value.Scalar] | None:
    """Return the map for the wire, or None if it would be empty."""
    return {name: mesos.Value.Scalar(n / 1000) for name, n in quantities.items()} or None


def to_numbers(quantities: Quantities) -> dict[str, float]:
    """Return the amounts in whole units, for JSON."""
    return {name: amount / 1000 for name, amount in quantities.items()}


def to_text(quantities: Quantities) -> str:
    """Return text such as `cpus:1.5;mem:512`, or `nothing`."""
    return ";".join(f"{name}:{scalar_text(n)}" for name, n in quantities.items()) or "nothing"
