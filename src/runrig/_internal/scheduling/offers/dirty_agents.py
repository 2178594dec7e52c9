"""Which agents are worth another look, so that the allocator's work follows change."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator

from runrig._internal.scheduling.model import AgentLedger, FrameworkRole
from runrig._internal.scheduling.offers.eligibility import Eligibility

_FEW = 8


class DirtyAgents:
    """An agent is looked at when it changes. One that nobody wanted is set aside, and swept again
    when a framework role wakes: when it comes to want more, or quota comes to allow it more.
    """

    def __init__(self, eligibility: Eligibility) -> None:
        self._eligibility = eligibility
        self._changed: OrderedDict[AgentLedger, None] = OrderedDict()
        self._unwanted: OrderedDict[AgentLedger, None] = OrderedDict()
        self._scraps: dict[AgentLedger, None] = {}  # Below the master's minimum offer size.
        # With names, a framework role is awake only while quota leaves it room for one of them.
        self._woken: OrderedDict[FrameworkRole, set[str] | None] = OrderedDict()
        self._waking: dict[FrameworkRole, set[str] | None] = {}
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

    def only_candidates(self) -> list[FrameworkRole] | None:
        """If the latest agent came from a sweep for a few framework roles, those."""
        return list(self._woken) if self._sweeping and len(self._woken) <= _FEW else None

    def set_aside(self, agent: AgentLedger, *, scraps: bool) -> None:
        (self._scraps if scraps else self._unwanted)[agent] = None

    def drop_agent(self, agent: AgentLedger) -> None:
        for agents in (self._changed, self._unwanted, self._scraps):
            agents.pop(agent, None)

    def wake(self, framework_role: FrameworkRole, names: set[str] | None = None) -> None:
        _add_names(self._waking, framework_role, names)

    def _admit_waking(self) -> None:
        """Once for all that a framework role has done since, because its demand may be long."""
        for framework_role, names in self._waking.items():
            if self._eligibility.might_fit_now(framework_role):
                if self._eligibility.takes_scraps(framework_role):
                    self._unwanted.update(self._scraps)
                    self._scraps.clear()
                _add_names(self._woken, framework_role, names)
                self._left_to_sweep = len(self._unwanted)
        self._waking.clear()

    def drop_framework_role(self, framework_role: FrameworkRole) -> None:
        self._waking.pop(framework_role, None)
        self._woken.pop(framework_role, None)
        self._eligibility.held_back.pop(framework_role, None)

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
        for framework_role, names in list(held_back.items()):
            if self._eligibility.has_room(framework_role, names):
                self.wake(framework_role, held_back.pop(framework_role))

    def _anyone_awake(self) -> bool:
        while self._woken:
            framework_role, names = next(iter(self._woken.items()))
            if names is None or self._eligibility.has_room(framework_role, names):
                return True
            del self._woken[framework_role]
            self._eligibility.held_back.setdefault(framework_role, set()).update(names)
        return False


def _add_names(
    awake: dict[FrameworkRole, set[str] | None],
    framework_role: FrameworkRole,
    names: set[str] | None,
) -> None:
    earlier = awake.get(framework_role, set())
    awake[framework_role] = None if names is None or earlier is None else names | earlier
