"""`Resources`: an immutable value with exact arithmetic.

It maps each `ResourceKind` to an amount. Since it never changes, its hash and totals are worked out
once, and equal values share their parsed and wire forms. Most resources are `plain`, with no
reservation, and hot paths have a short cut for that.

A shared volume's amount is its size times the number of copies, one for each holder. Its totals
count it once.
"""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterable, Iterator
from typing import Any

from runrig._internal.resources.amounts import Ranges, ResourceError, scalar_text
from runrig._internal.resources.kind import ResourceKind
from runrig._internal.resources.quantities import Quantities


class Resources:
    """An amount for each kind of resource. No amount is empty."""

    __slots__ = ("_amounts", "_hash", "_quantities", "_scalars", "plain")

    def __init__(self, amounts: dict[ResourceKind, Any], known_plain: bool = False) -> None:
        self._amounts = amounts
        self._hash: int | None = None
        self.plain = True  # Nothing is reserved, which also rules out volumes.
        if not known_plain:
            for kind in amounts:
                if kind.role:
                    self.plain = False
        self._quantities: Quantities | None = None
        self._scalars: Quantities = _NO_QUANTITIES

    @classmethod
    def sum(cls, parts: Iterable[Resources]) -> Resources:
        amounts: dict[ResourceKind, Any] = {}
        spans: dict[
            ResourceKind, list[tuple[int, int]]
        ] = {}  # Merging these one by one is quadratic.
        for part in parts:
            for kind, amount in part._amounts.items():
                if kind not in amounts:
                    amounts[kind] = amount
                elif kind.type == "RANGES":
                    spans.setdefault(kind, []).extend(amount.spans)
                else:
                    amounts[kind] += amount
        for kind, more in spans.items():
            amounts[kind] += Ranges.of(more)
        return cls(amounts)

    def __add__(self, other: Resources) -> Resources:
        if not self._amounts:
            return other
        if not other._amounts:
            return self
        amounts = self._amounts.copy()
        for kind, amount in other._amounts.items():
            amounts[kind] = amounts[kind] + amount if kind in amounts else amount
        return Resources(amounts, self.plain and other.plain)

    def __sub__(self, other: Resources) -> Resources:
        """Return what is left. Raise `ResourceError` unless all of `other` is there."""
        if self is other:
            return NOTHING
        amounts = self._amounts.copy()
        for kind, amount in other._amounts.items():
            present = amounts.get(kind)
            if present is None or not present >= amount:
                raise ResourceError(f"{other.without(self)} is missing from {self}")
            if left := present - amount:
                amounts[kind] = left
            else:
                del amounts[kind]
        return Resources(amounts, self.plain) if amounts else NOTHING

    def without(self, other: Resources) -> Resources:
        """Return what is left after subtracting as much of `other` as is there."""
        amounts = {}
        for kind, amount in self._amounts.items():
            if (taken := other._amounts.get(kind)) is None:
                amounts[kind] = amount
            elif not taken >= amount:
                amounts[kind] = amount - taken
        return Resources(amounts)

    def contains(self, other: Resources) -> bool:
        amounts = self._amounts
        for kind, amount in other._amounts.items():
            if kind not in amounts or not amounts[kind] >= amount:
                return False
        return True

    def where(self, test: Callable[[ResourceKind], object]) -> Resources:
        """Return the part whose kinds pass the test."""
        amounts = {kind: amount for kind, amount in self._amounts.items() if test(kind)}
        return self if len(amounts) == len(self._amounts) else Resources(amounts)

    def as_in(self, pool: Resources) -> Resources:
        """Return the same resources, described as `pool` describes them.

        Kinds with one `identity` can differ, as in where a volume is mounted.
        """
        if self._amounts.keys() <= pool._amounts.keys():
            return self
        described = {kind.identity(): kind for kind in pool._amounts}
        return Resources.sum(
            Resources(
                {kind if kind in pool._amounts else described.get(kind.identity(), kind): amount}
            )
            for kind, amount in self._amounts.items()
        )

    def amount(self, scalar: ResourceKind) -> int:
        """Return how much there is of exactly this kind, in thousandths."""
        amount: int = self._amounts.get(scalar, 0)
        return amount

    def items(self) -> ItemsView[ResourceKind, Any]:
        return self._amounts.items()

    @property
    def quantities(self) -> Quantities:
        """The totals by name, which must not be changed. Ranges and sets count their members."""
        return self._summarise() if self._quantities is None else self._quantities

    @property
    def scalars(self) -> Quantities:
        """The totals of the scalars by name, which must not be changed."""
        if self._quantities is None:
            self._summarise()
        return self._scalars

    def _summarise(self) -> Quantities:
        """Work out and keep `quantities` and `scalars`, and return the first."""
        scalars: Quantities = {}
        counted: Quantities = {}
        for kind, amount in self._amounts.items():
            if kind.type == "SCALAR":
                # Several holders of one shared volume hold no more than one does.
                size = kind.size if kind.shared else amount
                scalars[kind.name] = scalars.get(kind.name, 0) + size
            else:
                counted[kind.name] = counted.get(kind.name, 0) + 1000 * amount.count()
        self._scalars = scalars
        self._quantities = scalars | counted if counted else scalars
        return self._quantities

    def __iter__(self) -> Iterator[ResourceKind]:
        return iter(self._amounts)

    def __bool__(self) -> bool:
        return bool(self._amounts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Resources) and self._amounts == other._amounts

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self._amounts.items()))
        return self._hash

    def __repr__(self) -> str:
        parts = [
            f"{kind}:{scalar_text(amount) if kind.type == 'SCALAR' else amount}"
            for kind, amount in self._amounts.items()
        ]
        return ";".join(parts) or "nothing"


_NO_QUANTITIES: Quantities = {}
NOTHING = Resources({})


def unshared(resources: Resources) -> Resources:
    """Return all but the shared volumes."""
    return resources if resources.plain else resources.where(lambda kind: not kind.shared)


def pooled(one: Resources, other: Resources) -> Resources:
    """Return two offers' resources as one, in which a shared volume appears once."""
    if not other.plain:
        other = other.where(lambda kind: not (kind.shared and kind in one))
    return one + other


def unreserved(resources: Resources) -> Resources:
    """Return the part that is reserved for no role."""
    return resources if resources.plain else resources.where(lambda kind: not kind.role)
