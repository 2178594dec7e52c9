"""The outstanding offers, and what each does to its framework role's demand."""

import itertools
import math
from collections import OrderedDict
from dataclasses import dataclass, field

from runrig._internal.base.histogram import LONG, Histogram
from runrig._internal.resources import Resources, pooled
from runrig._internal.scheduling.ledger import Ledger
from runrig._internal.scheduling.model import AgentLedger, FrameworkRole, Offer, ResourceRequest
from runrig._internal.scheduling.offers.dirty_agents import DirtyAgents
from runrig._internal.scheduling.offers.sorter import DRFSorter


@dataclass(slots=True)
class Decisions:
    """The rescinded offers must be announced first."""

    rescinded: list[Offer] = field(default_factory=list)
    made: list[Offer] = field(default_factory=list)
    unsent: dict[tuple[FrameworkRole, AgentLedger], Offer] = field(default_factory=dict)


class OfferTracker:
    def __init__(
        self, ledger: Ledger, agenda: DirtyAgents, contenders: DRFSorter, id_prefix: str
    ) -> None:
        self._ledger = ledger
        self._agenda = agenda
        self._contenders = contenders
        self._ids = (f"{id_prefix}{serial}" for serial in itertools.count())
        self.waits = Histogram(LONG)  # Of requests, for each offer that serves them.
        # Both have the oldest first.
        self.offers: OrderedDict[str, Offer] = OrderedDict()
        self.not_overdue: OrderedDict[Offer, None] = OrderedDict()

    def oldest_made_at(self) -> float:
        return next(iter(self.offers.values())).made_at if self.offers else math.inf

    def make(
        self,
        framework_role: FrameworkRole,
        agent: AgentLedger,
        resources: Resources,
        now: float,
        decisions: Decisions,
    ) -> Offer:
        """What a framework role wins on one agent in one pass goes in one offer."""
        if offer := decisions.unsent.get((framework_role, agent)):
            self._ledger.withdraw(offer)
            offer.resources = pooled(offer.resources, resources)
        else:
            offer = decisions.unsent[framework_role, agent] = Offer(
                next(self._ids), framework_role, agent, resources, now
            )
            self.offers[offer.id] = offer
            self.not_overdue[offer] = None
            decisions.made.append(offer)
        self._ledger.offer(offer)
        self._contenders.note_offer(framework_role)
        return offer

    def serve(self, offer: Offer, request: ResourceRequest, units: int) -> None:
        offer.units = {**offer.units, request: offer.units.get(request, 0) + units}
        request.offered += units
        self.waits.observe(offer.made_at - request.waiting_since)
        request.waiting_since = offer.made_at
        if request.need.distinct_agents:
            request.offered_on.add(offer.agent)
        self.demand_changed(offer.framework_role)

    def withdraw(self, offer: Offer) -> None:
        self._ledger.withdraw(offer)
        self.forget(offer)

    def forget(self, offer: Offer) -> None:
        """For an offer that the ledger no longer has."""
        del self.offers[offer.id]
        self.not_overdue.pop(offer, None)
        self._agenda.freed(offer.agent)
        for request, units in offer.units.items():
            request.offered -= units
            request.offered_on.discard(offer.agent)
            request.backoff.lapsed |= offer.earmarked  # Unless a launch follows.
        if offer.units:
            self.demand_changed(offer.framework_role)
            self.wake(offer.framework_role)

    def demand_changed(self, framework_role: FrameworkRole) -> None:
        """A framework role that wants nothing is out of the rankings, and costs nothing."""
        framework_role.demand.changed()
        wants = not framework_role.suppressed and (
            not framework_role.preferences.demand_driven or framework_role.demand.has_unserved()
        )
        if wants and framework_role not in self._contenders.members:
            self._contenders.add(framework_role)
            self._agenda.wake(framework_role)
        elif wants:
            self._contenders.note_needs(framework_role)
        elif framework_role in self._contenders.members:
            self._contenders.remove(framework_role)
            self._agenda.drop_framework_role(framework_role)

    def wake(self, framework_role: FrameworkRole) -> None:
        if framework_role in self._contenders.members:
            self._agenda.wake(framework_role)
