"""When room that is held for large work is given up to the children of running tasks.

A *parent* is a running task that has submitted jobs, and it may be waiting for them. If the large
work cannot start until the parent ends, then to keep those jobs out of its room is a deadlock. So
the hold is waived for them: the queue's backfill reservation and the master's earmark alike.

That alone would let a job that submits its successor keep the room for ever. So it applies at once
only to parents that were there before the hold. For later ones a child must first have waited a
while, which is longer each time. A parent that really waits outlasts that, and a chain runs out.
"""

import math
from typing import NamedTuple

from runrig._internal.base.backoff import backoff_delay
from runrig._internal.resources import Resources

_FIRST_WAIT_SECONDS, _WAIT_FACTOR, _LONGEST_WAIT_SECONDS = 5.0, 4, 365 * 86400.0


class Waiver(NamedTuple):
    """Which parents a hold has been waived for. A renewal covers all that have started by then.

    `held_since` is when the present hold began. Renewals from before that no longer count.
    """

    renewed_at: float = -math.inf
    times: int = 0

    def covers(self, started_at: float, held_since: float) -> bool:
        """Return whether it is waived for a parent that started at that time."""
        return started_at <= max(held_since, self.renewed_at)

    def renewals(self, held_since: float) -> int:
        return self.times if self.renewed_at >= held_since else 0

    def renewable_at(self, child_waits_since: float, held_since: float) -> float:
        """Return when a child will have waited long enough for a renewal."""
        number = self.renewals(held_since) + 1
        wait = backoff_delay(number, _FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS, _WAIT_FACTOR)
        return max(child_waits_since, held_since) + wait

    def renewed(self, now: float, held_since: float) -> "Waiver":
        return Waiver(now, self.renewals(held_since) + 1)


class Parent(NamedTuple):
    """A parent whose children wait for room, as the allocator knows it."""

    task_id: str
    resources: Resources
    started_at: float
    waits_since: float
