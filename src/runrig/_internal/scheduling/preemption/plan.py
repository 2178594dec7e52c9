"""What one round decides."""

from dataclasses import dataclass, field
from typing import NamedTuple

from runrig._internal.resources import Resources
from runrig._internal.scheduling.allocation.demand import Request
from runrig._internal.scheduling.allocation.ledger import AgentLedger, Offer
from runrig._internal.scheduling.preemption.workload import Work

Units = dict[AgentLedger, int]


class Mark(NamedTuple):
    units: Units
    is_claim: bool


@dataclass(slots=True)
class Plan:
    """It replaces the last one: an earmark or a victim that it does not list is over."""

    earmarks: dict[Request, Mark] = field(default_factory=dict)
    victims: dict[Work, Request] = field(default_factory=dict)  # And for whom each must go.
    offers: list[Offer] = field(default_factory=list)  # To rescind.
    surplus: dict[AgentLedger, Resources] = field(default_factory=dict)  # Left over after all that.
    in_offers: dict[Request, int] = field(default_factory=dict)  # Units that its own offers hold.
    kept_offers: set[Offer] = field(default_factory=set)  # Those that hold covered requests.
