"""What a framework role has said that it still needs."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from runrig._internal.resources import Quantities, Resources, quantities
from runrig._internal.scheduling.allocation.constraints import Constraints

if TYPE_CHECKING:
    from runrig._internal.scheduling.allocation.earmarks import Earmark
    from runrig._internal.scheduling.allocation.framework_role import FrameworkRole
    from runrig._internal.scheduling.allocation.ledger import AgentLedger

FIRST_BACKOFF_SECONDS = 5.0
LONGEST_BACKOFF_SECONDS = 300.0
NEVER_CHECKED = (-1, False)


@dataclass(frozen=True, slots=True)
class Need:
    """One unit of a request, and where it may go."""

    resources: Resources
    gang: bool = False
    distinct_agents: bool = False
    agent_id: str | None = None
    constraints: Constraints | None = None
    priority: int = 0
    avoided: frozenset[str] = frozenset()  # The ids of agents.


@dataclass(slots=True)
class Backoff:
    """How long a request that let an earmark go must wait for another."""

    lapsed: bool = False  # The next round turns this into a time.
    seconds: float = 0.0
    until: float = -math.inf

    def start_if_lapsed(self, now: float) -> None:
        if self.lapsed:
            self.seconds = min(2 * self.seconds or FIRST_BACKOFF_SECONDS, LONGEST_BACKOFF_SECONDS)
            self.lapsed, self.until = False, now + self.seconds

    def reset(self) -> None:
        self.lapsed, self.seconds, self.until = False, 0.0, -math.inf


@dataclass(eq=False, slots=True)
class Request:
    """`count` units are still to be launched. Some may be offered or earmarked already."""

    framework_role: FrameworkRole
    need: Need
    count: int
    made_at: float
    waiting_since: float  # When it last found room.
    backoff: Backoff = field(default_factory=Backoff)
    implied: bool = False  # It stands for the guarantee of a framework that states no demand.
    offered: int = 0
    earmark: Earmark | None = None
    # Only with distinct agents: where a unit is offered, and where one was launched.
    offered_on: set[AgentLedger] = field(default_factory=set)
    launched_on: set[AgentLedger] = field(default_factory=set)
    no_room_at: int = -1  # The agenda's version when the gang last failed to fit.
    possible_at: tuple[int, bool] = NEVER_CHECKED  # The ledger's layout, and whether it could fit.
    peer: int = 0  # Equal for those of a framework role's requests that differ only in their count.

    @property
    def unserved(self) -> int:
        return max(0, self.count - self.offered - (self.earmark.count if self.earmark else 0))


class Demand:
    __slots__ = ("_waiting", "backoff", "least", "requests", "stated")

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.least: Quantities = {}  # No request needs less.
        self.stated = False  # Whether the framework has ever sent REQUEST.
        self.backoff = Backoff()  # That of its implied requests.
        self._waiting: list[Request] | None = None

    def restate(
        self, framework_role: FrameworkRole, wanted: Iterable[tuple[Need, int]], now: float
    ) -> list[Request]:
        """A request that is stated again keeps its age and its earmark. Return those that went."""
        earlier: dict[tuple[Need, int], deque[Request]] = {}
        for request in self.requests:
            earlier.setdefault(_likeness(request.need, request.count), deque()).append(request)
        self.requests = []
        peers: dict[Need, int] = {}
        for index, (need, count) in enumerate(wanted):
            same = earlier.get(_likeness(need, count))
            request = same.popleft() if same else Request(framework_role, need, count, now, now)
            request.count = count
            request.peer = index if need.distinct_agents else peers.setdefault(need, index)
            self.requests.append(request)
        sizes = [request.need.resources.scalars for request in self.requests]
        self.least = functools.reduce(quantities.common, sizes) if sizes else {}
        self.stated = True
        self.changed()
        return [request for left in earlier.values() for request in left]

    def changed(self) -> None:
        self._waiting = None

    def has_unserved(self) -> bool:
        return any(request.unserved for request in reversed(self.requests))

    def waiting(self) -> list[Request]:
        """Unserved requests by falling priority, less any that fits only if an earlier one does."""
        if self._waiting is None:
            first: dict[tuple[int, int], Request] = {}
            for request in self.requests:
                if count := request.unserved:
                    first.setdefault((request.peer, count if request.need.gang else 0), request)
            self._waiting = sorted(first.values(), key=lambda request: -request.need.priority)
        return self._waiting


def _likeness(need: Need, count: int) -> tuple[Need, int]:
    return need, count if need.gang else 0
