"""What ended a short while ago, for a master that crashes before it has stored the usage."""

import math
from collections import deque
from collections.abc import Iterator

from runrig._internal.net.link.held_spans import HeldSpan

_KEPT_SECONDS = 30.0  # A master takes about one.
_MOST_KEPT = 10_000


class EndedSpans:
    """The spans of executors that have exited, and of frameworks' tasks that are complete."""

    def __init__(self) -> None:
        self._kept: deque[tuple[float, HeldSpan]] = deque(maxlen=_MOST_KEPT)  # With when it came.
        self.registered_at = -math.inf

    def __iter__(self) -> Iterator[HeldSpan]:
        return (span for _, span in self._kept)

    def add(self, span: HeldSpan, now: float, *, is_registered: bool) -> None:
        """Keep a span, and drop those that the present master has long known of."""
        kept = self._kept
        if is_registered:
            while kept and max(kept[0][0], self.registered_at) < now - _KEPT_SECONDS:
                kept.popleft()
        kept.append((now, span))
