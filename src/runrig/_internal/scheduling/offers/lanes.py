"""The order in which `DirtyAgents` hands out agents: those without GPUs before those with.

Whatever a machine without GPUs can serve is thus served before a machine with GPUs is looked at,
and no request has to search for the better of the two.
"""

from collections import OrderedDict
from collections.abc import Iterator

from runrig._internal.scheduling.model import AgentLedger

_LOOKS_FOR_EACH_AGENT = 3  # In one turn: as it changes, in a sweep, and once to spare.
_LEAST_TURN = 100


class Lane:
    """The agents of one kind that have anything free, in the three sets of `dirty_agents`."""

    def __init__(self) -> None:
        self.changed: OrderedDict[AgentLedger, None] = OrderedDict()
        self.unwanted: OrderedDict[AgentLedger, None] = OrderedDict()
        self.below_minimum: dict[AgentLedger, None] = {}
        self.left_to_sweep = 0

    def start_sweep(self, *, with_small: bool) -> None:
        """Have each unwanted agent looked at once; `with_small`, those below the minimum too."""
        if with_small:
            self.unwanted.update(self.below_minimum)
            self.below_minimum.clear()
        self.left_to_sweep = len(self.unwanted)


class Lanes:
    """The two lanes, and which of them goes first.

    On an overloaded master the first lane is never empty, and GPUs would never be offered. So the
    two change places once the first has had a few looks at each of its agents.
    """

    def __init__(self) -> None:
        self.without_gpus, self.with_gpus = Lane(), Lane()
        self.in_order = (self.without_gpus, self.with_gpus)
        self._looks_left: int | None = None  # Of the first lane's turn, while the other waits.

    def of(self, agent: AgentLedger) -> Lane:
        return self.with_gpus if agent.has_gpus else self.without_gpus

    def agents(self) -> Iterator[AgentLedger]:
        """Yield all agents, those without GPUs first."""
        for lane in (self.without_gpus, self.with_gpus):
            yield from lane.changed
            yield from lane.unwanted
            yield from lane.below_minimum

    def note_look(self, lane: Lane) -> None:
        """Count a look at one of the lane's agents."""
        first, second = self.in_order
        if lane is second:
            self.restore_order()
        elif second.changed or second.left_to_sweep:
            if self._looks_left is None:
                agents = len(first.changed) + len(first.unwanted)
                self._looks_left = _LEAST_TURN + _LOOKS_FOR_EACH_AGENT * agents
            self._looks_left -= 1
            if not self._looks_left:
                self.in_order, self._looks_left = (second, first), None

    def restore_order(self) -> None:
        """Put the agents without GPUs first again, since nothing is kept waiting."""
        self.in_order, self._looks_left = (self.without_gpus, self.with_gpus), None
