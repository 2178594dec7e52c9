"""What a framework role has said that it still needs."""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from runrig._internal.resources import NOTHING, Quantities, Resources, quantities
from runrig._internal.resources.constraints import Constraints
from runrig._internal.resources.quantities import covers
from runrig._internal.scheduling.roles import Node, Role
from runrig.wire import mesos

if TYPE_CHECKING:
    from runrig._internal.scheduling.earmarks import Earmark

FIRST_BACKOFF_SECONDS = 5.0
LONGEST_BACKOFF_SECONDS = 300.0
NEVER_CHECKED = (-1, False)


@dataclass(frozen=True, slots=True)
class Requirements:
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
class ResourceRequest:
    """`count` units are still to be launched. Some may be offered or earmarked already."""

    framework_role: FrameworkRole
    need: Requirements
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
        self.requests: list[ResourceRequest] = []
        self.least: Quantities = {}  # No request needs less.
        self.stated = False  # Whether the framework has ever sent REQUEST.
        self.backoff = Backoff()  # That of its implied requests.
        self._waiting: list[ResourceRequest] | None = None

    def restate(
        self, framework_role: FrameworkRole, wanted: Iterable[tuple[Requirements, int]], now: float
    ) -> list[ResourceRequest]:
        """A request that is stated again keeps its age and its earmark. Return those that went."""
        earlier: dict[tuple[Requirements, int], deque[ResourceRequest]] = {}
        for request in self.requests:
            earlier.setdefault(_likeness(request.need, request.count), deque()).append(request)
        self.requests = []
        peers: dict[Requirements, int] = {}
        for index, (need, count) in enumerate(wanted):
            same = earlier.get(_likeness(need, count))
            request = (
                same.popleft() if same else ResourceRequest(framework_role, need, count, now, now)
            )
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

    def waiting(self) -> list[ResourceRequest]:
        """Unserved requests by falling priority, less any that fits only if an earlier one does."""
        if self._waiting is None:
            first: dict[tuple[int, int], ResourceRequest] = {}
            for request in self.requests:
                if count := request.unserved:
                    first.setdefault((request.peer, count if request.need.gang else 0), request)
            self._waiting = sorted(first.values(), key=lambda request: -request.need.priority)
        return self._waiting


def _likeness(need: Requirements, count: int) -> tuple[Requirements, int]:
    return need, count if need.gang else 0


class AgentLedger:
    """`total` is `available`, the offers, `allocated`, `withheld` and `shared` together.

    A shared volume always stays in `shared`. Offers and tasks hold copies of it.
    """

    __slots__ = (
        "allocated",
        "available",
        "earmarks",
        "id",
        "idle_turn_at",
        "info",
        "last_offer_was_idle",
        "offers",
        "open",
        "shared",
        "takes_jobs",
        "total",
        "withheld",
    )

    def __init__(self, agent_id: str, info: mesos.AgentInfo) -> None:
        self.id = agent_id
        self.info = info
        self.total = self.available = self.withheld = self.shared = NOTHING
        self.offers: dict[Offer, None] = {}
        self.allocated: dict[FrameworkRole, Resources] = {}
        self.earmarks: dict[Earmark, None] = {}
        self.open = False  # Whether its resources may be offered.
        self.takes_jobs = True  # Whether they may be offered to the job queue too.
        self.idle_turn_at = -math.inf
        self.last_offer_was_idle = False


@dataclass(eq=False, slots=True)
class Offer:
    id: str
    framework_role: FrameworkRole
    agent: AgentLedger
    resources: Resources
    made_at: float
    units: Mapping[ResourceRequest, int] = field(
        default_factory=dict
    )  # The requests that it serves.
    earmarked: bool = False


@dataclass(eq=False, slots=True)
class Filter:
    """It withholds an offer that it contains in full. Filters are never added up."""

    framework_role: FrameworkRole
    agent: AgentLedger
    resources: Resources
    until: float


_REMEMBERED = 8


class DeclineHistory:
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

    def plus(self, scalars: Quantities) -> DeclineHistory:
        if self.includes(scalars):
            return self
        kept = [amount for amount in self._amounts if not covers(scalars, amount)]
        if len(kept) < _REMEMBERED:
            return DeclineHistory([*kept, scalars])
        # Forgetting one would leave a decliner eager for it for ever, so the most alike merge.
        pair = min(itertools.combinations([*kept, scalars], 2), key=lambda two: _distance(*two))
        others = [amount for amount in (*kept, scalars) if amount not in pair]
        merged = {name: max(amount.get(name, 0) for amount in pair) for name in pair[0] | pair[1]}
        return DeclineHistory(others).plus(merged)


def _distance(one: Quantities, other: Quantities) -> float:
    pairs = [(one.get(name, 0), other.get(name, 0)) for name in one | other]
    return sum(1 - min(pair) / max(pair) for pair in pairs)


NOTHING_DECLINED = DeclineHistory([])


@dataclass(frozen=True, slots=True)
class Preferences:
    """What a framework has said about the offers that it can use in a role."""

    gpus: bool = False
    shared_volumes: bool = False
    refined_reservations: bool = False
    other_regions: bool = False
    demand_driven: bool = False
    runs_jobs: bool = False  # It is the job queue.
    constraints: Constraints | None = None
    minimum: tuple[Quantities, ...] | None = None  # Replaces the master's minimum offer size.


class FrameworkRole(Node):
    __slots__ = (
        "allocated_on",
        "declined",
        "demand",
        "filters",
        "framework_id",
        "hoarding",
        "offers",
        "preferences",
        "role",
        "subscribed",
        "suppressed",
    )

    def __init__(self, framework_id: str, role: Role, serial: int) -> None:
        super().__init__(role.frameworks, serial)
        self.framework_id = framework_id
        self.role = role
        self.preferences = Preferences()
        self.subscribed = False  # Otherwise it lasts only as long as its tasks do.
        self.suppressed = True
        self.demand = Demand()
        self.declined = NOTHING_DECLINED
        self.hoarding = False  # It let an offer lapse, and has answered none since.
        self.filters: dict[AgentLedger, list[Filter]] = {}
        self.offers: dict[Offer, None] = {}
        self.allocated_on: dict[AgentLedger, Resources] = {}
