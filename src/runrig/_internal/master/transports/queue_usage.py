"""What the job queue is told of usage, so that it can order a role's users by their past too.

Only users who compete matter, and only when the queue has something to decide. So their figures go
when a user joins them, and then just ahead of other messages, at most once a second. A quiet
cluster sends none.
"""

import math
from collections.abc import Iterable

from runrig._internal.queue.core.model.messages import UsageChanged, UserUsage
from runrig._internal.scheduling import fair_share
from runrig._internal.scheduling.ledger import Ledger
from runrig.wire import mesos

# The pause grows with the work, so that it costs alike for any number of users.
_PAUSE_SECONDS, _PAUSE_SECONDS_PER_USER = 1.0, 0.005


class UsageFeed:
    """The users of each role in which several have jobs waiting, and when they are next sent."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._rivals: dict[str, dict[str, None]] = {}  # By role.
        self._due_at = -math.inf

    def note_demand(self, requests: Iterable[mesos.Request]) -> None:
        """Learn who waits from the queue's requests. A newcomer's figures go with no pause."""
        waiting: dict[str, dict[str, None]] = {}
        for request in requests:
            waiting.setdefault(request.role or "*", {})[request.user or ""] = None
        rivals = {role: users for role, users in waiting.items() if len(users) > 1}
        if any(users.keys() - self._rivals.get(role, ()) for role, users in rivals.items()):
            self._due_at = -math.inf
        self._rivals = rivals

    def next_message(self, now: float, *, has_news: bool) -> UsageChanged | None:
        """Return the figures, if they are due. `has_news` is whether other messages wait."""
        if not self._rivals or now < self._due_at or not (has_news or self._due_at == -math.inf):
            return None
        count = sum(map(len, self._rivals.values()))
        self._due_at = now + max(_PAUSE_SECONDS, _PAUSE_SECONDS_PER_USER * count)
        return UsageChanged(
            {role: [self._usage(role, u) for u in users] for role, users in self._rivals.items()}
        )

    def _usage(self, role: str, user: str) -> UserUsage:
        pool = self._ledger.roles.pool_name(role)
        held = dict(self._ledger.usage.held(pool, user))
        return UserUsage(user, held, fair_share.past_as_held(self._ledger, pool, user))
