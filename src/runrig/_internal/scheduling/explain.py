"""Why a request is not being offered, from the checks that the allocator itself makes."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

from runrig._internal.resources import NOTHING, Resources, pooled, quantities
from runrig._internal.scheduling import fitting
from runrig._internal.scheduling.model import AgentLedger, FrameworkRole, ResourceRequest
from runrig._internal.scheduling.offers.eligibility import NO_ROOM, UNSUITED, Obstacle
from runrig._internal.scheduling.offers.sorter import has_lower_share, precedence
from runrig._internal.scheduling.preemption.view import ClusterView
from runrig.wire.master import ReasonType

_NAMED = 20  # Of those who stand in the way.


@dataclass(slots=True)
class Finding:
    agents: int = 0
    roles: dict[str, None] = field(default_factory=dict)
    frameworks: dict[str, None] = field(default_factory=dict)
    until: float | None = None  # When the first filter ends.
    largest: Resources = NOTHING


class Explanation:
    """Each agent is counted under the first reason that applies to it."""

    def __init__(self, view: ClusterView, request: ResourceRequest) -> None:
        self.findings: dict[ReasonType, Finding] = {}
        self._view = view
        self._request = request
        self._eligibility = view.allocator.eligibility
        self._whole = self._barrier_to_the_whole()

    def consider(self, agent: AgentLedger) -> None:
        barrier, in_the_way = self._barrier_on(agent)
        finding = self.findings.setdefault(barrier.reason, Finding())
        finding.agents += 1
        if barrier.reason == "WAITING_ITS_TURN":
            in_the_way = self._ahead if finding.agents == 1 else ()
        for framework_role in in_the_way:
            if len(finding.frameworks) < _NAMED:
                finding.roles[framework_role.role.name] = finding.frameworks[
                    framework_role.framework_id
                ] = None
        if barrier.role:
            finding.roles[barrier.role] = None
        if barrier.reason == "HELD_FOR_GUARANTEE" and finding.agents == 1:
            finding.roles = dict.fromkeys(self._guarantors()[:_NAMED])
        if barrier.reason == "RESERVED_ELSEWHERE" and len(finding.roles) < _NAMED:
            owners = (
                k.role
                for k in agent.total
                if k.role and not fitting.may_use(self._request.framework_role, k)
            )
            finding.roles |= dict.fromkeys(owners)
        if barrier.until is not None:
            finding.until = min(barrier.until, finding.until or barrier.until)
        if barrier.reason == "TOO_BIG":
            finding.largest = max(finding.largest, agent.total, key=self._nearness)

    def _barrier_on(self, agent: AgentLedger) -> tuple[Obstacle, Iterable[FrameworkRole]]:
        request, eligibility = self._request, self._eligibility
        if not agent.open or (
            request.framework_role.preferences.runs_jobs and not agent.takes_jobs
        ):
            return Obstacle("AGENT_UNAVAILABLE"), ()
        if not eligibility.admits(agent, request):
            return UNSUITED, ()
        if not fitting.units_in(agent.total, request):
            has_enough = quantities.covers(agent.total.scalars, request.need.resources.scalars)
            return Obstacle(
                "RESERVED_ELSEWHERE" if has_enough and not agent.total.plain else "TOO_BIG"
            ), ()
        free = agent.available + agent.shared
        own = [
            offer.resources
            for offer in agent.offers
            if offer.framework_role is request.framework_role
        ]
        if not self._whole and own and fitting.units_in(functools.reduce(pooled, own), request):
            return Obstacle("OFFERED"), [request.framework_role]
        found = eligibility.room_for(request, agent, free, 1)
        if found is NO_ROOM:
            return self._why_no_room(agent, free)
        if not isinstance(found, Obstacle) and not request.framework_role.preferences.demand_driven:
            offerable = eligibility.offerable(request.framework_role, agent, free)
            found = offerable if isinstance(offerable, Obstacle) else found
        barrier = (
            found if isinstance(found, Obstacle) else self._whole or self._quota_barrier or NO_ROOM
        )
        earmarked = [earmark.request.framework_role for earmark in agent.earmarks]
        return barrier, earmarked if barrier.reason == "EARMARKED" else ()

    def _why_no_room(
        self, agent: AgentLedger, free: Resources
    ) -> tuple[Obstacle, Iterable[FrameworkRole]]:
        request, view = self._request, self._view
        if self._whole:
            return self._whole, ()
        if (limit := self._quota_barrier) and limit.reason == "AT_LIMIT":
            return limit, ()
        if request.earmark in agent.earmarks:
            return Obstacle("EARMARKED"), [request.framework_role]
        free = functools.reduce(pooled, [offer.resources for offer in agent.offers], free)
        if fitting.units_in(free, request):
            return Obstacle("OFFERED"), [offer.framework_role for offer in agent.offers]
        covered = [
            p for p in view.workload.by_agent.get(agent, ()) if view.coverage.is_covered(p.work)
        ]
        if fitting.units_in(
            agent.total.without(Resources.sum(part.resources for part in covered)), request
        ):
            return NO_ROOM, ()
        return Obstacle("TAKEN_BY_COVERED_TASKS"), [part.work.framework_role for part in covered]

    def _barrier_to_the_whole(self) -> Obstacle | None:
        """For a gang whose units fit one at a time, but never all together."""
        if not self._request.need.gang or self._eligibility.could_ever_fit(self._request):
            return None
        limit = self._quota_barrier
        return limit if limit and limit.reason == "AT_LIMIT" else Obstacle("TOO_BIG")

    @functools.cached_property
    def _quota_barrier(self) -> Obstacle | None:
        need = self._request.need
        units = self._request.count if need.gang else 1
        scalars = need.resources.where(lambda kind: kind.type == "SCALAR" and not kind.size)
        whole = Resources({kind: amount * units for kind, amount in scalars.items()})
        return self._eligibility.within_quota(self._request.framework_role, whole)[1]

    @functools.cached_property
    def _ahead(self) -> list[FrameworkRole]:
        """Those who want offers and come first in fair order."""
        rivals = self._view.allocator.sorter.members
        return sorted(
            (b for b in rivals if has_lower_share(b, self._request.framework_role)), key=precedence
        )

    def _guarantors(self) -> list[str]:
        roles, framework_role = self._view.roles, self._request.framework_role
        borrows = self._view.ledger.lending.lends_to(framework_role)
        return [
            role.name
            for role in roles.by_name.values()
            if role not in framework_role.role.lineage
            and any(
                role.unlent.get(name) if borrows else role.own_headroom(name)
                for name in self._request.need.resources.scalars
            )
        ]

    def _nearness(self, total: Resources) -> tuple[float, float]:
        parts = [
            total.quantities.get(name, 0) / n
            for name, n in self._request.need.resources.quantities.items()
        ]
        return min(parts), self._view.share_of(total.scalars)
