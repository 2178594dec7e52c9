"""Room that is kept for one request until all of it is there.

An earmark moves nothing in the ledger. It is a first call on what is available on its agents.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from runrig._internal.resources import NOTHING, Resources, quantities, unshared
from runrig._internal.scheduling.fitting import part_for, units_in
from runrig._internal.scheduling.ledger import Ledger
from runrig._internal.scheduling.model import AgentLedger, FrameworkRole, ResourceRequest


@dataclass(eq=False, slots=True)
class Earmark:
    request: ResourceRequest
    is_claim: bool  # Tasks may be preempted for it. Otherwise it only waits for them to end.
    units: dict[AgentLedger, int] = field(default_factory=dict)
    count: int = 0

    def gathered_on(self, agent: AgentLedger) -> Resources:
        """What is available there after the earmarks that come first."""
        free = agent.available + agent.shared
        for earlier in in_order(agent):
            if earlier is self:
                break
            free = earlier.leaves_of(free, agent)
        return free

    def ready_on(self, agent: AgentLedger) -> int:
        return min(self.units[agent], units_in(self.gathered_on(agent), self.request))

    def leaves_of(self, free: Resources, agent: AgentLedger) -> Resources:
        if self.request.implied:  # Nobody knows what else its tasks will need.
            return NOTHING
        return free - unshared(part_for(free, self.request, self.units[agent]))


def in_order(agent: AgentLedger) -> list[Earmark]:
    return sorted(agent.earmarks, key=lambda earmark: not earmark.is_claim)


def unearmarked(
    free: Resources, agent: AgentLedger, framework_role: FrameworkRole | None
) -> Resources:
    """A framework may backfill the room that is only gathering for it, within the same role."""
    for earmark in in_order(agent):
        if earmark.is_claim or earmark.request.framework_role is not framework_role:
            free = earmark.leaves_of(free, agent)
    return free


def unclaimed(free: Resources, agent: AgentLedger) -> Resources:
    for earmark in agent.earmarks:
        if earmark.is_claim:
            free = earmark.leaves_of(free, agent)
    return free


class Earmarks:
    """Keeps the agents' lists and the roles' sums in step with the earmarks."""

    def __init__(self, ledger: Ledger) -> None:
        self._roles = ledger.roles
        self._all: dict[Earmark, None] = {}

    def __iter__(self) -> Iterator[Earmark]:
        return iter(list(self._all))

    def __bool__(self) -> bool:
        return bool(self._all)

    def set_units(self, earmark: Earmark, agent: AgentLedger, units: int) -> None:
        request, change = earmark.request, units - earmark.units.get(agent, 0)
        if not change:
            return
        if units:
            earmark.units[agent] = units
            agent.earmarks[earmark] = None
        else:
            del earmark.units[agent], agent.earmarks[earmark]
        earmark.count += change
        amounts = quantities.times(request.need.resources.scalars, abs(change))
        sums = [role.earmarked for role in request.framework_role.role.lineage[:-1]]
        for total in sums if earmark.is_claim else [*sums, self._roles.root.earmarked]:
            (quantities.add if change > 0 else quantities.subtract)(total, amounts)
        if earmark.count:
            request.earmark, self._all[earmark] = earmark, None
        else:
            request.earmark = None
            del self._all[earmark]
        request.framework_role.demand.changed()
