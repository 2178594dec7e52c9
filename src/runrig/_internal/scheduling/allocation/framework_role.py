"""A framework in one of its roles: the unit that is offered resources."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from runrig._internal.resources import Quantities, Resources
from runrig._internal.scheduling.allocation.constraints import Constraints
from runrig._internal.scheduling.allocation.demand import Demand
from runrig._internal.scheduling.allocation.roles import Node, Role
from runrig._internal.scheduling.allocation.turned_down import NOTHING_TURNED_DOWN

if TYPE_CHECKING:
    from runrig._internal.scheduling.allocation.filters import Filter
    from runrig._internal.scheduling.allocation.ledger import AgentLedger, Offer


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
        "demand",
        "filters",
        "framework_id",
        "hoarding",
        "offers",
        "preferences",
        "role",
        "subscribed",
        "suppressed",
        "turned_down",
    )

    def __init__(self, framework_id: str, role: Role, serial: int) -> None:
        super().__init__(role.frameworks, serial)
        self.framework_id = framework_id
        self.role = role
        self.preferences = Preferences()
        self.subscribed = False  # Otherwise it lasts only as long as its tasks do.
        self.suppressed = True
        self.demand = Demand()
        self.turned_down = NOTHING_TURNED_DOWN
        self.hoarding = False  # It let an offer lapse, and has answered none since.
        self.filters: dict[AgentLedger, list[Filter]] = {}
        self.offers: dict[Offer, None] = {}
        self.allocated_on: dict[AgentLedger, Resources] = {}
