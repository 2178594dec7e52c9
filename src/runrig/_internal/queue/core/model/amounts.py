"""How the scalar resources of a task are stored, and how they are put into words.

There is no arithmetic here. `quantities_of` gives the form on which `resources` computes.
"""

import functools
from typing import NamedTuple

from runrig._internal.base.units import short_size_text
from runrig._internal.resources import Quantities, gpus


class Amounts(NamedTuple):
    """The stored form of the three scalars that every job states, in thousandths."""

    cpus: int = 0
    mem: int = 0  # Of a MiB.
    gpus: int = 0


# The stored form of any other scalars: each name with its thousandths, sorted by name.
OtherScalars = tuple[tuple[str, int], ...]


@functools.lru_cache(4096)
def quantities_of(amounts: Amounts, other: OtherScalars) -> Quantities:
    """Return all the scalars together. The result is shared, and must not be changed."""
    named = zip(amounts._fields, amounts, strict=True)
    return {name: amount for name, amount in (*named, *other) if amount}


def describe(scalars: Quantities) -> str:
    """Return a phrase such as "2 CPUs, 4G of memory and 1 GPU". It always has the first two."""
    *most, last = (
        describe_one(name, amount) for name, amount in ({"cpus": 0, "mem": 0} | scalars).items()
    )
    return f"{', '.join(most)} and {last}"


def describe_one(name: str, thousandths: int) -> str:
    """Return a phrase such as "2 CPUs", "4G of memory" or "1 of 'licence'"."""
    amount = thousandths / 1000
    if name in ("cpus", "gpus"):
        return counted(amount, name[:3].upper())
    if model := gpus.model_in(name):
        return counted(amount, f"{model} GPU")
    if name in ("mem", "disk"):
        size = short_size_text(amount * 2**20, "MG", 2 if amount >= 1024 else 1)
        return f"{size} of {'memory' if name == 'mem' else name}"
    return f"{amount:,.10g} of {name!r}"


def counted(count: float, noun: str) -> str:
    """Return the count with its noun, in the plural unless it is 1."""
    return f"{count:,.10g} {noun}{'' if count == 1 else 's'}"
