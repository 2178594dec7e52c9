"""Runs the rounds: plans, carries the plan into the allocator, and keeps each victim's deadline."""

import math
from dataclasses import dataclass, field

from runrig._internal.resources import Quantities, Resources
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.model import AgentLedger, Offer, ResourceRequest
from runrig._internal.scheduling.preemption import stale_offers, starvation
from runrig._internal.scheduling.preemption.claims import plan_claims
from runrig._internal.scheduling.preemption.plan import RoundPlan, Units
from runrig._internal.scheduling.preemption.view import ClusterView
from runrig._internal.scheduling.preemption.workload import Work, Workload, WorkPart
from runrig._internal.scheduling.roles import Role
from runrig._internal.scheduling.settings import PreemptionSettings


@dataclass(slots=True)
class PreemptionNotice:
    deadline: float
    claimant: str  # The role.
    newest: (
        WorkPart  # A task that joins a gang later shares its deadline, but needs its own notice.
    )


@dataclass(slots=True)
class RoundResult:
    rescinded: list[Offer] = field(default_factory=list)
    newly_notified: list[Work] = field(default_factory=list)
    due: dict[Work, PreemptionNotice] = field(default_factory=dict)  # To be killed now.


class Preemptor:
    """Tell `workload` of every task. Call `run_round` at `next_deadline`, after `decide`."""

    def __init__(self, allocator: Allocator, settings: PreemptionSettings) -> None:
        self.settings = settings
        self.tracks_work = settings.mode != "off"
        self.workload = Workload(allocator.ledger.lending.spares)
        self.notices: dict[Work, PreemptionNotice] = {}  # When observing, those that would be made.
        self.surplus: dict[AgentLedger, Resources] = {}
        self._allocator = allocator
        self._lending = allocator.ledger.lending
        self._lending.only_to_aware = settings.mode == "aware"
        self._claiming = self._is_paused = False
        self._observed: dict[ResourceRequest, Units] = {}
        self._wanting: list[Role] = []
        self._last_round = -math.inf
        self._next_change = math.inf
        self._planned_version = -1
        self.set_paused(False)

    def set_paused(self, paused: bool) -> None:
        """While the picture of the cluster is incomplete, nothing is lent or claimed."""
        self._is_paused = paused
        # With nobody to lend to, offers are made exactly as in Mesos.
        has_borrowers = (
            bool(self._lending.aware or self.workload.by_role) or not self._lending.only_to_aware
        )
        if (claiming := self.tracks_work and has_borrowers and not paused) != self._claiming:
            self._claiming = claiming
            self._lending.is_on = claiming and self.settings.lends
            self._allocator.dirty_agents.room_grew()

    def set_aware(self, framework_id: str, is_aware: bool) -> None:
        """Say whether the framework has the capability PREEMPTION_AWARE.

        What it has borrowed can still be won back if it drops that.
        """
        if is_aware == (framework_id in self._lending.aware):
            return
        if is_aware:
            self._lending.aware[framework_id] = None
            for framework_role in self._allocator.ledger.framework_roles.get(
                framework_id, {}
            ).values():
                self.workload.refile(framework_role)
        else:
            del self._lending.aware[framework_id]
        self.set_paused(self._is_paused)
        self._allocator.dirty_agents.room_grew()

    def expect_end(self, part: WorkPart, now: float) -> None:
        """Its owner is killing it, so its room is counted on for one grace. An ask stands."""
        if part.work not in self.notices:
            self.workload.mark_leaving(part, now + self._grace(part.work))
            self._allocator.dirty_agents.room_grew()

    def view(self, now: float) -> ClusterView:
        self._allocator.sorter.refresh()
        return ClusterView(self._allocator, self.workload, self.settings, now)

    def next_deadline(self) -> float:
        """With no demand, or while nothing changes, there are no rounds."""
        allocator, next_round = self._allocator, self._last_round + self.settings.interval
        if self.notices:
            return min(next_round, self._next_change)
        ledger = allocator.ledger
        hopeful = self._claiming and ledger.presumed and ledger.roles.with_headroom
        if not (ledger.requesting or hopeful or self._wanting or allocator.earmarks):
            return math.inf
        if allocator.dirty_agents.version != self._planned_version:
            return next_round
        return max(next_round, self._next_change)

    def run_round(self, now: float) -> RoundResult:
        allocator, view = self._allocator, self.view(now)
        for framework_role in allocator.ledger.presumed if self._claiming else ():
            framework_role.demand.backoff.start_if_lapsed(now)
        for framework_role in allocator.ledger.requesting:
            for request in framework_role.demand.requests:
                request.backoff.start_if_lapsed(now)
        claims = (
            plan_claims(view, self._standing(), self.notices) if self._claiming else RoundPlan()
        )
        acting = self.settings.lends
        plan = claims if acting else RoundPlan()
        self._observed = {} if acting else {r: mark.units for r, mark in claims.earmarks.items()}
        stale_offers.add_earmarks(view, plan)
        starvation.add_earmark(view, plan)

        outcome = RoundResult(plan.offers)
        self._carry_out(plan)
        self._hold_wanted(view.coverage.wanted(claims.in_offers) if acting else {})
        self._ask(claims, now, outcome if acting else None)
        self._last_round, self._planned_version = now, allocator.dirty_agents.version
        deadlines = [ask.deadline for ask in self.notices.values() if ask.deadline > now]
        self._next_change = (
            min(deadlines) if deadlines else math.inf if self.notices else view.next_change
        )
        return outcome

    def _standing(self) -> dict[ResourceRequest, Units]:
        earmarks = self._allocator.earmarks
        return self._observed or {e.request: e.units for e in earmarks if e.is_claim}

    def _carry_out(self, plan: RoundPlan) -> None:
        allocator = self._allocator
        for earmark in allocator.earmarks:
            if earmark.request not in plan.earmarks:
                allocator.set_earmark(earmark.request, {})
        for offer in plan.offers:
            offer.earmarked = False  # Its request has not let it go, and must not back off.
            allocator.withdraw(offer)
            if not offer.units:
                allocator.sorter.turn_down(offer.framework_role, offer.resources, hoarding=True)
        for request, mark in plan.earmarks.items():
            allocator.set_earmark(request, mark.units, is_claim=mark.is_claim)

    def _hold_wanted(self, wanted: dict[Role, Quantities]) -> None:
        """Covered demand that has no room yet keeps its guarantee from being lent."""
        roles = self._allocator.ledger.roles
        for role in dict.fromkeys([*self._wanting, *wanted]):
            if role.wanted != wanted.get(role, {}):
                roles.set_wanted(role, wanted.get(role, {}))
                self._allocator.dirty_agents.room_grew()
        self._wanting = list(wanted)

    def _ask(self, plan: RoundPlan, now: float, outcome: RoundResult | None) -> None:
        earlier, self.notices, self.surplus = self.notices, {}, plan.surplus
        for work, request in plan.victims.items():
            deadline = earlier[work].deadline if work in earlier else now + self._grace(work)
            ask = PreemptionNotice(
                deadline, request.framework_role.role.name, next(reversed(work.parts))
            )
            if outcome and (work not in earlier or earlier[work].newest is not ask.newest):
                outcome.newly_notified.append(work)
            if outcome and deadline <= now:
                outcome.due[work] = ask
                for part in work.parts:
                    self.workload.mark_leaving(part)
            else:
                self.notices[work] = ask

    def _grace(self, work: Work) -> float:
        given = (role.quota.grace_seconds for role in work.framework_role.role.lineage)
        return next((seconds for seconds in given if seconds is not None), self.settings.grace)
