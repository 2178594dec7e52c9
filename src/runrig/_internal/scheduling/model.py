"""The records of scheduling, which all refer to each other.

A `FrameworkRole` is one framework in one of its roles. It may state its `Demand`, a list of
`ResourceRequest`s, each for a count of *units* with the same `Requirements`. A unit is the room for
one task. An `AgentLedger` says where one agent's resources are. Three records tie the two together:

- an `Offer` of some of the agent's resources, which may serve units of requests;
- a `Filter`, by which the framework asks not to be offered them again for a while;
- an `Earmark`, which keeps room for a request until enough of it is free.

The links run both ways, and each has one writer: `ledger.Ledger` for offers and allocations,
`offers.filters.Filters` for filters, and `earmarks.Earmarks` for earmarks. A dict whose values are
None is a set that keeps its order, so that the same events always give the same decisions.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace

from runrig._internal.base.backoff import backoff_delay
from runrig._internal.resources import (
    NOTHING,
    Quantities,
    ResourceKind,
    Resources,
    fitting,
    gpus,
    quantities,
)
from runrig._internal.resources.constraints import Constraints
from runrig._internal.resources.gpus import GpuKind, beside_margin
from runrig._internal.resources.quantities import covers
from runrig._internal.scheduling.roles import Node, Role, UserNode
from runrig._internal.scheduling.waivers import Waiver
from runrig.wire import mesos

FIRST_BACKOFF_SECONDS = 5.0
LONGEST_BACKOFF_SECONDS = 300.0
NEVER_CHECKED = (-1, False)  # For `ResourceRequest.feasibility`.
_DECLINES_REMEMBERED = 8


class AgentLedger:
    """One agent's page of the ledger.

    `total` is `available`, the offers, `allocated`, `withheld` and `shared` together. A shared
    volume always stays in `shared`, and offers and tasks hold copies of it. What is withheld is
    free, but may not be offered yet.
    """

    __slots__ = (
        "allocated",
        "available",
        "earmarks",
        "gpu_models",
        "has_gpus",
        "id",
        "info",
        "last_offer_was_idle",
        "next_idle_offer_at",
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
        self.gpu_models = gpus.models_of(info)  # It may change only while nothing is held here.
        self.total = self.available = self.withheld = self.shared = NOTHING
        self.has_gpus = False  # In its total.
        self.offers: dict[Offer, None] = {}
        self.allocated: dict[FrameworkRole, Resources] = {}
        self.earmarks: dict[Earmark, None] = {}
        self.open = False  # Whether its resources may be offered.
        self.takes_jobs = True  # Whether they may be offered to the job queue too.
        # These ration its offers to idle frameworks, which `offers.selector` explains.
        self.next_idle_offer_at = -math.inf
        self.last_offer_was_idle = False

    @property
    def free(self) -> Resources:
        """What an offer could be made of: all that is available, and the shared volumes."""
        return self.available if self.shared is NOTHING else self.available + self.shared

    def counted(self, resources: Resources) -> Quantities:
        """Return what some of its resources count as in limits, budgets and usage."""
        scalars = resources.scalars
        return gpus.with_models(scalars, self.gpu_models) if self.gpu_models else scalars

    def of_models(self, resources: Resources) -> Quantities:
        """Return just the part of `counted` that is named `gpus:MODEL`."""
        count = resources.scalars.get("gpus")
        return dict.fromkeys(map(gpus.name_of, self.gpu_models), count) if count else {}


@dataclass(frozen=True, slots=True)
class Preferences:
    """What a framework has said about the offers that it can use in a role."""

    gpus: bool = False
    shared_volumes: bool = False
    refined_reservations: bool = False
    other_regions: bool = False
    demand_driven: bool = False  # It is offered what it requests, and not all that it may have.
    runs_jobs: bool = False  # It is the job queue.
    constraints: Constraints | None = None
    minimum: tuple[Quantities, ...] | None = None  # Replaces the master's minimum offer size.


class FrameworkRole(Node):
    """A framework in one of its roles. It is what receives offers, and a leaf of the role tree."""

    __slots__ = (
        "admitted",
        "allocated_on",
        "allocated_sums",
        "declined",
        "demand",
        "filters",
        "framework_id",
        "hoarding",
        "offered_sums",
        "offers",
        "owner",
        "preferences",
        "role",
        "subscribed",
        "suppressed",
    )

    def __init__(self, framework_id: str, user: UserNode, serial: int) -> None:
        super().__init__(user, serial)
        self.framework_id = framework_id
        # The `offered` and the `allocated` of each node in its chain.
        self.offered_sums = tuple(node.offered for node in self.chain)
        self.allocated_sums = tuple(node.allocated for node in self.chain)
        self.owner = user.name  # Its user. The job queue has none, since it works for many.
        self.role: Role = user.role
        self.preferences = Preferences()
        self.subscribed = False  # Otherwise it lasts only as long as its tasks do.
        self.suppressed = True
        self.admitted = True  # Otherwise the role is closed to its owner: it counts as suppressed.
        self.demand = Demand()
        self.declined = NOTHING_DECLINED
        self.hoarding = False  # It lost an offer by not answering, and has answered none since.
        self.filters: dict[AgentLedger, list[Filter]] = {}
        self.offers: dict[Offer, None] = {}  # Oldest first.
        self.allocated_on: dict[AgentLedger, Resources] = {}

    def may_use(self, kind: ResourceKind) -> bool:
        """Return whether `kind` is open to its role, and it has the capabilities for it."""
        return not kind.role or (
            fitting.is_open_to(self.role.name, kind)
            and (self.preferences.shared_volumes or not kind.shared)
            and (self.preferences.refined_reservations or len(kind.reservations) == 1)
        )


@dataclass(eq=False, slots=True)
class Offer:
    """An outstanding offer of some of one agent's resources."""

    id: str
    framework_role: FrameworkRole
    agent: AgentLedger
    resources: Resources
    made_at: float
    units: Mapping[ResourceRequest, int] = field(default_factory=dict)  # Those that it serves.
    earmarked: bool = False  # It delivers an earmark.
    claimed: bool = False  # That earmark is a claim.

    @property
    def displacer(self) -> str | None:
        """The user who has given up work of their own for the earmark that it delivers, if any."""
        return next((request.user for request in self.units if request.displaces), None)


@dataclass(eq=False, slots=True)
class Filter:
    """A refusal that blocks any offer which it contains in full. Filters are never added up."""

    framework_role: FrameworkRole
    agent: AgentLedger
    resources: Resources
    until: float


@dataclass(eq=False, slots=True)
class Earmark:
    """Room that is kept for one request until enough of it is free. See `earmarks`."""

    request: ResourceRequest
    is_claim: bool  # Tasks may be preempted for it. Otherwise it only waits for them to end.
    units: dict[AgentLedger, int] = field(default_factory=dict)
    count: int = 0  # The sum of `units`.
    margin_waived: Container[AgentLedger] = ()  # Where it may take the margin of free GPUs.

    def units_in(self, free: Resources, agent: AgentLedger) -> int:
        """Return how many of its request's units fit in these resources of the agent."""
        return self.request.units_in(free, agent in self.margin_waived)

    def part_for(self, free: Resources, agent: AgentLedger, units: int) -> Resources:
        """Return the part of them that so many units take."""
        return self.request.part_for(free, units, agent in self.margin_waived)


@dataclass(frozen=True, slots=True)
class Requirements:
    """The size of one unit of a request, and where it may go."""

    resources: Resources
    gang: bool = False  # All units are offered together, or none is.
    distinct_agents: bool = False
    agent_id: str | None = None
    constraints: Constraints | None = None
    priority: int = 0  # An operator's, which ranks it across the role.
    avoided: frozenset[str] = frozenset()  # The ids of agents.
    user: str = ""  # Whose work it is.
    own_priority: int = 0  # Its user's, which ranks it only among their own work.
    gpu_kind: GpuKind | None = None
    gpu_margin: bool = False  # It leaves each free GPU its margin, which `resources.gpus` explains.

    def selects(self, agent: AgentLedger) -> bool:
        """Return whether the agent's id and attributes are acceptable, whatever its size."""
        if (self.agent_id is not None and self.agent_id != agent.id) or agent.id in self.avoided:
            return False
        if self.gpu_kind and not self.gpu_kind.allows(agent.info):
            return False
        return not self.constraints or self.constraints.allow(agent.info)


@dataclass(slots=True)
class EarmarkBackoff:
    """The wait for another earmark, after a request has left the offer of one unused."""

    lapsed: bool = False  # The next preemption round turns this into a time.
    lapses: int = 0  # In a row.
    until: float = -math.inf

    def start_if_lapsed(self, now: float) -> None:
        if self.lapsed:
            self.lapsed = False
            self.lapses += 1
            delay = backoff_delay(self.lapses, FIRST_BACKOFF_SECONDS, LONGEST_BACKOFF_SECONDS)
            self.until = now + delay

    def reset(self) -> None:
        self.lapsed, self.lapses, self.until = False, 0, -math.inf


@dataclass(eq=False, slots=True)
class ResourceRequest:
    """A request for `count` more units. Some of them may be offered or earmarked already."""

    framework_role: FrameworkRole
    need: Requirements
    count: int
    made_at: float
    waiting_since: float  # When it last found room.
    backoff: EarmarkBackoff = field(default_factory=EarmarkBackoff)
    implicit: bool = False  # It stands for the guarantee of a framework that states no demand.
    offered: int = 0
    earmark: Earmark | None = None
    waiver: Waiver = field(default_factory=Waiver)  # Of its earmark against starvation.
    displaces: bool = False  # Its latest claim preempts less urgent work of its own user.
    # Only with distinct agents: where a unit is offered, and where one was launched.
    offered_on: set[AgentLedger] = field(default_factory=set)
    launched_on: set[AgentLedger] = field(default_factory=set)
    # The rest saves work.
    no_room_at: int = -1  # `DirtyAgents.version` when the gang last failed to fit.
    feasibility: tuple[int, bool] = NEVER_CHECKED  # `Ledger.layout_version`, and if it could fit.
    need_index: int = 0  # Equal for the requests of one demand that differ only in count or user.

    @property
    def user(self) -> str:
        """Whose work it is for: the owner of a job, or of the framework."""
        return self.need.user or self.framework_role.owner

    @property
    def unserved(self) -> int:
        """The units that are neither offered nor earmarked."""
        return max(0, self.count - self.offered - (self.earmark.count if self.earmark else 0))

    def units_in(self, free: Resources, takes_margin: bool = False) -> int:
        """Return how many units fit in these resources of one agent."""
        if self.need.gpu_margin and "gpus" in free.scalars and not takes_margin:
            free = beside_margin(free)
        units = fitting.units_in(free, self.need.resources, self.framework_role.may_use)
        return 1 if units and self.need.distinct_agents else units

    def part_for(self, free: Resources, units: int, takes_margin: bool = False) -> Resources:
        """Return the part of `free` that so many units take, or as much of it as is there."""
        if self.need.gpu_margin and "gpus" in free.scalars and not takes_margin:
            free = beside_margin(free)
        return fitting.part_for(free, self.need.resources, self.framework_role.may_use, units)

    def allows(self, agent: AgentLedger) -> bool:
        """Return whether the request's own conditions let a further unit go there."""
        if self.need.distinct_agents and (
            agent in self.offered_on
            or (agent in self.launched_on and agent in self.framework_role.allocated_on)
        ):
            return False
        return self.need.selects(agent)


class Demand:
    """All that a framework has said it still needs in one role."""

    __slots__ = ("_waiting", "backoff", "least", "requests", "stated")

    def __init__(self) -> None:
        self.requests: list[ResourceRequest] = []
        self.least: Quantities = {}  # No request needs less.
        self.stated = False  # Whether the framework has ever sent REQUEST.
        self.backoff = EarmarkBackoff()  # That of its implicit requests.
        self._waiting: list[ResourceRequest] | None = None

    def restate(
        self, framework_role: FrameworkRole, wanted: Iterable[tuple[Requirements, int]], now: float
    ) -> list[ResourceRequest]:
        """Replace the requests, and return those that are gone.

        A request that is stated again keeps its age and its earmark.
        """
        earlier: dict[tuple[Requirements, int], deque[ResourceRequest]] = {}
        for request in self.requests:
            earlier.setdefault(_identity(request.need, request.count), deque()).append(request)
        self.requests = []
        first_index: dict[Requirements, int] = {}
        for index, (need, count) in enumerate(wanted):
            if same := earlier.get(_identity(need, count)):
                request = same.popleft()
                request.count = count
            else:
                request = ResourceRequest(framework_role, need, count, now, now)
            # With distinct agents, each request has agents of its own that it may not use again.
            request.need_index = index
            if not need.distinct_agents:
                user = self.requests[0].need.user if self.requests else need.user
                alike = need if need.user == user else replace(need, user=user)
                request.need_index = first_index.setdefault(alike, index)
            self.requests.append(request)
        sizes = [request.need.resources.scalars for request in self.requests]
        self.least = functools.reduce(quantities.common, sizes) if sizes else {}
        self.stated = True
        self.changed()
        return [request for left in earlier.values() for request in left]

    def changed(self) -> None:
        """Note that the unserved count of some request has changed."""
        self._waiting = None

    def has_unserved(self) -> bool:
        return any(request.unserved for request in reversed(self.requests))

    def waiting(self) -> list[ResourceRequest]:
        """Return the unserved requests by falling priority, with only the first of those alike.

        Those of different users are alike unless a limit or a budget could tell them apart.
        """
        if self._waiting is None:
            first: dict[tuple[int, int, str], ResourceRequest] = {}
            by_user = bool(self.requests) and self.requests[0].framework_role.role.bounds_users
            for request in self.requests:
                if count := request.unserved:
                    gang_size = count if request.need.gang else 0
                    user = request.user if by_user else ""
                    first.setdefault((request.need_index, gang_size, user), request)
            self._waiting = sorted(first.values(), key=_serving_order)
        return self._waiting


def _serving_order(request: ResourceRequest) -> tuple[int, int]:
    """Return the key that sorts one framework's requests, the most urgent first.

    The job queue's belong to many users, and it states each user's in their own order already.
    """
    need = request.need
    return -need.priority, -need.own_priority if request.framework_role.owner else 0


def _identity(need: Requirements, count: int) -> tuple[Requirements, int]:
    """Return what makes a restated request the same one. Only a gang's count is part of that."""
    return need, count if need.gang else 0


class DeclineHistory:
    """The largest few amounts that a framework has declined in a role. It is immutable.

    Histories of the same amounts have the same `key`.
    """

    __slots__ = ("_amounts", "key")

    def __init__(self, amounts: list[Quantities]) -> None:
        self._amounts = amounts
        self.key = frozenset(frozenset(amount.items()) for amount in amounts)

    def __bool__(self) -> bool:
        return bool(self._amounts)

    def includes(self, scalars: Quantities) -> bool:
        """Return whether as much or more has been declined."""
        for amount in self._amounts:  # noqa: SIM110 (hot; a generator takes twice as long)
            if covers(amount, scalars):
                return True
        return False

    def plus(self, scalars: Quantities) -> DeclineHistory:
        """Return the history once `scalars` has been declined too."""
        if self.includes(scalars):
            return self
        amounts = [amount for amount in self._amounts if not covers(scalars, amount)] + [scalars]
        if len(amounts) <= _DECLINES_REMEMBERED:
            return DeclineHistory(amounts)
        # Forgetting one would leave the framework eager for it for ever, so the most alike merge.
        pair = min(itertools.combinations(amounts, 2), key=lambda two: _distance(*two))
        others = [amount for amount in amounts if amount not in pair]
        merged = {name: max(amount.get(name, 0) for amount in pair) for name in pair[0] | pair[1]}
        return DeclineHistory(others).plus(merged)


def _distance(one: Quantities, other: Quantities) -> float:
    """Return how unlike two amounts are: from 0 to 1 for each resource, added up."""
    pairs = [(one.get(name, 0), other.get(name, 0)) for name in one | other]
    return sum(1 - min(pair) / max(pair) for pair in pairs)


NOTHING_DECLINED = DeclineHistory([])
