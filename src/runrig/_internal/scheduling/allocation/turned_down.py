"""A short memory of the amounts that a framework role did not want."""

import itertools

from runrig._internal.resources import Quantities
from runrig._internal.resources.quantities import covers

_REMEMBERED = 8


class TurnedDown:
    """The largest few amounts. Framework roles that have turned down the same have equal
    memories."""

    __slots__ = ("_amounts", "key")

    def __init__(self, amounts: list[Quantities]) -> None:
        self._amounts = amounts
        self.key = frozenset(frozenset(amount.items()) for amount in amounts)

    def __bool__(self) -> bool:
        return bool(self._amounts)

    def includes(self, scalars: Quantities) -> bool:
        for amount in self._amounts:  # noqa: SIM110 (hot; a generator takes twice as long)
            if covers(amount, scalars):
                return True
        return False

    def plus(self, scalars: Quantities) -> "TurnedDown":
        if self.includes(scalars):
            return self
        kept = [amount for amount in self._amounts if not covers(scalars, amount)]
        if len(kept) < _REMEMBERED:
            return TurnedDown([*kept, scalars])
        # Forgetting one would leave a decliner eager for it for ever, so the most alike merge.
        pair = min(itertools.combinations([*kept, scalars], 2), key=lambda two: _distance(*two))
        others = [amount for amount in (*kept, scalars) if amount not in pair]
        merged = {name: max(amount.get(name, 0) for amount in pair) for name in pair[0] | pair[1]}
        return TurnedDown(others).plus(merged)


def _distance(one: Quantities, other: Quantities) -> float:
    pairs = [(one.get(name, 0), other.get(name, 0)) for name in one | other]
    return sum(1 - min(pair) / max(pair) for pair in pairs)


NOTHING_TURNED_DOWN = TurnedDown([])
