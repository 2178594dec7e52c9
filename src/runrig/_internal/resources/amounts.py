"""How much there is of one resource: an int in thousandths, `Ranges` or `Items`.

All three add, subtract, compare with `>=` and are false when empty, so arithmetic need not ask
which it has.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

MAX_SCALAR = 10**12  # Up to here a double still holds every thousandth.


class ResourceError(ValueError):
    """An error for resources that are invalid or not there. The text is for whoever wrote them."""


def to_thousandths(value: float, what: str) -> int:
    """Return `value` in thousandths. If it is out of range, the `ResourceError` names `what`."""
    if not 0 <= value <= MAX_SCALAR:  # NaN fails both comparisons.
        raise ResourceError(f"{what} must be a number from 0 to {MAX_SCALAR:.0e}, not {value}")
    return int(value * 1000 + 0.5)


def scalar_text(thousandths: int) -> str:
    """Return the number that this stands for, with no trailing zeros."""
    return f"{thousandths / 1000:.3f}".rstrip("0").rstrip(".")


@dataclass(frozen=True, slots=True)
class Ranges:
    """An immutable set of integers, such as ports, kept as spans."""

    spans: tuple[tuple[int, int], ...]  # Inclusive, sorted, and not touching.

    @classmethod
    def of(cls, spans: Iterable[tuple[int, int]]) -> Ranges:
        """Return the union of these spans, which may overlap and be in any order."""
        merged: list[tuple[int, int]] = []
        for begin, end in sorted(spans):
            if merged and begin <= merged[-1][1] + 1:
                merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
            else:
                merged.append((begin, end))
        return cls(tuple(merged))

    def __add__(self, other: Ranges) -> Ranges:
        return Ranges.of(self.spans + other.spans)

    def __sub__(self, other: Ranges) -> Ranges:
        left, cuts, first = [], other.spans, 0
        for begin, end in self.spans:
            while first < len(cuts) and cuts[first][0] <= end:
                cut_begin, cut_end = cuts[first]
                if cut_begin > begin:
                    left.append((begin, cut_begin - 1))
                begin = max(begin, cut_end + 1)
                if cut_end > end:
                    break
                first += 1
            if begin <= end:
                left.append((begin, end))
        return Ranges(tuple(left))

    def __ge__(self, other: Ranges) -> bool:
        return self.spans == other.spans or not other - self

    def __contains__(self, number: int) -> bool:
        return any(begin <= number <= end for begin, end in self.spans)

    def __bool__(self) -> bool:
        return bool(self.spans)

    def __str__(self) -> str:
        return "[" + ", ".join(f"{begin}-{end}" for begin, end in self.spans) + "]"

    def count(self) -> int:
        return sum([end - begin + 1 for begin, end in self.spans])


@dataclass(frozen=True, slots=True)
class Items:
    """An immutable set of strings: the amount of a SET resource."""

    members: frozenset[str]

    def __add__(self, other: Items) -> Items:
        return Items(self.members | other.members)

    def __sub__(self, other: Items) -> Items:
        return Items(self.members - other.members)

    def __ge__(self, other: Items) -> bool:
        return self.members >= other.members

    def __bool__(self) -> bool:
        return bool(self.members)

    def __str__(self) -> str:
        return "{" + ", ".join(sorted(self.members)) + "}"

    def count(self) -> int:
        return len(self.members)
