"""The rule that charged usage equals a recount, whichever masters crashed.

While a leader has an agent, the recount is what the role tree had allocated, tick by tick, as far
as the leader's last checkpoint. Between that and the agent's return it goes by what really ran
there. That part has bounds, since a machine that fails too cannot tell all of it.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from runrig._internal.master.core.state import registry
from runrig._internal.master.core.state.agent_registry import AgentState
from runrig._internal.master.core.state.records import Agent
from runrig._internal.scheduling.usage.hourly import hours_of
from runrig._internal.simulation.faults.checker import require
from runrig._internal.simulation.faults.clock import Incarnation
from runrig._internal.simulation.faults.machine import Machine
from runrig._internal.simulation.faults.masters import MasterGroup, SimulatedMaster
from runrig._internal.simulation.faults.oracle import Oracle, TaskFacts
from runrig.wire.states import TERMINAL_TASK_STATES

_NOTICING_SECONDS = 0.1  # From a process's start or end until its agent knows.
_REMEMBERED_SECONDS = 30.0  # For how long an agent reports a task that is complete.


class _Sample(NamedTuple):
    """What a leader had after a tick."""

    at: float
    cpus: dict[str, int]  # By role.
    agents: dict[str, Incarnation | None]  # By id: its process, if it is connected.
    awaited: frozenset[str]
    reported_alive: set[str]  # The leader's own set.


class _Gap(NamedTuple):
    """A time in which an agent's work was in no ledger that lasted."""

    agent_id: str
    start: float
    end: float
    # These tasks count until the end. One may have exited, but its agent had not noticed.
    reported_alive: set[str]
    is_witnessed: bool  # One process of the agent was awake throughout.


class UsageRule:
    """Watches each leader, and compares the CPU time that the last has charged to each role."""

    def __init__(self, masters: MasterGroup, machines: list[Machine], oracle: Oracle) -> None:
        self._masters, self._oracle = masters, oracle
        self._machines = {machine.host: machine for machine in machines}
        self._terms: list[list[_Sample]] = []  # Each cut off at its last checkpoint.
        self._follow(masters.leader)
        masters.on_elected.append(self._follow)

    def check_at_rest(self, removed_roles: set[str]) -> None:
        """Check the charges, once all work is done."""
        meter = self._masters.leader.enter().cluster.ledger.usage
        self._terms[-1].append(self._terms[-1][-1]._replace(at=meter.now))
        charged, least = defaultdict[str, float](float), defaultdict[str, float](float)
        for (role, _), day in meter.days(0, math.inf):
            charged[role] += sum(hour.allocated.get("cpus", 0) for hour in hours_of(day))
        for term in self._terms:
            for sample, following in itertools.pairwise(term):
                for role, cpus in sample.cpus.items():
                    least[role] += cpus * (following.at - sample.at)
        most = least.copy()
        for gap in self._gaps():
            for task_id, facts in self._oracle.tasks.items():
                if facts.agent_id == gap.agent_id:
                    most[facts.role] += _most_in(gap, task_id, facts)
                    least[facts.role] += 0 if facts.role in removed_roles else _least_in(gap, facts)
        for role in sorted({*charged, *most}):
            require(
                least[role] - 1 <= charged[role] <= most[role] + 1,
                f"the usage of {role} differs from a recount: {charged[role] / 1000:.3f} CPU"
                f" seconds were charged, not {least[role] / 1000:.3f} to {most[role] / 1000:.3f}",
            )

    def _follow(self, leader: SimulatedMaster) -> None:
        if self._terms:
            cut = registry.USAGE_CHECKPOINT.read(self._masters.disk.records).get("", -math.inf)
            if kept := [sample for sample in self._terms.pop() if sample.at <= cut]:
                self._terms.append([*kept, kept[-1]._replace(at=cut)])
        samples: list[_Sample] = []
        self._terms.append(samples)

        def take_sample() -> None:
            sample = self._sample(leader)
            if not samples or sample[1:] != samples[-1][1:]:
                samples.append(sample)

        take_sample()
        leader.on_tick = take_sample

    def _sample(self, leader: SimulatedMaster) -> _Sample:
        cluster = leader.cluster
        roles = cluster.ledger.roles.by_name
        return _Sample(
            cluster.now,
            {name: role.allocated.get("cpus", 0) for name, role in roles.items()},
            {agent.id: self._process_of(agent) for agent in cluster.agents.values()},
            frozenset(cluster.agents_in(AgentState.RECOVERED)),
            leader.reported_alive,
        )

    def _process_of(self, agent: Agent) -> Incarnation | None:
        process = self._machines[agent.info.hostname].agent
        return None if agent.link is None else process.incarnation

    def _gaps(self) -> Iterator[_Gap]:
        last_seen: dict[str, tuple[float, Incarnation | None]] = {}  # Of agents yet to return.
        cut = 0.0
        for term in self._terms:
            for agent_id in term[0].awaited:
                last_seen.setdefault(agent_id, (cut, None))
            for before, sample in itertools.pairwise(term):
                for agent_id in before.awaited - sample.awaited:
                    start, was = last_seen.pop(agent_id)
                    if agent_id in sample.agents:
                        yield _gap(agent_id, start, was, sample)
            cut, final = term[-1].at, term[-1]
            last_seen = {key: seen for key, seen in last_seen.items() if key in final.awaited}
            last_seen |= {agent_id: (cut, was) for agent_id, was in final.agents.items()}


def _gap(agent_id: str, start: float, was: Incarnation | None, returned: _Sample) -> _Gap:
    is_witnessed = was is not None and was is returned.agents[agent_id] and was.awake_since <= start
    return _Gap(agent_id, start, returned.at, returned.reported_alive, is_witnessed)


def _most_in(gap: _Gap, task_id: str, facts: TaskFacts) -> float:
    """Return the usage of a task from its launch until it was said to have ended."""
    ends = [s.timestamp for s in facts.heard if s.uuid and s.state in TERMINAL_TASK_STATES]
    end = max(filter(None, ends), default=math.inf)
    if task_id in gap.reported_alive:
        end = gap.end
    of_executor = facts.executor_cpus * _overlap(gap, facts.launched_at, math.inf)
    return facts.cpus * _overlap(gap, facts.launched_at, end) + of_executor


def _least_in(gap: _Gap, facts: TaskFacts) -> float:
    """Return the usage of a task's process, if its agent must have told of it.

    A job's end is stored with a checkpoint, but here the queue has a disk of its own.
    """
    may_be_forgotten = gap.end - (0 if facts.is_of_job else _REMEMBERED_SECONDS)
    if not (gap.is_witnessed and facts.starts) or facts.ended_at < may_be_forgotten:
        return 0.0
    return facts.cpus * max(0, _overlap(gap, facts.started_at, facts.ended_at) - _NOTICING_SECONDS)


def _overlap(gap: _Gap, start: float, end: float) -> float:
    return max(0.0, min(gap.end, end) - max(gap.start, start))
