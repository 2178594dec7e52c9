"""Why a request is not being offered: the findings behind EXPLAIN and `runrig why`.

Each agent is counted under the first reason that applies to it. Reasons that waiting will not mend
come first: the agent is closed, unsuited or too small. Then `Eligibility` is asked, just as when
offers are made. If it finds no room, the rest says who has that room.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from runrig._internal.resources import NOTHING, Resources, pooled, quantities
from runrig._internal.scheduling import quota
from runrig._internal.scheduling.model import AgentLedger, FrameworkRole, ResourceRequest
from runrig._internal.scheduling.offers.eligibility import EARMARKED, NO_ROOM, UNSUITED, Obstacle
from runrig._internal.scheduling.offers.sorter import has_lower_share, precedence
from runrig._internal.scheduling.preemption.view import RoundView
from runrig.wire.master import ReasonType

_MOST_NAMED = 20  # Of those who stand in the way.

_Cause = tuple[Obstacle, Iterable[FrameworkRole]]  # An obstacle, and who is behind it.


@dataclass(slots=True)
class Finding:
    """What is known of one reason: on how many agents it applies, and who is in the way."""

    agents: int = 0
    roles: dict[str, None] = field(default_factory=dict)
    frameworks: dict[str, None] = field(default_factory=dict)  # Their ids.
    until: float | None = None  # When the first filter ends, or a budget's period turns.
    resource: str | None = None  # What the first limit or budget is of.
    largest: Resources = NOTHING  # For TOO_BIG: the total of the agent that comes nearest.


class Explanation:
    """Collects the findings for one request. Call `consider` for each agent, in slices if many."""

    def __init__(self, view: RoundView, request: ResourceRequest) -> None:
        self.findings: dict[ReasonType, Finding] = {}
        self._view = view
        self._request = request
        self._taker = request.framework_role
        self._eligibility = view.allocator.eligibility
        self._quota_obstacles: dict[tuple[str, ...], Obstacle | None] = {}  # By GPU models.
        self._gang_obstacle = self._obstacle_to_whole_gang()

    def consider(self, agent: AgentLedger) -> None:
        """Count the agent under its reason."""
        obstacle, in_the_way = self._cause_on(agent)
        reason = obstacle.reason
        finding = self.findings.setdefault(reason, Finding())
        finding.agents += 1
        is_first = finding.agents == 1
        if reason == "WAITING_ITS_TURN":
            in_the_way = self._ahead_in_fair_order() if is_first else ()
        for other in in_the_way:
            if len(finding.frameworks) < _MOST_NAMED:
                finding.roles[other.role.name] = None
                finding.frameworks[other.framework_id] = None
        if obstacle.role:
            finding.roles[obstacle.role] = None
        finding.resource = finding.resource or obstacle.resource
        if obstacle.until is not None:
            finding.until = min(obstacle.until, finding.until or obstacle.until)
        if reason == "HELD_FOR_GUARANTEE" and is_first:
            scalars = self._request.need.resources.scalars
            guarantors = quota.guarantors_in_the_way(self._view.ledger, self._taker, scalars)
            finding.roles = {role.name: None for role in guarantors[:_MOST_NAMED]}
        elif reason == "RESERVED_ELSEWHERE" and len(finding.roles) < _MOST_NAMED:
            for kind in agent.total:
                if kind.role and not self._taker.may_use(kind):
                    finding.roles[kind.role] = None
        elif reason == "TOO_BIG":
            finding.largest = max(finding.largest, agent.total, key=self._nearness)

    def _cause_on(self, agent: AgentLedger) -> _Cause:
        request, taker, eligibility = self._request, self._taker, self._eligibility
        if not agent.open or (taker.preferences.runs_jobs and not agent.takes_jobs):
            return Obstacle("AGENT_UNAVAILABLE"), ()
        if not eligibility.admits(agent, request):
            return UNSUITED, ()
        if not request.units_in(agent.total):
            has_enough = quantities.covers(agent.total.scalars, request.need.resources.scalars)
            is_reserved = has_enough and not agent.total.plain
            return Obstacle("RESERVED_ELSEWHERE" if is_reserved else "TOO_BIG"), ()
        own = [offer.resources for offer in agent.offers if offer.framework_role is taker]
        if own and not self._gang_obstacle and request.units_in(functools.reduce(pooled, own)):
            return Obstacle("OFFERED"), [taker]

        room = eligibility.room_for(request, agent, agent.free, 1)
        if room is NO_ROOM:
            return self._why_no_room(agent)
        obstacle = room if isinstance(room, Obstacle) else self._why_not_offered(agent)
        if obstacle is EARMARKED:
            if limit := self._limit_obstacle(agent.gpu_models):
                return limit, ()
            return obstacle, [earmark.request.framework_role for earmark in agent.earmarks]
        return obstacle, ()

    def _why_not_offered(self, agent: AgentLedger) -> Obstacle:
        """Return what else is in the way, when one unit has room on the agent."""
        if not self._taker.preferences.demand_driven:
            offerable = self._eligibility.offerable(self._taker, agent, agent.free)
            if isinstance(offerable, Obstacle):
                return offerable
        models = agent.gpu_models
        return (
            self._limit_obstacle(models)
            or self._gang_obstacle
            or self._quota_obstacle(models)
            or NO_ROOM
        )

    def _why_no_room(self, agent: AgentLedger) -> _Cause:
        """Return what to blame on an agent that is large enough, but has too little free."""
        request, view = self._request, self._view
        if obstacle := self._limit_obstacle(agent.gpu_models) or self._gang_obstacle:
            return obstacle, ()
        if request.earmark in agent.earmarks:
            return EARMARKED, [self._taker]
        offered = [offer.resources for offer in agent.offers]
        if request.units_in(functools.reduce(pooled, offered, agent.free)):
            return Obstacle("OFFERED"), [offer.framework_role for offer in agent.offers]
        parts = view.workload.by_agent.get(agent, ())
        covered = [part for part in parts if view.coverage.is_covered(part.work)]
        if request.units_in(agent.total.without(Resources.sum(p.resources for p in covered))):
            return NO_ROOM, ()
        return Obstacle("TAKEN_BY_COVERED_TASKS"), [part.work.framework_role for part in covered]

    def _obstacle_to_whole_gang(self) -> Obstacle | None:
        """Return why a gang can never fit all together, though its units may one at a time."""
        if not self._request.need.gang or self._eligibility.could_ever_fit(self._request):
            return None
        return self._limit_obstacle(()) or Obstacle("TOO_BIG")

    def _limit_obstacle(self, models: tuple[str, ...]) -> Obstacle | None:
        obstacle = self._quota_obstacle(models)
        return obstacle if obstacle and obstacle.role else None

    def _quota_obstacle(self, models: tuple[str, ...]) -> Obstacle | None:
        """Return what quota has against one unit, or a whole gang, on agents with these GPUs."""
        if models not in self._quota_obstacles:
            self._quota_obstacles[models] = self._quota_against(self._request, models)
        return self._quota_obstacles[models]

    def _quota_against(self, request: ResourceRequest, models: tuple[str, ...]) -> Obstacle | None:
        need, taker = request.need, request.framework_role
        units = request.count if need.gang else 1
        scalars = need.resources.where(lambda kind: kind.type == "SCALAR" and not kind.size)
        whole = Resources({kind: amount * units for kind, amount in scalars.items()})
        return self._eligibility.within_quota(taker, request.user, whole, models)[1]

    def _ahead_in_fair_order(self) -> list[FrameworkRole]:
        """Return those who want offers and have a lower share, in fair order."""
        rivals = self._view.allocator.sorter.members
        ahead = sorted((r for r in rivals if has_lower_share(r, self._taker)), key=precedence)
        return [rival for rival in ahead[:_MOST_NAMED] if not self._is_at_a_bound(rival)]

    def _is_at_a_bound(self, rival: FrameworkRole) -> bool:
        """Return whether limits or budgets stop all that it asks for, so that it takes no turn."""
        requests = list(islice(rival.demand.waiting(), _MOST_NAMED + 1))
        obstacles = (self._quota_against(request, ()) for request in requests)
        return 0 < len(requests) <= _MOST_NAMED and all(each and each.role for each in obstacles)

    def _nearness(self, total: Resources) -> tuple[float, float]:
        """Return a key that is highest for the agent that comes nearest to holding one unit."""
        needed = self._request.need.resources.quantities
        fractions = [total.quantities.get(name, 0) / amount for name, amount in needed.items()]
        return min(fractions), self._view.size_of(total.scalars)
