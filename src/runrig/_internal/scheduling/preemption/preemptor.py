"""The preemptor: it runs the rounds, applies each plan, and keeps every victim's deadline.

Each round plans from nothing but the last round's claims and notices, which it prefers to keep. Its
plan replaces the last, so an earmark or a notice that is no longer needed simply lapses. A victim
that is named in every round until its deadline is handed to the caller to be killed. The room that
it frees is earmarked already, and the allocator offers it to the claimant.

With `--preemption=observe`, claims are planned and remembered here, but never applied.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from runrig._internal.resources import Quantities, Resources
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.model import AgentLedger, Offer, ResourceRequest
from runrig._internal.scheduling.preemption import implicit_demand, stale_offers, starvation
from runrig._internal.scheduling.preemption.claims import plan_claims
from runrig._internal.scheduling.preemption.snapshot import RoundPlan, Units
from runrig._internal.scheduling.preemption.view import RoundView, grace_of
from runrig._internal.scheduling.preemption.workload import Work, Workload, WorkPart
from runrig._internal.scheduling.roles import Role
from runrig._internal.scheduling.settings import PreemptionSettings


@dataclass(slots=True)
class PreemptionNotice:
    """A warning that some work will be killed. The docs call it an ask."""

    deadline: float
    claimant: str  # The role that needs the room.
    is_displaced: bool  # It is a more urgent request of the work's own user that needs it.
    newest: WorkPart  # A task that joins a gang later shares its deadline, but must be told too.


@dataclass(slots=True)
class RoundResult:
    """What the caller must do after a round."""

    rescinded: list[Offer] = field(default_factory=list)  # Announce these.
    newly_notified: list[Work] = field(default_factory=list)  # Tell these of their notices.
    due: dict[Work, PreemptionNotice] = field(default_factory=dict)  # Kill these now.


class Preemptor:
    """The entrance to preemption.

    Tell `workload` of every task, if `tracks_work`. Call `run_round` at `next_deadline`, after the
    allocator's `decide`.
    """

    def __init__(self, allocator: Allocator, settings: PreemptionSettings) -> None:
        self.settings = settings
        self.tracks_work = settings.mode != "off"
        self.workload = Workload(allocator.ledger.lending.is_exempt)
        self.notices: dict[Work, PreemptionNotice] = {}  # When observing, those that would be sent.
        self.surplus: dict[AgentLedger, Resources] = {}  # What victims free beyond the claims.
        self._allocator = allocator
        self._lending = allocator.ledger.lending
        self._lending.only_to_aware = settings.mode == "aware"
        self._is_claiming = self._is_paused = False
        self._observed_claims: dict[ResourceRequest, Units] = {}
        self._displacing: dict[ResourceRequest, Units] = {}  # As in the last plan.
        self._wanting: list[Role] = []  # The roles whose `wanted` or `out_of_reach` is set.
        self._last_round = -math.inf
        self._next_change = math.inf  # When the clock alone would change the last plan.
        self._planned_version = -1  # `DirtyAgents.version` after the last round.
        self.set_paused(False)

    def set_paused(self, paused: bool) -> None:
        """Stop or resume lending and claims. Pause while agents are awaited after a restart."""
        self._is_paused = paused
        # With nobody to lend to, offers are made exactly as in Mesos.
        has_borrowers = (
            bool(self._lending.aware or self.workload.by_role) or not self._lending.only_to_aware
        )
        is_claiming = self.tracks_work and has_borrowers and not paused
        if is_claiming != self._is_claiming:
            self._is_claiming = is_claiming
            self._lending.is_on = is_claiming and self.settings.lends
            self._allocator.dirty_agents.quota_changed()

    def set_aware(self, framework_id: str, is_aware: bool) -> None:
        """Say whether the framework has the capability PREEMPTION_AWARE.

        What it has borrowed can still be won back if it drops that.
        """
        if is_aware == (framework_id in self._lending.aware):
            return
        if is_aware:
            self._lending.aware[framework_id] = None
            by_role = self._allocator.ledger.framework_roles.get(framework_id, {})
            for framework_role in by_role.values():
                self.workload.end_exemption(framework_role)
        else:
            del self._lending.aware[framework_id]
        self.set_paused(self._is_paused)
        self._allocator.dirty_agents.quota_changed()

    def expect_end(self, part: WorkPart, now: float) -> None:
        """Count on the room of a task that its owner is killing, for one grace period.

        If it has a notice already, that stands.
        """
        if part.work not in self.notices:
            grace = grace_of(part.work.framework_role.role, self.settings)
            self.workload.mark_leaving(part, now + grace)
            self._allocator.dirty_agents.quota_changed()

    def set_priority(self, part: WorkPart, priority: int, own_priority: int) -> None:
        """Rank a running task anew, and with it the rest of its gang."""
        if (priority, own_priority) != (part.work.priority, part.work.own_priority):
            self.workload.set_priority(part.work, priority, own_priority)
            self._allocator.dirty_agents.quota_changed()

    def view(self, now: float) -> RoundView:
        """Return the cluster as a round would see it now."""
        self._allocator.sorter.refresh()
        return RoundView(
            self._allocator, self.workload, self.settings, now, self._still_displacing()
        )

    def next_deadline(self) -> float:
        """Return when the next round is due. None is without demand, or while nothing changes."""
        allocator, ledger = self._allocator, self._allocator.ledger
        next_round = self._last_round + self.settings.interval
        if self.notices:
            return min(next_round, self._next_change)
        may_claim_implicitly = (
            self._is_claiming and ledger.implicitly_requesting and ledger.roles.with_headroom
        )
        if not (ledger.requesting or may_claim_implicitly or self._wanting or allocator.earmarks):
            return math.inf
        if allocator.dirty_agents.version != self._planned_version:
            return next_round
        return max(next_round, self._next_change)

    def run_round(self, now: float) -> RoundResult:
        """Plan one round and apply it."""
        view, is_acting = self.view(now), self.settings.lends
        self._start_backoffs(now)

        claims = RoundPlan()
        if self._is_claiming:
            notified = {work: notice.deadline for work, notice in self.notices.items()}
            claims = plan_claims(view, self._earlier_claims(), notified)
        if is_acting:
            plan = claims
        else:
            plan = RoundPlan()
            self._observed_claims = {r: earmark.units for r, earmark in claims.earmarks.items()}
        stale_offers.add_earmarks(view, plan)
        starvation.add_earmark(view, plan)

        result = RoundResult(rescinded=plan.offers)
        self._apply(plan)
        if is_acting:
            self._set_wanted(
                view.coverage.wanted(claims.in_offers), implicit_demand.out_of_reach(view)
            )
        self._renew_notices(claims, now, result if is_acting else None)
        self._renew_stand_ins(claims)

        self._last_round, self._planned_version = now, self._allocator.dirty_agents.version
        if self.notices:
            deadlines = (notice.deadline for notice in self.notices.values())
            self._next_change = min((when for when in deadlines if when > now), default=math.inf)
        else:
            self._next_change = view.next_change
        return result

    def _start_backoffs(self, now: float) -> None:
        """Start the wait of each request that has left the offer of an earmark unused."""
        ledger = self._allocator.ledger
        if self._is_claiming:
            for framework_role in ledger.implicitly_requesting:
                framework_role.demand.backoff.start_if_lapsed(now)
        for framework_role in ledger.requesting:
            for request in framework_role.demand.requests:
                request.backoff.start_if_lapsed(now)

    def _earlier_claims(self) -> dict[ResourceRequest, Units]:
        """Return the last round's claims as they are now: some have moved, or been delivered."""
        earmarks = self._allocator.earmarks
        return self._observed_claims or {e.request: e.units for e in earmarks if e.is_claim}

    def _still_displacing(self) -> dict[ResourceRequest, Counter[AgentLedger]]:
        """Return the last plan's `displacing` units, less those that have moved or been offered."""
        return {
            request: Counter(units) & Counter(request.earmark.units)
            for request, units in self._displacing.items()
            if request.earmark
        }

    def _apply(self, plan: RoundPlan) -> None:
        """Rescind the plan's offers, and replace the allocator's earmarks with the plan's."""
        allocator, self._displacing = self._allocator, plan.displacing
        for earmark in allocator.earmarks:
            if earmark.request not in plan.earmarks:
                allocator.set_earmark(earmark.request, {})
        for request, waiver in plan.waivers.items():
            request.waiver = waiver
        for offer in plan.offers:
            offer.earmarked = False  # Its request has not let it go, and must not back off.
            allocator.withdraw(offer)
            if not offer.units:
                allocator.sorter.note_decline(offer.framework_role, offer.resources, hoarding=True)
        for request, planned in plan.earmarks.items():
            request.displaces = request in plan.displacing
            allocator.set_earmark(request, planned.units, is_claim=planned.is_claim)
            if planned.is_claim and request.earmark:
                allocator.waive_margin(
                    request.earmark, plan.margin_waived.intersection(planned.units)
                )

    def _set_wanted(
        self, wanted: dict[Role, Quantities], out_of_reach: dict[Role, Quantities]
    ) -> None:
        """Keep guarantees from being lent, as far as covered demand that has no room needs them."""
        roles = self._allocator.ledger.roles
        for role in dict.fromkeys([*self._wanting, *wanted, *out_of_reach]):
            amounts = wanted.get(role, {}), out_of_reach.get(role, {})
            if (role.wanted, role.out_of_reach) != amounts:
                roles.set_wanted(role, *amounts)
                self._allocator.dirty_agents.quota_changed()
        self._wanting = [*wanted, *out_of_reach]

    def _renew_stand_ins(self, plan: RoundPlan) -> None:
        """Record the new stand-ins, and forget those that have ended or are no longer victims."""
        self.workload.stand_ins = {
            work
            for work in self.workload.stand_ins
            if work in plan.victims or any(part.dying for part in work.parts)
        }
        for spared, stand_ins in plan.stand_ins.items():
            self.workload.exchange_places(spared, stand_ins)

    def _renew_notices(self, plan: RoundPlan, now: float, result: RoundResult | None) -> None:
        """Give each of the plan's victims a notice, with its old deadline if it had one.

        Without a `result`, as when observing, nobody is told and nothing falls due.
        """
        earlier, self.notices, self.surplus = self.notices, {}, plan.surplus
        for work, request in plan.victims.items():
            old = earlier.get(work)
            notice = PreemptionNotice(
                deadline=old.deadline
                if old
                else now + grace_of(work.framework_role.role, self.settings),
                claimant=request.framework_role.role.name,
                is_displaced=work in plan.displaced,
                newest=work.parts[-1],
            )
            if result and (old is None or old.newest is not notice.newest):
                result.newly_notified.append(work)
            if result and notice.deadline <= now:
                result.due[work] = notice
                for part in work.parts:
                    self.workload.mark_leaving(part)
            else:
                self.notices[work] = notice
