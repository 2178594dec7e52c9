"""Amounts by name alone, in thousandths. No name maps to zero, unless it is a limit."""

from collections.abc import Mapping

from runrig._internal.resources.amounts import scalar_text, to_thousandths
from runrig.wire import mesos

Quantities = dict[str, int]


def add(target: Quantities, change: Quantities) -> None:
    for name, amount in change.items():
        target[name] = target.get(name, 0) + amount


def subtract(target: Quantities, change: Quantities) -> None:
    for name, amount in change.items():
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
    """By how much `whole` exceeds `part`, where it does."""
    return {
        name: left for name, amount in whole.items() if (left := amount - part.get(name, 0)) > 0
    }


def common(one: Quantities, other: Quantities) -> Quantities:
    """The most that both cover."""
    if covers(other, one):
        return one
    return {name: min(amount, other[name]) for name, amount in one.items() if name in other}


def covers(whole: Quantities, part: Quantities) -> bool:
    for name, amount in part.items():  # noqa: SIM110 (hot; a generator takes twice as long)
        if whole.get(name, 0) < amount:
            return False
    return True


def units_in(whole: Quantities, each: Quantities, most: int) -> int:
    """Return how many times `each` fits in `whole`, up to `most`."""
    return min([most, *(whole.get(name, 0) // amount for name, amount in each.items())])


def from_scalars(scalars: Mapping[str, mesos.Value.Scalar] | None, field: str) -> Quantities:
    return {
        name: to_thousandths(scalar.value, f"{field}[{name!r}]")
        for name, scalar in (scalars or {}).items()
    }


def to_scalars(quantities: Quantities) -> dict[str, mesos.Value.Scalar] | None:
    return {name: mesos.Value.Scalar(n / 1000) for name, n in quantities.items()} or None


def to_numbers(quantities: Quantities) -> dict[str, float]:
    return {name: amount / 1000 for name, amount in quantities.items()}


def to_text(quantities: Quantities) -> str:
    return ";".join(f"{name}:{scalar_text(n)}" for name, n in quantities.items()) or "nothing"
