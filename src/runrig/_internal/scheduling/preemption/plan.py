"""What one round decides."""

from dataclasses import dataclass, field
from typing import NamedTuple

from runrig._internal.resources import Resources
from runrig._internal.scheduling.model import AgentLedger, Offer, ResourceRequest
from runrig._internal.scheduling.preemption.workload import Work

Units = dict[AgentLedger, int]


class PlannedEarmark(NamedTuple):
    units: Units
    is_claim: bool


@dataclass(slots=True)
class RoundPlan:
    """It replaces the last one: an earmark or a victim that it does not list is over."""

    earmarks: dict[ResourceRequest, PlannedEarmark] = field(default_factory=dict)
    victims: dict[Work, ResourceRequest] = field(default_factory=dict)  # And for whom each must go.
    offers: list[Offer] = field(default_factory=list)  # To rescind.
    surplus: dict[AgentLedger, Resources] = field(default_factory=dict)  # Left over after all that.
    in_offers: dict[ResourceRequest, int] = field(
        default_factory=dict
    )  # Units that its own offers hold.
    kept_offers: set[Offer] = field(default_factory=set)  # Those that hold covered requests.
