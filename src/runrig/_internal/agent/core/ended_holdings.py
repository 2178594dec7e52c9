"""What ended a short while ago, for a master that crashes before it has stored the usage."""

import math
from collections import deque
from collections.abc import Iterator

from runrig._internal.net.link.holdings import Holding

_KEPT_SECONDS = 30.0  # A master takes about one.
_MOST_KEPT = 10_000


class EndedHoldings:
    """The holdings of executors that have exited, and of frameworks' tasks that are complete."""

    def __init__(self) -> None:
        self._kept: deque[tuple[float, Holding]] = deque(maxlen=_MOST_KEPT)  # With when it came.
        self.registered_at = -math.inf

    def __iter__(self) -> Iterator[Holding]:
        return (holding for _, holding in self._kept)

    def add(self, holding: Holding, now: float, *, is_registered: bool) -> None:
        """Keep a holding, and drop those that the present master has long known of."""
        kept = self._kept
        if is_registered:
            while kept and max(kept[0][0], self.registered_at) < now - _KEPT_SECONDS:
                kept.popleft()
        kept.append((now, holding))
