"""The three resources that a job asks for, in exact thousandths."""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from runrig._internal.resources import Quantities
from runrig.wire import mesos

UNLIMITED = 2**62


class Amounts(NamedTuple):
    cpus: int = 0
    mem: int = 0  # Of a MiB.
    gpus: int = 0

    def plus(self, other: "Amounts") -> "Amounts":
        return Amounts(self.cpus + other.cpus, self.mem + other.mem, self.gpus + other.gpus)

    def minus(self, other: "Amounts") -> "Amounts":
        """Never below zero."""
        return Amounts(
            max(0, self.cpus - other.cpus),
            max(0, self.mem - other.mem),
            max(0, self.gpus - other.gpus),
        )

    def times(self, count: int) -> "Amounts":
        return Amounts(self.cpus * count, self.mem * count, self.gpus * count)

    def covers(self, other: "Amounts") -> bool:
        return self.cpus >= other.cpus and self.mem >= other.mem and self.gpus >= other.gpus

    def share_of(self, whole: "Amounts") -> float:
        """The dominant one."""
        return max(part / (total or UNLIMITED) for part, total in zip(self, whole, strict=True))

    def resources(self) -> tuple[mesos.Resource, ...]:
        return tuple(
            mesos.Resource(name, "SCALAR", scalar=mesos.Value.Scalar(amount / 1000))
            for name, amount in zip(self._fields, self, strict=True)
            if amount
        )

    def __str__(self) -> str:
        *most, last = [self.text(name) for name in self._fields if name != "gpus" or self.gpus]
        return f"{', '.join(most)} and {last}"

    def text(self, name: str) -> str:
        amount = getattr(self, name) / 1000
        if name != "mem":
            return counted(amount, name[:3].upper())
        size = f"{round(amount / 1024, 2):g}G" if amount >= 1024 else f"{round(amount, 1):g}M"
        return f"{size} of memory"


NOTHING = Amounts()


def counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}{'' if count == 1 else 's'}"


def total(parts: Iterable[Amounts]) -> Amounts:
    return Amounts(*map(sum, zip(*parts, strict=True)))


def thousandths(resource: mesos.Resource) -> int:
    return round(resource.scalar.value * 1000) if resource.scalar else 0


def amounts_in(resources: Iterable[mesos.Resource]) -> Amounts:
    found = dict.fromkeys(Amounts._fields, 0)
    for resource in resources:
        if resource.name in found:
            found[resource.name] += thousandths(resource)
    return Amounts(**found)


def limits_in(limits: Mapping[str, mesos.Value.Scalar]) -> Amounts:
    return Amounts(
        *(round(limits[n].value * 1000) if n in limits else UNLIMITED for n in Amounts._fields)
    )


OtherScalars = tuple[tuple[str, int], ...]


@functools.lru_cache(4096)
def quantities_of(amounts: Amounts, other: OtherScalars) -> Quantities:
    named = zip(amounts._fields, amounts, strict=True)
    return {name: amount for name, amount in (*named, *other) if amount}
