"""How a message class says what protobuf needs to know.

A field is `Annotated[TYPE, NUMBER]`. It is required if it has no default, repeated if it is a
tuple, and absent when it is None.
"""

from dataclasses import dataclass
from typing import Annotated

import msgspec


class WireMessage(
    msgspec.Struct, frozen=True, gc=False, omit_defaults=True, repr_omit_defaults=True
):
    """The base of all messages. They are immutable, so records, caches and snapshots share them."""


Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31), "int32"]
UInt32 = Annotated[int, msgspec.Meta(ge=0, lt=2**32), "uint32"]
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1), "int64"]
# msgspec cannot check a bound beyond 63 bits, and no real size or port comes near it.
UInt64 = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1), "uint64"]


@dataclass(frozen=True)
class Default:
    """Marks a field with the value that its absence means."""

    value: bool | int | float | str


@dataclass(frozen=True)
class OneOf:
    """Marks a field as a member of the named `oneof`."""

    name: str


class Enum:
    """Marks a `Literal` as an enum. Members count up from 0, or from a number given here."""

    def __init__(self, name: str, **numbers: int) -> None:
        self.name = name
        self._numbers = numbers

    def number(self, members: tuple[str, ...]) -> dict[str, int]:
        """Return the number of each member."""
        numbered, last = {}, -1
        for member in members:
            numbered[member] = last = self._numbers.get(member, last + 1)
        return numbered
