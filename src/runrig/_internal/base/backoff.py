"""Exponential back-off: how long to wait before the next try.

It reads no clock and no random source, so cores can use it, and imports nothing, so the supervisor
can. A caller that needs jitter scales the delay itself.
"""

_MOST_STEPS = 200  # Far past any ceiling. A float's power overflows without a bound.


def backoff_delay(failures: int, first: float, longest: float, factor: float = 2.0) -> float:
    """Return the seconds to wait after this many failures in a row, counted from 1."""
    return min(first * factor ** min(failures - 1, _MOST_STEPS), longest)


class Backoff:
    """Counts failures in a row, and gives a longer delay for each, up to `longest` seconds."""

    __slots__ = ("factor", "failures", "first", "longest")

    def __init__(self, first: float, longest: float, factor: float = 2.0) -> None:
        self.first, self.longest, self.factor = first, longest, factor
        self.failures = 0

    @property
    def delay(self) -> float:
        """The seconds that `next_delay` will return."""
        return backoff_delay(self.failures + 1, self.first, self.longest, self.factor)

    def next_delay(self) -> float:
        """Count a failure, and return the seconds to wait after it."""
        delay = self.delay
        self.failures += 1
        return delay

    def reset(self) -> None:
        self.failures = 0
