"""How much of the demand budgets, user limits and model limits leave standing.

Nobody is preempted to bring another user under one of these, so what they refuse now is no demand:
it claims nothing, takes no part of a guarantee, and keeps nothing from being lent. Several requests
may share one limit, so a step of a round takes from its own `Allowances` as it goes.
"""

from functools import cached_property

from runrig._internal.resources import Quantities, gpus, quantities
from runrig._internal.scheduling.holdings import Holder, limits_on
from runrig._internal.scheduling.ledger import Ledger
from runrig._internal.scheduling.model import (
    AgentLedger,
    FrameworkRole,
    Requirements,
    ResourceRequest,
)
from runrig._internal.scheduling.offers.eligibility import Eligibility
from runrig._internal.scheduling.quota import Allowance, spend, units_allowed
from runrig._internal.scheduling.roles import Role

Models = tuple[str, ...]  # Those of one agent's GPUs.

_ALWAYS_NEEDED = ("cpus", "mem")  # Taken to be, by a framework that states no demand.


class ModelIndex:
    """Finds which GPU models a request could get. Only roles that limit a model ever ask."""

    def __init__(self, ledger: Ledger, eligibility: Eligibility) -> None:
        self._ledger = ledger
        self._eligibility = eligibility
        self._found: dict[tuple[FrameworkRole, Requirements], list[Models]] = {}

    @cached_property
    def agents(self) -> dict[Models, list[AgentLedger]]:
        """The open agents that have GPUs, by their models."""
        found: dict[Models, list[AgentLedger]] = {}
        for agent in self._ledger.agents.values():
            if agent.open and agent.has_gpus:
                found.setdefault(agent.gpu_models, []).append(agent)
        return found

    def for_request(self, request: ResourceRequest) -> list[Models]:
        """Return the models of the agents that could hold one of its units."""
        taker, need, suits = request.framework_role, request.need, self._eligibility.suits
        if (taker, need) not in self._found:
            self._found[taker, need] = [
                models
                for models, agents in self.agents.items()
                if any(
                    need.selects(a) and suits(a, taker) and request.units_in(a.total)
                    for a in agents
                )
            ]
        return self._found[taker, need]


class Allowances:
    """What is left under each limit, as demand is taken off it.

    What is allocated counts from the start, and `with_offers` so does what is offered.
    """

    def __init__(
        self,
        ledger: Ledger,
        models: ModelIndex,
        *,
        with_offers: bool,
    ) -> None:
        self._ledger = ledger
        self._models = models
        self._with_offers = with_offers
        self._left: dict[Holder, Allowance] = {}
        self._taken: dict[ResourceRequest, list[tuple[Quantities, int]]] = {}

    def take(self, request: ResourceRequest, most: int) -> int:
        """Take up to `most` units, or a gang whole, wherever they may go. Return how many."""
        role, scalars = request.framework_role.role, request.need.resources.scalars
        if not self._ledger.roles.bounded:
            return most
        if self._ledger.usage.spent_budget(role.name, request.user):
            return 0
        if not (allowances := self._over(role, request.user)):
            return most
        limited = {name for allowance in allowances for name in allowance}
        sizes = [scalars]
        if "gpus" in scalars and any(map(gpus.model_in, limited)):
            sizes = [
                gpus.with_models(scalars, models) for models in self._models.for_request(request)
            ]
            sizes.sort(key=lambda size: len(limited.intersection(size)))  # The unlimited first.
        taken, missing = [], most
        for size in sizes:
            units = _units_in(allowances, size, missing)
            _spend(allowances, size, units)
            taken.append((size, units))
            missing -= units
        self._taken[request] = taken
        if missing and request.need.gang:
            self.give_back(request)
            return 0
        return most - missing

    def give_back(self, request: ResourceRequest) -> None:
        """Undo the request's last `take`."""
        for size, units in self._taken.pop(request, ()):
            _spend(self._over(request.framework_role.role, request.user), size, -units)

    def allows(self, request: ResourceRequest, units: int) -> bool:
        """Return whether `take` would give all these units."""
        is_allowed = self.take(request, units) == units
        self.give_back(request)
        return is_allowed

    def bars_a_model(self, request: ResourceRequest) -> bool:
        """Return whether the limit on a model now keeps it off agents that could hold it."""
        allowances = self._over(request.framework_role.role, request.user)
        if not (count := request.need.resources.scalars.get("gpus")):
            return False
        reached = {
            gpus.model_in(name) for each in allowances for name, n in each.items() if n < count
        }
        reached.discard(None)
        return bool(reached) and any(map(reached.intersection, self._models.for_request(request)))

    def units_on(self, request: ResourceRequest, agent: AgentLedger, most: int) -> int:
        """Return how many units, up to `most`, the limits would allow on this agent."""
        allowances = self._over(request.framework_role.role, request.user)
        return _units_in(allowances, agent.counted(request.need.resources), most)

    def take_on(self, request: ResourceRequest, agent: AgentLedger, units: int) -> None:
        """Take units whose agent is known, allowed or not."""
        allowances = self._over(request.framework_role.role, request.user)
        _spend(allowances, agent.counted(request.need.resources), units)

    def is_overdrawn(self, request: ResourceRequest) -> bool:
        """Return whether its user is above a limit on something that it needs, as after a cut."""
        allowances = self._over(request.framework_role.role, request.user)
        names = request.need.resources.scalars
        return any(allowance.get(name, 0) < 0 for allowance in allowances for name in names)

    # For frameworks that state no demand

    def is_barred(self, taker: FrameworkRole) -> bool:
        """Return whether it could start nothing at all."""
        return bool(self._ledger.usage.spent_budget(taker.role.name, taker.owner)) or any(
            allowance.get(name, 1) <= 0
            for allowance in self._over(taker.role, taker.owner)
            for name in _ALWAYS_NEEDED
        )

    def clipped(self, taker: FrameworkRole, amounts: Quantities, models: Models = ()) -> Quantities:
        """Return as much of `amounts`, with GPUs of `models`, as it may have."""
        allowed = dict(amounts)
        for allowance in self._over(taker.role, taker.owner):
            for name, left in allowance.items():
                resource = "gpus" if gpus.model_in(name) in models else name
                if resource in allowed:
                    allowed[resource] = min(allowed[resource], left)
        return {name: amount for name, amount in allowed.items() if amount > 0}

    def take_amounts(self, taker: FrameworkRole, amounts: Quantities) -> Quantities:
        """Take as much of `amounts` as it may have, on whichever agents, and return that."""
        if not self._ledger.roles.bounded:
            return amounts
        if self.is_barred(taker):
            return {}
        allowed = self.clipped(taker, amounts)
        if "gpus" in allowed and self._over(taker.role, taker.owner):
            wanted = {"gpus": allowed.pop("gpus")}
            parts = (
                self.clipped(taker, {"gpus": _beyond_its_own(taker.role, agents)}, models)
                for models, agents in self._models.agents.items()
            )
            allowed |= quantities.common(wanted, quantities.total(*parts))
        _spend(self._over(taker.role, taker.owner), allowed, 1)
        return allowed

    def _over(self, role: Role, user: str) -> list[Allowance]:
        """Return what is left under each limit that binds the user's work. It may be negative."""
        ledger, found = self._ledger, []
        for holder, limits in limits_on(role, user) if ledger.roles.with_holdings else ():
            if holder not in self._left:
                left = self._left[holder] = dict(limits)
                spend(left, ledger.usage.held(*holder))
                if self._with_offers:
                    spend(left, ledger.in_offers.of(*holder))
            found.append(self._left[holder])
        return found


def _beyond_its_own(role: Role, agents: list[AgentLedger]) -> int:
    """Return how many GPUs these agents, all of the same models, have that the role does not."""
    held = (role.of_models.get(gpus.name_of(model), 0) for model in agents[0].gpu_models)
    return sum(agent.total.scalars["gpus"] for agent in agents) - min(held, default=0)


def _units_in(allowances: list[Allowance], size: Quantities, most: int) -> int:
    return max(0, min((units_allowed(each, size, most) for each in allowances), default=most))


def _spend(allowances: list[Allowance], size: Quantities, units: int) -> None:
    for allowance in allowances:
        spend(allowance, size, units)
