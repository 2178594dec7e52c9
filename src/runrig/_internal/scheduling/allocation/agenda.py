"""Which agents are worth another look, so that the allocator's work follows change."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator

from runrig._internal.scheduling.allocation.bidder import Bidder
from runrig._internal.scheduling.allocation.eligibility import Eligibility
from runrig._internal.scheduling.allocation.ledger import AgentLedger

_FEW = 8


class Agenda:
    """An agent is looked at when it changes. One that nobody wanted is set aside, and swept again
    when a bidder wakes: when it comes to want more, or quota comes to allow it more.
    """

    def __init__(self, eligibility: Eligibility) -> None:
        self._eligibility = eligibility
        self._changed: OrderedDict[AgentLedger, None] = OrderedDict()
        self._unwanted: OrderedDict[AgentLedger, None] = OrderedDict()
        self._scraps: dict[AgentLedger, None] = {}  # Below the master's minimum offer size.
        # With names, a bidder is awake only while quota leaves it room for one of them.
        self._woken: OrderedDict[Bidder, set[str] | None] = OrderedDict()
        self._waking: dict[Bidder, set[str] | None] = {}
        self._left_to_sweep = 0
        self._room_grew = self._sweeping = False
        self.version = 0  # Moves on whenever anyone might have come to fit anywhere.

    def __bool__(self) -> bool:
        return bool(
            self._changed
            or self._waking
            or self._woken
            or (self._room_grew and self._eligibility.held_back)
        )

    def agent_changed(self, agent: AgentLedger) -> None:
        self.version += 1
        if agent.open and agent not in self._changed:
            self._unwanted.pop(agent, None)
            self._scraps.pop(agent, None)
            self._changed[agent] = None

    def room_grew(self) -> None:
        self.version += 1
        self._room_grew = True

    def freed(self, agent: AgentLedger) -> None:
        self.agent_changed(agent)
        self._room_grew = True

    def with_anything_free(self) -> Iterator[AgentLedger]:
        return itertools.chain(self._changed, self._unwanted, self._scraps)

    def only_candidates(self) -> list[Bidder] | None:
        """If the latest agent came from a sweep for a few bidders, those."""
        return list(self._woken) if self._sweeping and len(self._woken) <= _FEW else None

    def set_aside(self, agent: AgentLedger, *, scraps: bool) -> None:
        (self._scraps if scraps else self._unwanted)[agent] = None

    def drop_agent(self, agent: AgentLedger) -> None:
        for agents in (self._changed, self._unwanted, self._scraps):
            agents.pop(agent, None)

    def wake(self, bidder: Bidder, names: set[str] | None = None) -> None:
        _add_names(self._waking, bidder, names)

    def _admit_waking(self) -> None:
        """Once for all that a bidder has done since, because its demand may be long."""
        for bidder, names in self._waking.items():
            if self._eligibility.might_fit_now(bidder):
                if self._eligibility.takes_scraps(bidder):
                    self._unwanted.update(self._scraps)
                    self._scraps.clear()
                _add_names(self._woken, bidder, names)
                self._left_to_sweep = len(self._unwanted)
        self._waking.clear()

    def drop_bidder(self, bidder: Bidder) -> None:
        self._waking.pop(bidder, None)
        self._woken.pop(bidder, None)
        self._eligibility.held_back.pop(bidder, None)

    def next_agent(self) -> AgentLedger | None:
        self._sweeping = not self._changed
        if self._changed:
            return self._changed.popitem(last=False)[0]
        if self._room_grew:
            self._room_grew = False
            self._wake_held_back()
        self._admit_waking()
        if self._left_to_sweep and self._unwanted and self._anyone_awake():
            self._left_to_sweep -= 1
            return self._unwanted.popitem(last=False)[0]
        self._woken.clear()
        return None

    def _wake_held_back(self) -> None:
        held_back = self._eligibility.held_back
        for bidder, names in list(held_back.items()):
            if self._eligibility.has_room(bidder, names):
                self.wake(bidder, held_back.pop(bidder))

    def _anyone_awake(self) -> bool:
        while self._woken:
            bidder, names = next(iter(self._woken.items()))
            if names is None or self._eligibility.has_room(bidder, names):
                return True
            del self._woken[bidder]
            self._eligibility.held_back.setdefault(bidder, set()).update(names)
        return False


def _add_names(
    awake: dict[Bidder, set[str] | None], bidder: Bidder, names: set[str] | None
) -> None:
    earlier = awake.get(bidder, set())
    awake[bidder] = None if names is None or earlier is None else names | earlier
