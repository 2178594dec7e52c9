"""The outstanding offers, and what each does to its framework's demand.

Units that are in an offer count as served. A demand-driven framework whose units are all served
leaves the sorter, and so costs nothing, until an offer ends unused or it requests more.
"""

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
    """The result of one `Allocator.decide`. The rescinded offers must be announced first."""

    rescinded: list[Offer] = field(default_factory=list)
    made: list[Offer] = field(default_factory=list)
    budgets_changed: bool = False  # One has been spent, or has room again.
    # `made` again, indexed. These have not been sent, so they can still grow.
    unsent: dict[tuple[FrameworkRole, AgentLedger, ResourceRequest | None], Offer] = field(
        default_factory=dict
    )


class OfferTracker:
    """Makes and ends offers, and keeps the ledger, the requests and the sorter in step."""

    def __init__(
        self, ledger: Ledger, dirty_agents: DirtyAgents, sorter: DRFSorter, id_prefix: str
    ) -> None:
        self._ledger = ledger
        self._dirty_agents = dirty_agents
        self._sorter = sorter
        self._ids = (f"{id_prefix}{serial}" for serial in itertools.count())
        self.waits = Histogram(LONG)  # Of requests, for each offer that serves them.
        # Both have the oldest first. An offer is overdue after `--offer_hold`.
        self.offers: OrderedDict[str, Offer] = OrderedDict()
        self.not_overdue: OrderedDict[Offer, None] = OrderedDict()

    def oldest_made_at(self) -> float:
        """Return when the oldest offer was made, or infinity if there is none."""
        return next(iter(self.offers.values())).made_at if self.offers else math.inf

    def make(
        self,
        framework_role: FrameworkRole,
        agent: AgentLedger,
        resources: Resources,
        now: float,
        decisions: Decisions,
        only_for: ResourceRequest | None = None,
    ) -> Offer:
        """Offer resources. All that a framework wins on an agent in one `decide` is one offer.

        What is `only_for` one request is an offer apart.
        """
        key = framework_role, agent, only_for
        if offer := decisions.unsent.get(key):
            self._ledger.withdraw(offer)
            offer.resources = pooled(offer.resources, resources)
        else:
            offer = Offer(next(self._ids), framework_role, agent, resources, now)
            self.offers[offer.id] = decisions.unsent[key] = offer
            self.not_overdue[offer] = None
            decisions.made.append(offer)
        self._ledger.offer(offer)
        self._sorter.note_offer(framework_role)
        return offer

    def serve(self, offer: Offer, request: ResourceRequest, units: int) -> None:
        """Record that the offer holds so many more units of a request."""
        self._ledger.serve(offer, request, units)
        request.offered += units
        self.waits.observe(offer.made_at - request.waiting_since)
        request.waiting_since = offer.made_at
        if request.need.distinct_agents:
            request.offered_on.add(offer.agent)
        self.demand_changed(offer.framework_role)

    def withdraw(self, offer: Offer) -> None:
        """End an offer. The units that it served are unserved again, until they are launched."""
        self._ledger.withdraw(offer)
        self.forget(offer)

    def forget(self, offer: Offer) -> None:
        """End an offer that has been withdrawn from the ledger already."""
        del self.offers[offer.id]
        self.not_overdue.pop(offer, None)
        self._dirty_agents.freed(offer.agent)
        for request, units in offer.units.items():
            request.offered -= units
            request.offered_on.discard(offer.agent)
            request.backoff.lapsed |= offer.earmarked  # Unless a launch follows.
        if offer.units:
            self.demand_changed(offer.framework_role)
            self.wake(offer.framework_role)

    def demand_changed(self, framework_role: FrameworkRole) -> None:
        """Put the framework into the sorter if it now wants offers, and take it out if not."""
        framework_role.demand.changed()
        wants_offers = (
            framework_role.admitted
            and not framework_role.suppressed
            and (
                not framework_role.preferences.demand_driven or framework_role.demand.has_unserved()
            )
        )
        is_member = framework_role in self._sorter.members
        if wants_offers and not is_member:
            self._sorter.add(framework_role)
            self._dirty_agents.wake(framework_role)
        elif wants_offers:
            self._sorter.note_smallest_offer(framework_role)
        elif is_member:
            self._sorter.remove(framework_role)
            self._dirty_agents.drop_framework_role(framework_role)

    def wake(self, framework_role: FrameworkRole) -> None:
        """Have the unwanted agents looked at again for the framework, if it wants offers."""
        if framework_role in self._sorter.members:
            self._dirty_agents.wake(framework_role)
