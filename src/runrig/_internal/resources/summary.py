"""Resources and attributes as the v0 endpoints show them: one value for each name."""

import functools
from typing import Any

from runrig._internal.resources.amounts import Items, Ranges
from runrig._internal.resources.arithmetic import Resources
from runrig.wire import mesos

_ALWAYS_SHOWN = dict.fromkeys(("disk", "mem", "gpus", "cpus"), 0.0)


@functools.lru_cache(4096)
def summarise(resources: Resources) -> dict[str, float | str]:
    """Return one number or text for each name. The result is cached, and must not be changed."""
    others: dict[str, Any] = {}
    for kind, amount in resources.items():
        if kind.type != "SCALAR":
            earlier: Any = others.get(kind.name)
            others[kind.name] = earlier + amount if type(earlier) is type(amount) else amount
    return {
        **_ALWAYS_SHOWN,
        **{name: amount / 1000 for name, amount in resources.scalars.items()},
        **{name: str(amount) for name, amount in others.items()},
    }


def by_reservation(resources: Resources) -> dict[str, Resources]:
    """Return the reserved part, by role."""
    amounts: dict[str, dict[Any, Any]] = {}
    for kind, amount in resources.items():
        if kind.role:
            amounts.setdefault(kind.role, {})[kind] = amount
    return {role: Resources(part) for role, part in amounts.items()}


def summarise_attributes(attributes: tuple[mesos.Attribute, ...]) -> dict[str, float | str]:
    return {attribute.name: _attribute_value(attribute) for attribute in attributes}


def _attribute_value(attribute: mesos.Attribute) -> float | str:
    if attribute.scalar:
        return attribute.scalar.value
    if attribute.ranges:
        return str(Ranges.of((span.begin, span.end) for span in attribute.ranges.range))
    if attribute.set:
        return str(Items(frozenset(attribute.set.item)))
    return attribute.text.value if attribute.text else ""
