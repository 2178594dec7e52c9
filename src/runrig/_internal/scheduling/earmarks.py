"""Room that is kept for one request until enough of it is free.

Without earmarks, what a finished or preempted task frees would go to the next small request, and a
large one would never fit. An earmark moves nothing in the ledger, so it needs no undoing: it is a
first call on what is available on its agents. A *claim* is an earmark for which tasks may be
preempted. Any other earmark only *gathers* room as tasks end.

Preemption rounds decide on earmarks, and `offers.delivery` turns them into offers.
"""

from collections.abc import Iterator

from runrig._internal.resources import NOTHING, Resources, quantities, unshared
from runrig._internal.scheduling.ledger import Ledger, count_units
from runrig._internal.scheduling.model import AgentLedger, Earmark, FrameworkRole


class Earmarks:
    """All earmarks. It keeps the agents' lists and the roles' sums in step with them."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._all: dict[Earmark, None] = {}

    def __iter__(self) -> Iterator[Earmark]:
        """Iterate over a copy, so that earmarks may end meanwhile."""
        return iter(list(self._all))

    def __bool__(self) -> bool:
        return bool(self._all)

    def set_units(self, earmark: Earmark, agent: AgentLedger, units: int) -> None:
        """Set its units on one agent. An earmark begins with its first and ends with its last."""
        request, change = earmark.request, units - earmark.units.get(agent, 0)
        if not change:
            return
        if units:
            earmark.units[agent] = units
            agent.earmarks[earmark] = None
        else:
            del earmark.units[agent], agent.earmarks[earmark]
        earmark.count += change
        amounts = quantities.times(agent.counted(request.need.resources), abs(change))
        update = quantities.add if change > 0 else quantities.subtract
        for role in request.framework_role.role.lineage[:-1]:
            update(role.earmarked, amounts)
        if not earmark.is_claim:  # A claim's room is held back already, as headroom.
            update(self._ledger.roles.root.earmarked, amounts)
        count_units(self._ledger.in_earmarks, request, agent, change)
        if earmark.count:
            request.earmark = earmark
            self._all[earmark] = None
        else:
            request.earmark = None
            del self._all[earmark]
        request.framework_role.demand.changed()


def in_order(agent: AgentLedger) -> list[Earmark]:
    """Return the agent's earmarks in the order in which they are served: claims, then by age."""
    return sorted(agent.earmarks, key=lambda earmark: not earmark.is_claim)


def gathered(earmark: Earmark, agent: AgentLedger) -> Resources:
    """Return what is free on the agent after the earmarks that come before this one."""
    free = agent.free
    for earlier in in_order(agent):
        if earlier is earmark:
            break
        free = _left_by(earlier, free, agent)
    return free


def units_ready(earmark: Earmark, agent: AgentLedger) -> int:
    """Return how many of its units on the agent fit there now."""
    return min(earmark.units[agent], earmark.units_in(gathered(earmark, agent), agent))


def unearmarked(free: Resources, agent: AgentLedger, taker: FrameworkRole | None) -> Resources:
    """Return what the agent's earmarks leave of `free` for `taker`.

    It may backfill the room that is only gathering for a request of its own.
    """
    for earmark in in_order(agent):
        if earmark.is_claim or earmark.request.framework_role is not taker:
            free = _left_by(earmark, free, agent)
    return free


def unclaimed(free: Resources, agent: AgentLedger) -> Resources:
    """Return what the claims on the agent leave of `free`."""
    for earmark in agent.earmarks:
        if earmark.is_claim:
            free = _left_by(earmark, free, agent)
    return free


def _left_by(earmark: Earmark, free: Resources, agent: AgentLedger) -> Resources:
    if earmark.request.implicit:  # Nobody knows what else its tasks will need.
        return NOTHING
    return free - unshared(earmark.part_for(free, agent, earmark.units[agent]))
