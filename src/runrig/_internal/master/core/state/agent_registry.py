"""An agent's life: one record, one state, and one table of the moves between states.

    UNKNOWN --> CONNECTED <--> DISCONNECTED --> UNREACHABLE --> GONE --> UNKNOWN
                  ^   ^                           ^   |
                  |   +------- RECOVERED ---------+   |
                  +-----------------------------------+

A removal may also skip ahead to GONE or UNKNOWN. Every change of state goes through
`AgentRegistry._move`, which raises for a move that is not in `_MOVES`. Who decides on each:

- CONNECTED: `agents.admission`, for an agent that registers.
- DISCONNECTED: `agents.links`, when its link closes. It keeps its tasks, but is not offered.
- UNREACHABLE: `agents.liveness.Liveness._mark_unreachable`, when it has missed its pings, or has
  not returned to a new master in time. Its tasks are given up, but it may come back with them.
- GONE: `agents.removal`, at an operator's word. It is shut down if it comes back.
- UNKNOWN: `agents.removal`, when it leaves or is replaced; `agents.liveness`, when an UNREACHABLE
  or GONE record has grown old. An agent in this state has no record.

The disk does not tell CONNECTED from DISCONNECTED, and a new master finds both as RECOVERED. Any
other move is committed first, with the writes that this module makes for it, and applied after.

A cordon is not a state. An operator may set one on any agent that can still register, and it lasts
through the moves among those states.
"""

import enum
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from runrig._internal.base.logs import Logger
from runrig._internal.master.core.state import registry
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.records import Agent, AgentLocation, Cordon
from runrig._internal.master.core.state.registry import Changeset
from runrig._internal.resources.names import id_problem
from runrig.wire import mesos

MAX_FORMER_IDS = 4096

_log = Logger(__name__)


class AgentState(enum.StrEnum):
    """Where an agent is in its life."""

    UNKNOWN = enum.auto()  # Never admitted, removed, or forgotten.
    RECOVERED = enum.auto()  # An earlier master admitted it, and this one waits for it.
    CONNECTED = enum.auto()
    DISCONNECTED = enum.auto()
    UNREACHABLE = enum.auto()
    GONE = enum.auto()


_REMOVED = {AgentState.UNREACHABLE, AgentState.GONE, AgentState.UNKNOWN}
_MOVES: Mapping[AgentState, set[AgentState]] = {
    AgentState.UNKNOWN: {AgentState.CONNECTED},
    AgentState.RECOVERED: {AgentState.CONNECTED, *_REMOVED},
    AgentState.CONNECTED: {AgentState.DISCONNECTED},  # Also before it is removed or readmitted.
    AgentState.DISCONNECTED: {AgentState.CONNECTED, *_REMOVED},
    AgentState.UNREACHABLE: {AgentState.CONNECTED, AgentState.GONE, AgentState.UNKNOWN},
    AgentState.GONE: {AgentState.UNKNOWN},
}


@dataclass(eq=False, slots=True)
class AgentRecord:
    """An agent's state, and what is known of it in that state."""

    id: str
    state: AgentState
    since: float
    info: mesos.AgentInfo | None  # None if GONE. The first release kept none if UNREACHABLE.


class AgentRegistry:
    """The record of every agent that the master knows of. Its indexes are for others to read."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.records: dict[str, AgentRecord] = {}
        # In the order in which they entered it. An OrderedDict drops its oldest cheaply.
        self.by_state: dict[AgentState, dict[str, AgentRecord]] = {
            AgentState.RECOVERED: {},
            AgentState.CONNECTED: {},
            AgentState.DISCONNECTED: {},
            AgentState.UNREACHABLE: OrderedDict(),
            AgentState.GONE: OrderedDict(),
        }
        self.registered: dict[str, Agent] = {}  # Those that are CONNECTED or DISCONNECTED.
        self.by_link: dict[int, Agent] = {}
        self.by_location: dict[AgentLocation, Agent] = {}
        self.cordons: dict[str, Cordon] = {}
        self._successors: dict[str, dict[Agent, None]] = {}  # By an id that they had before.
        self._registering: Counter[str] = Counter()

    def recover(self, stored: Mapping[str, bytes]) -> None:
        """Load the records. Writes that crossed can leave two for an agent, and GONE then wins."""
        for agent_id, since in registry.GONE_AGENTS.read_oldest_first(stored).items():
            self._add(AgentRecord(agent_id, AgentState.GONE, since, None))
        for agent_id, info in registry.AGENTS.read(stored).items():
            if agent_id not in self.records:
                self._add(AgentRecord(agent_id, AgentState.RECOVERED, self._context.now, info))
        infos = registry.UNREACHABLE_INFOS.read(stored)
        for agent_id, since in registry.UNREACHABLE_AGENTS.read_oldest_first(stored).items():
            if agent_id not in self.records:
                self._add(AgentRecord(agent_id, AgentState.UNREACHABLE, since, infos.get(agent_id)))
        self.cordons.update(registry.CORDONS.read(stored))

    # Reading

    def state_of(self, agent_id: str) -> AgentState:
        record = self.records.get(agent_id)
        return record.state if record else AgentState.UNKNOWN

    def is_known(self, agent_id: str) -> bool:
        """Return whether the agent is registered, or is on record and may register again."""
        return self.state_of(agent_id) not in (AgentState.UNKNOWN, AgentState.GONE)

    def is_active(self, agent: Agent) -> bool:
        """Return whether the agent is connected, and has no cordon."""
        return agent.link is not None and agent.id not in self.cordons

    def info_of(self, agent_id: str) -> mesos.AgentInfo | None:
        record = self.records.get(agent_id)
        return record.info if record else None

    def is_admitted_as(self, agent_id: str, info: mesos.AgentInfo) -> bool:
        """Return whether the disk has the agent as admitted, and with just this info."""
        record = self.records.get(agent_id)
        return record is not None and record.state not in _REMOVED and record.info == info

    # Moves

    def connect(self, agent: Agent, link: int) -> None:
        """Move an agent to CONNECTED."""
        self._move(agent.id, AgentState.CONNECTED, agent.info)
        agent.link = link
        self.registered[agent.id] = self.by_link[link] = self.by_location[agent.location] = agent

    def disconnect(self, agent: Agent) -> None:
        """Move an agent to DISCONNECTED."""
        self._move(agent.id, AgentState.DISCONNECTED, agent.info)
        assert agent.link is not None
        del self.by_link[agent.link]
        agent.link, agent.is_backed_up = None, False

    def remove(self, agent_id: str, state: AgentState) -> None:
        """Move an agent to UNREACHABLE, GONE or UNKNOWN. Only the first keeps info and cordon."""
        may_return = state is AgentState.UNREACHABLE
        self._move(agent_id, state, self.info_of(agent_id) if may_return else None)
        if not may_return:
            self.cordons.pop(agent_id, None)
        if agent := self.registered.pop(agent_id, None):
            self.vacate_location(agent)
            self.set_former_ids(agent, ())

    def _move(self, agent_id: str, state: AgentState, info: mesos.AgentInfo | None) -> None:
        """Replace the agent's record, so that a record's identity tells whether it has moved."""
        before = self.state_of(agent_id)
        if state not in _MOVES[before]:
            raise AssertionError(f"agent {agent_id} cannot go from {before.name} to {state.name}")
        if before is not AgentState.UNKNOWN:
            del self.records[agent_id], self.by_state[before][agent_id]
        if state is not AgentState.UNKNOWN:
            self._add(AgentRecord(agent_id, state, self._context.now, info))
        self._context.outbox.changes.agents[agent_id] = None

    def _add(self, record: AgentRecord) -> None:
        self.records[record.id] = self.by_state[record.state][record.id] = record

    # The writes that must precede a move

    def admission_writes(self, agent_id: str, info: mesos.AgentInfo) -> Changeset:
        return registry.AGENTS.put(agent_id, info) | _delete_unreachable(agent_id)

    def removal_writes(self, agent_id: str, state: AgentState) -> Changeset:
        """Return the writes for `remove`.

        If the new state has --registry_max_agent_count records, its oldest is forgotten at once.
        """
        writes, now = registry.AGENTS.delete(agent_id), self._context.now
        if state is AgentState.UNREACHABLE:
            writes |= self._make_room(state) | registry.UNREACHABLE_AGENTS.put(agent_id, now)
            if info := self.info_of(agent_id):
                writes |= registry.UNREACHABLE_INFOS.put(agent_id, info)
            return writes
        writes |= _delete_unreachable(agent_id) | registry.CORDONS.delete(agent_id)
        if state is AgentState.GONE:
            writes |= self._make_room(state) | registry.GONE_AGENTS.put(agent_id, now)
        return writes

    def expiry_writes(self, record: AgentRecord) -> Changeset:
        """Return the writes that forget an UNREACHABLE or GONE agent."""
        writes = _delete_unreachable(record.id) | registry.CORDONS.delete(record.id)
        if record.state is AgentState.GONE:
            writes |= registry.GONE_AGENTS.delete(record.id)
        return writes

    def _make_room(self, state: AgentState) -> Changeset:
        """Forget the oldest records in a state until one more fits, and return the writes."""
        writes: Changeset = {}
        most = self._context.settings.registry_max_agent_count
        for agent_id in registry.to_evict(self.by_state[state], most):
            writes |= self.expiry_writes(self.records[agent_id])
            self.remove(agent_id, AgentState.UNKNOWN)
        return writes

    # What lies beside the state

    def set_cordon(self, agent_id: str, cordon: Cordon | None) -> None:
        if cordon:
            self.cordons[agent_id] = cordon
        else:
            self.cordons.pop(agent_id, None)
        self._context.outbox.changes.agents[agent_id] = None

    def vacate_location(self, agent: Agent) -> None:
        """Take the agent out of `by_location`, unless a successor is already there."""
        if self.by_location.get(agent.location) is agent:
            del self.by_location[agent.location]

    def is_registering(self, agent_id: str) -> bool:
        """Return whether a registration under that id waits to be admitted or refused."""
        return agent_id in self._registering

    def begin_registration(self, agent_id: str) -> None:
        self._registering[agent_id] += 1

    def end_registration(self, agent_id: str) -> None:
        self._registering[agent_id] -= 1
        if not self._registering[agent_id]:
            del self._registering[agent_id]

    # Former ids, by which output is found that was stored under an id its agent no longer has

    def set_former_ids(self, agent: Agent, ids: tuple[str, ...]) -> None:
        """Replace the ids that the agent answers for, besides its own."""
        if not (ids or agent.former_ids):
            return
        for name in agent.former_ids:
            del self._successors[name][agent]
            if not self._successors[name]:
                del self._successors[name]
            self._context.outbox.changes.agents[name] = None
        if len(ids) > MAX_FORMER_IDS:
            _log.warning(
                "Agent {agent_id} names over {} former ids; ignoring the rest",
                MAX_FORMER_IDS,
                agent_id=agent.id,
            )
        valid = (name for name in ids[:MAX_FORMER_IDS] if not id_problem(name, "id"))
        agent.former_ids = tuple(dict.fromkeys(valid))
        for name in agent.former_ids:
            self._successors.setdefault(name, {})[agent] = None
            self._context.outbox.changes.agents[name] = None

    def agent_for(self, agent_id: str) -> Agent | None:
        """Return the agent of that id, or else the latest that had it. A connected one comes first.

        While the id is on record, a copy of its work directory does not answer for it, since that
        lacks the later output. A successor with another host name is taken for a copy.
        """
        own = [self.registered[agent_id]] if agent_id in self.registered else []
        info = self.info_of(agent_id)
        successors = [
            agent
            for agent in reversed(self._successors.get(agent_id, {}))
            if info is None or (agent.info.hostname == info.hostname and not agent.is_copy)
        ]
        return min([*own, *successors], key=lambda agent: agent.link is None, default=None)

    def is_lost(self, record: AgentRecord) -> bool:
        """Return whether it is RECOVERED, or UNREACHABLE and not back under a new id."""
        if record.state is AgentState.UNREACHABLE:
            return record.id not in self._successors or not self.agent_for(record.id)
        return record.state is AgentState.RECOVERED


def _delete_unreachable(agent_id: str) -> Changeset:
    infos = registry.UNREACHABLE_INFOS.delete(agent_id)
    return registry.UNREACHABLE_AGENTS.delete(agent_id) | infos
