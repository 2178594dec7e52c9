"""Agents and frameworks, as `runrig status` shows them."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from runrig._internal.base.units import short_duration_text
from runrig._internal.cli.amounts import Amounts, amount_text, amounts_text
from runrig._internal.cli.cluster.operator import Agent, LostAgent, id_of, is_connected
from runrig._internal.cli.jobs.phrases import set_aside_text
from runrig._internal.cli.output import printable, table
from runrig._internal.jobs.client.queue import Document
from runrig._internal.jobs.client.transport import Transport
from runrig._internal.resources import gpus
from runrig.client import Operator, totals
from runrig.wire import mesos
from runrig.wire.master import Response
from runrig.wire.states import TERMINAL_TASK_STATES


@dataclass(frozen=True)
class _AgentStatus:
    """One agent's row. The fields are those of --json."""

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
    failed_gpus: tuple[str, ...] = ()
    drain_reason: str | None = None
    is_drained: bool = False  # It is out of service, or on its way there.
    down_since: float | None = None
    gpu_models: tuple[str, ...] = ()
    gpu_mem_mb: int | None = None  # Of one GPU, as `--gpu-mem` counts it.


@dataclass(frozen=True)
class _FrameworkStatus:
    """One framework's row. The fields are those of --json."""

    id: str
    name: str
    roles: list[str]
    state: str
    tasks: int
    allocated: Amounts
    offered: Amounts


class ClusterOverview:
    """The agents and frameworks, read from the master once."""

    def __init__(self, operator: Operator, transport: Transport) -> None:
        state = operator.state()
        tasks = state.get_tasks.tasks if state.get_tasks else ()
        live = [task for task in tasks if task.state not in TERMINAL_TASK_STATES]
        listed = state.get_agents or Response.GetAgents()
        deadlines = _drain_deadlines(operator, listed)
        agents = [*map(_lost, operator.lost_agents()), *_agents(listed, live, deadlines, transport)]
        self._agents = sorted({a.id: a for a in agents}.values(), key=lambda a: (a.hostname, a.id))
        self._frameworks = _frameworks(state.get_frameworks or Response.GetFrameworks(), live)

    def document(self) -> dict[str, object]:
        return {
            "agents": [*map(asdict, self._agents)],
            "frameworks": [*map(asdict, self._frameworks)],
        }

    def text(self, jobs: Sequence[Document]) -> str:
        """Return the tables, with notes on agents that have problems or that `jobs` avoid."""
        notes = map(printable, [*_remarks(self._agents), *_set_aside(jobs)])
        # The master does not list the tasks of a job that is seen in outline.
        tasks = "YOUR-TASKS" if any(job.get("outline") for job in jobs) else "TASKS"
        text = "No agents."
        if self._agents:
            text = "\n".join([_agents_table(self._agents, tasks), *notes])
        if self._frameworks:
            text += f"\n\n{_frameworks_table(self._frameworks, tasks)}"
        return text


def _drain_deadlines(
    operator: Operator, listed: Response.GetAgents
) -> dict[mesos.AgentID, float | None]:
    """Return the seconds until the kill, for each agent whose drain has a deadline and tasks.

    All victims on a draining agent are the drain's, since no role claims room there.
    """
    draining = {id_of(a) for a in listed.agents if a.drain_info}
    victims = operator.preemption().victims if draining else ()
    return {each.agent_id: each.seconds_left for each in victims if each.agent_id in draining}


def _agents(
    listed: Response.GetAgents,
    tasks: list[mesos.Task],
    deadlines: dict[mesos.AgentID, float | None],
    transport: Transport,
) -> list[_AgentStatus]:
    counts = Counter(task.agent_id for task in tasks)
    return [
        _AgentStatus(
            id_of(agent).value,
            agent.agent_info.hostname,
            _agent_state(agent),
            is_connected(agent, transport),
            deadlines.get(id_of(agent)),
            counts[id_of(agent)],
            dict(totals(agent.total_resources)),
            dict(totals(agent.allocated_resources)),
            dict(totals(agent.offered_resources)),
            agent.problem,
            agent.failed_gpus,
            agent.drain_reason,
            bool(agent.deactivated),
            gpu_models=gpus.models_of(agent.agent_info),
            gpu_mem_mb=_gpu_memory(agent.agent_info),
        )
        for agent in listed.agents
    ]


def _lost(agent: LostAgent) -> _AgentStatus:
    since = agent.unreachable_time
    return _AgentStatus(
        id_of(agent).value,
        agent.agent_info.hostname,
        "down" if since else "awaited",
        connected=False,
        drain_seconds_left=None,
        tasks=0,
        total=dict(totals(agent.agent_info.resources)),
        allocated={},
        offered={},
        drain_reason=agent.drain_reason,
        is_drained=bool(agent.deactivated),
        down_since=since.nanoseconds / 1e9 if since else None,
        gpu_models=gpus.models_of(agent.agent_info),
        gpu_mem_mb=_gpu_memory(agent.agent_info),
    )


def _gpu_memory(agent: mesos.AgentInfo) -> int | None:
    megabytes = gpus.memory_of(agent)
    return megabytes and gpus.nominal_memory(megabytes)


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


def _agents_table(agents: list[_AgentStatus], tasks_heading: str) -> str:
    names = [
        name for name in ("cpus", "mem", "disk", "gpus") if any(name in a.total for a in agents)
    ]
    has_kinds = any(agent.gpu_models or agent.gpu_mem_mb for agent in agents)
    rows = [
        [
            agent.hostname,
            _state_text(agent),
            str(agent.tasks),
            *(_allocated_of_total(agent, name) for name in names),
            *(_gpu_kind(agent) if has_kinds else ()),
            agent.id,
        ]
        for agent in agents
    ]
    kinds = ("GPU-MODEL", "GPU-MEM") if has_kinds else ()
    return table(["AGENT", "STATE", tasks_heading, *map(str.upper, names), *kinds, "ID"], rows)


def _gpu_kind(agent: _AgentStatus) -> tuple[str, str]:
    memory = amount_text("mem", agent.gpu_mem_mb) if agent.gpu_mem_mb else ""
    return ",".join(agent.gpu_models), memory


def _remarks(agents: list[_AgentStatus]) -> Iterator[str]:
    """Yield a line for each drain reason, problem and failed GPU."""
    for agent in agents:
        if agent.drain_reason:
            yield f"{agent.hostname} is out of service: {agent.drain_reason}"
        if agent.problem:
            yield f"{agent.hostname} takes no new job: {agent.problem}"
        for failure in agent.failed_gpus:
            yield f"{agent.hostname} has a failed GPU: {failure}"


def _set_aside(jobs: Sequence[Document]) -> Iterator[str]:
    """Yield a line for each agent that is set aside, about the first job that names it."""
    firsts = {each["agent_id"]: (job, each) for job in reversed(jobs) for each in job["set_aside"]}
    for job, agent in firsts.values():
        yield set_aside_text(job, agent)


def _state_text(agent: _AgentStatus) -> str:
    words = [agent.state]
    if agent.down_since:
        words[0] += time.strftime(" since %Y-%m-%d %H:%M", time.localtime(agent.down_since))
    if agent.is_drained and agent.state in ("down", "awaited"):
        words.append("drained")
    if agent.drain_seconds_left is not None:
        words.append(f"{short_duration_text(agent.drain_seconds_left)} left")
    if not agent.connected and agent.state in ("draining", "drained"):
        words.append("disconnected")
    return ", ".join(words)


def _allocated_of_total(agent: _AgentStatus, name: str) -> str:
    if name not in agent.total:
        return ""
    allocated = amount_text(name, agent.allocated.get(name, 0))
    return f"{allocated}/{amount_text(name, agent.total[name])}"


def _frameworks_table(frameworks: list[_FrameworkStatus], tasks_heading: str) -> str:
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
    return table(["FRAMEWORK", "ROLES", "STATE", tasks_heading, "ALLOCATED", "OFFERED", "ID"], rows)
