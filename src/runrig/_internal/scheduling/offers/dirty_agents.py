"""Which agents are worth another look, so that the allocator's work follows change.

An offer becomes possible in only two ways: an agent changes, or a framework *wakes*, which is to
say that it comes to want more, or quota comes to allow it more. So each open agent that has
anything free is in one of three sets:

- *changed*: it is looked at next, for everybody;
- *unwanted*: nobody took what it has. These are swept once each time that somebody wakes;
- *below the minimum*: it has less than the master's smallest offer. These join a sweep only for a
  framework that takes less.

Agents with GPUs are kept apart from the others, and are looked at after them (`lanes`).
"""

from collections import OrderedDict
from collections.abc import Iterator

from runrig._internal.scheduling.model import AgentLedger, FrameworkRole
from runrig._internal.scheduling.offers.eligibility import Eligibility
from runrig._internal.scheduling.offers.lanes import Lanes
from runrig._internal.scheduling.quota import Want

_FEW_FRAMEWORKS = 8  # Quicker to ask one by one than to walk the fair order.

# Frameworks that are awake. One that has a set of wants was woken by quota, and is awake only
# while quota leaves it room for one of them.
_Awake = dict[FrameworkRole, set[Want] | None]


class DirtyAgents:
    """The allocator's work list. It is true while there is anything to look at."""

    def __init__(self, eligibility: Eligibility) -> None:
        self._eligibility = eligibility
        self._lanes = Lanes()
        self._waking: _Awake = {}  # Those who have yet to be checked for a sweep.
        self._woken: _Awake = OrderedDict()  # Those whom the present sweep is for.
        self._is_sweeping = False
        self._recheck_quota = False
        self.version = 0  # Rises whenever anyone might have come to fit anywhere.

    def __bool__(self) -> bool:
        return bool(
            self._lanes.without_gpus.changed
            or self._lanes.with_gpus.changed
            or self._waking
            or self._woken
            or (self._recheck_quota and self._eligibility.waiting_for_quota)
        )

    def agent_changed(self, agent: AgentLedger) -> None:
        """Have the agent looked at, if it is open."""
        self.version += 1
        if agent.open and agent not in (lane := self._lanes.of(agent)).changed:
            lane.unwanted.pop(agent, None)
            lane.below_minimum.pop(agent, None)
            lane.changed[agent] = None

    def quota_changed(self) -> None:
        """Note that quota may now allow somebody more."""
        self.version += 1
        self._recheck_quota = True

    def freed(self, agent: AgentLedger) -> None:
        """Note that resources came free on the agent, and so under somebody's quota too."""
        self.agent_changed(agent)
        self._recheck_quota = True

    def set_aside(self, agent: AgentLedger, *, below_minimum: bool) -> None:
        """Leave an agent that nobody wanted until it changes or somebody wakes."""
        lane = self._lanes.of(agent)
        (lane.below_minimum if below_minimum else lane.unwanted)[agent] = None

    def drop_agent(self, agent: AgentLedger) -> None:
        """Forget the agent. Call this before it gains or loses its GPUs, and with them its lane."""
        lane = self._lanes.of(agent)
        for agents in (lane.changed, lane.unwanted, lane.below_minimum):
            if agent in agents:
                del agents[agent]

    def wake(self, framework_role: FrameworkRole, wants: set[Want] | None = None) -> None:
        """Have the unwanted agents swept for it; with `wants`, only while quota allows any."""
        _add(self._waking, framework_role, wants)

    def drop_framework_role(self, framework_role: FrameworkRole) -> None:
        self._waking.pop(framework_role, None)
        self._woken.pop(framework_role, None)
        self._eligibility.waiting_for_quota.pop(framework_role, None)

    def with_anything_free(self) -> Iterator[AgentLedger]:
        """Return every open agent that may have free resources, but the one being looked at."""
        return self._lanes.agents()

    def next_agent(self) -> AgentLedger | None:
        """Remove and return the next agent to look at: a changed one, or else one of a sweep."""
        for lane in self._lanes.in_order:
            self._is_sweeping = not lane.changed
            if lane.changed:
                self._lanes.note_look(lane)
                return lane.changed.popitem(last=False)[0]
            if self._recheck_quota:
                self._recheck_quota = False
                self._wake_those_that_quota_allows()
            self._start_sweep_for_waking()
            if lane.left_to_sweep and lane.unwanted and self._anyone_awake():
                lane.left_to_sweep -= 1
                self._lanes.note_look(lane)
                return lane.unwanted.popitem(last=False)[0]
            lane.left_to_sweep = 0
        self._lanes.restore_order()
        self._woken.clear()
        return None

    def only_candidates(self) -> list[FrameworkRole] | None:
        """If the latest agent came from a sweep for only a few frameworks, return those."""
        if self._is_sweeping and len(self._woken) <= _FEW_FRAMEWORKS:
            return list(self._woken)
        return None

    def _wake_those_that_quota_allows(self) -> None:
        waiting = self._eligibility.waiting_for_quota
        for framework_role, wants in list(waiting.items()):
            if self._eligibility.quota_has_room(framework_role, wants):
                self.wake(framework_role, waiting.pop(framework_role))

    def _start_sweep_for_waking(self) -> None:
        """Start the sweep afresh for each waking framework that might fit somewhere.

        The check is made here, and not at each `wake`, because a demand may be long.
        """
        for framework_role, wants in self._waking.items():
            if self._eligibility.might_fit_now(framework_role):
                with_small = self._eligibility.takes_less_than_minimum(framework_role)
                self._lanes.with_gpus.start_sweep(with_small=with_small)
                if not _wants_only_gpu_agents(framework_role):
                    self._lanes.without_gpus.start_sweep(with_small=with_small)
                _add(self._woken, framework_role, wants)
        self._waking.clear()

    def _anyone_awake(self) -> bool:
        """Return whether the sweep should go on. Those whom quota stops go back to waiting."""
        while self._woken:
            framework_role, wants = next(iter(self._woken.items()))
            if wants is None or self._eligibility.quota_has_room(framework_role, wants):
                return True
            del self._woken[framework_role]
            self._eligibility.wait_for_quota(framework_role, wants)
        return False


def _wants_only_gpu_agents(framework_role: FrameworkRole) -> bool:
    return framework_role.preferences.demand_driven and "gpus" in framework_role.demand.least


def _add(awake: _Awake, framework_role: FrameworkRole, wants: set[Want] | None) -> None:
    """Add a framework, or widen its entry. None, for no condition, is the widest."""
    earlier = awake.get(framework_role, set())
    awake[framework_role] = None if wants is None or earlier is None else wants | earlier
