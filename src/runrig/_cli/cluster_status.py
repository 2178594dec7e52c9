"""Agents and frameworks, as `runrig status` shows them."""

from collections import Counter
from dataclasses import asdict, dataclass

from runrig._cli.amounts import Amounts, amount_text, amounts_text
from runrig._cli.hosts import Agent, id_of
from runrig._cli.jobs.phrases import time_text
from runrig._cli.tables import printable, table
from runrig.client import ClientError, Operator, totals
from runrig.jobs._client.connection import quoted
from runrig.jobs._client.transport import Transport
from runrig.wire import mesos
from runrig.wire.master import Response
from runrig.wire.states import TERMINAL_TASK_STATES

_DRAINED = "Its agent is being drained"


@dataclass(frozen=True)
class _AgentStatus:
    id: str
    hostname: str
    state: str
    connected: bool
    drain_seconds_left: float | None  # Until its tasks are killed.
    tasks: int
    total: Amounts
    allocated: Amounts
    offered: Amounts
    problem: str | None = None  # Why it takes no new job.


@dataclass(frozen=True)
class _FrameworkStatus:
    id: str
    name: str
    roles: list[str]
    state: str
    tasks: int
    allocated: Amounts
    offered: Amounts


class ClusterStatus:
    def __init__(self, operator: Operator, transport: Transport) -> None:
        state = operator.state()
        tasks = state.get_tasks.tasks if state.get_tasks else ()
        live = [task for task in tasks if task.state not in TERMINAL_TASK_STATES]
        listed = state.get_agents or Response.GetAgents()
        is_draining = any(agent.drain_info for agent in listed.agents)
        deadlines = _drain_deadlines(operator) if is_draining else {}
        self._agents = _agents(listed, live, deadlines, transport)
        self._frameworks = _frameworks(state.get_frameworks or Response.GetFrameworks(), live)

    def document(self) -> dict[str, object]:
        return {
            "agents": [*map(asdict, self._agents)],
            "frameworks": [*map(asdict, self._frameworks)],
        }

    def text(self) -> str:
        agents = _agents_table(self._agents) if self._agents else "No agents."
        return f"{agents}\n\n{_frameworks_table(self._frameworks)}" if self._frameworks else agents


def _drain_deadlines(operator: Operator) -> dict[mesos.AgentID, float | None]:
    victims = operator.preemption().victims
    return {victim.agent_id: victim.seconds_left for victim in victims if victim.reason == _DRAINED}


def _agents(
    listed: Response.GetAgents,
    tasks: list[mesos.Task],
    deadlines: dict[mesos.AgentID, float | None],
    transport: Transport,
) -> list[_AgentStatus]:
    counts = Counter(task.agent_id for task in tasks)
    agents = [
        _AgentStatus(
            id_of(agent).value,
            agent.agent_info.hostname,
            _agent_state(agent),
            _is_connected(agent, transport),
            deadlines.get(id_of(agent)),
            counts[id_of(agent)],
            dict(totals(agent.total_resources)),
            dict(totals(agent.allocated_resources)),
            dict(totals(agent.offered_resources)),
            agent.problem,
        )
        for agent in listed.agents
    ]
    agents += [
        _AgentStatus(
            info.id.value,
            info.hostname,
            "awaited",
            False,
            None,
            0,
            dict(totals(info.resources)),
            {},
            {},
        )
        for info in listed.recovered_agents
        if info.id
    ]
    return sorted(agents, key=lambda agent: (agent.hostname, agent.id))


def _is_connected(agent: Agent, transport: Transport) -> bool:
    """Mesos's `active` is false for any that is deactivated, so the way to those is tried."""
    if not agent.deactivated:
        return agent.active
    try:
        transport.request(f"/agents/{quoted(id_of(agent).value)}/health", patience=0)
    except ClientError as error:
        return error.status not in (None, 404, 503)
    return True


def _agent_state(agent: Agent) -> str:
    if agent.drain_info:
        return agent.drain_info.state.lower()
    if agent.deactivated:
        return "draining" if agent.allocated_resources else "drained"
    return "active" if agent.active else "disconnected"


def _frameworks(listed: Response.GetFrameworks, tasks: list[mesos.Task]) -> list[_FrameworkStatus]:
    counts = Counter(task.framework_id for task in tasks)
    frameworks = [
        _FrameworkStatus(
            info.id.value,
            info.name,
            list(info.roles or [info.role or "*"]),
            "connected" if framework.connected else "disconnected",
            counts[info.id],
            dict(totals(framework.allocated_resources)),
            dict(totals(framework.offered_resources)),
        )
        for framework in listed.frameworks
        if (info := framework.framework_info).id
    ]
    return sorted(frameworks, key=lambda framework: (framework.name, framework.id))


def _agents_table(agents: list[_AgentStatus]) -> str:
    names = [
        name for name in ("cpus", "mem", "disk", "gpus") if any(name in a.total for a in agents)
    ]
    rows = [
        [
            agent.hostname,
            _state_text(agent),
            str(agent.tasks),
            *(_allocated_of_total(agent, name) for name in names),
            agent.id,
        ]
        for agent in agents
    ]
    problems = [
        printable(f"{a.hostname} takes no new job: {a.problem}") for a in agents if a.problem
    ]
    return "\n".join(
        [table(["AGENT", "STATE", "TASKS", *map(str.upper, names), "ID"], rows), *problems]
    )


def _state_text(agent: _AgentStatus) -> str:
    words = [agent.state]
    if agent.drain_seconds_left is not None:
        words.append(f"{time_text(agent.drain_seconds_left)} left")
    if not agent.connected and agent.state in ("draining", "drained"):
        words.append("disconnected")
    return ", ".join(words)


def _allocated_of_total(agent: _AgentStatus, name: str) -> str:
    if name not in agent.total:
        return ""
    allocated = amount_text(name, agent.allocated.get(name, 0))
    return f"{allocated}/{amount_text(name, agent.total[name])}"


def _frameworks_table(frameworks: list[_FrameworkStatus]) -> str:
    rows = [
        [
            framework.name,
            ",".join(framework.roles),
            framework.state,
            str(framework.tasks),
            amounts_text(framework.allocated),
            amounts_text(framework.offered),
            framework.id,
        ]
        for framework in frameworks
    ]
    return table(["FRAMEWORK", "ROLES", "STATE", "TASKS", "ALLOCATED", "OFFERED", "ID"], rows)
