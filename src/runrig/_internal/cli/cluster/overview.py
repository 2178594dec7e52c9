"""Agents and frameworks, as `runrig status` shows them."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass

from runrig._internal.base.units import short_duration_text
from runrig._internal.cli.amounts import Amounts, amount_text, amounts_text
from runrig._internal.cli.cluster.operator import Agent, LostAgent, id_of, is_connected
from runrig._internal.cli.jobs.phrases import set_aside_text
from runrig._internal.cli.output import clipped, printable, table_of
from runrig._internal.jobs.client.queue import Document
from runrig._internal.jobs.client.transport import Transport
from runrig._internal.jobs.ids import QUEUE_FRAMEWORK
from runrig._internal.resources import gpus
from runrig.client import Operator, totals
from runrig.wire import mesos
from runrig.wire.master import Response
from runrig.wire.states import TERMINAL_TASK_STATES

_SHOWN_RESOURCES = ("cpus", "mem", "disk", "gpus")
_CELL_SHARE = 0.4  # The most of a limited width that one cell takes.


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
        self._others = [f for f in self._frameworks if not QUEUE_FRAMEWORK.fullmatch(f.id)]

    def document(self) -> dict[str, object]:
        return {
            "agents": [*map(asdict, self._agents)],
            "frameworks": [*map(asdict, self._frameworks)],
        }

    @property
    def agents(self) -> int:
        return len(self._agents)

    @property
    def other_frameworks(self) -> int:
        """How many frameworks there are besides the job queue."""
        return len(self._others)

    def text(self, jobs: Sequence[Document]) -> str:
        """Return the whole tables, with ids and remarks."""
        heading = _tasks_heading(jobs)
        rows = [_agents_row([each], heading) | {"ID": each.id} for each in self._agents]
        text = "\n".join([table_of(rows), *self.remarks(jobs)]) if rows else "No agents."
        if rows := [_framework_row(each, heading) | {"ID": each.id} for each in self._frameworks]:
            text += f"\n\n{table_of(rows)}"
        return text

    def agents_table(self, jobs: Sequence[Document], most_rows: int, width: int) -> str:
        """Return a row for each agent, or if those are too many, for each kind of agent."""
        if not self._agents:
            return "No agents."
        groups = [[agent] for agent in self._agents]
        if len(groups) > most_rows:
            groups = _kinds(self._agents, most_rows)
        heading = _tasks_heading(jobs)
        rows = [_agents_row(group, heading) for group in groups]
        return table_of([_narrowed(row, width) for row in rows], width)

    def frameworks_table(self, jobs: Sequence[Document], most_rows: int, width: int) -> str:
        """Return rows for the frameworks with the most tasks, but for the job queue."""
        busiest = sorted(self._others, key=lambda framework: -framework.tasks)[:most_rows]
        heading = _tasks_heading(jobs)
        rows = [_framework_row(each, heading) for each in busiest]
        return table_of([_narrowed(row, width) for row in rows], width)

    def remarks(self, jobs: Sequence[Document]) -> list[str]:
        """Return a line on each agent's problem, and on each agent that `jobs` avoid."""
        return [*map(printable, [*_remarks(self._agents), *_set_aside(jobs)])]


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


def _kinds(agents: list[_AgentStatus], most: int) -> list[list[_AgentStatus]]:
    """Group agents by GPU model and state, or as coarsely as it takes to have so many groups."""
    keys: tuple[Callable[[_AgentStatus], object], ...] = (
        lambda agent: (agent.gpu_models, agent.gpu_mem_mb, "gpus" in agent.total, agent.state),
        lambda agent: agent.gpu_models if agent.state == "active" else agent.state,
        lambda agent: agent.gpu_models if agent.state == "active" else None,
    )
    for key in keys:
        groups: dict[object, list[_AgentStatus]] = {}
        for agent in agents:
            groups.setdefault(key(agent), []).append(agent)
        if len(groups) <= most:
            return list(groups.values())
    largest = sorted(groups.values(), key=len, reverse=True)
    return [*largest[: most - 1], [agent for group in largest[most - 1 :] for agent in group]]


def _agents_row(agents: list[_AgentStatus], tasks_heading: str) -> dict[str, str]:
    """Return the cells of one agent, or of several together."""
    states = sorted({agent.state for agent in agents})
    memories = {agent.gpu_mem_mb for agent in agents}
    memory = memories.pop() if len(memories) == 1 else None
    return {
        "AGENT": f"({len(agents):,} agents)" if agents[1:] else agents[0].hostname,
        "STATE": ",".join(states) if agents[1:] else _state_text(agents[0]),
        tasks_heading: str(sum(agent.tasks for agent in agents)),
        **{name.upper(): _allocated_of_total(agents, name) for name in _SHOWN_RESOURCES},
        "GPU-MODEL": ",".join(sorted({model for agent in agents for model in agent.gpu_models})),
        "GPU-MEM": amount_text("mem", memory) if memory else "",
    }


def _tasks_heading(jobs: Sequence[Document]) -> str:
    """Return the heading of task counts, which lack the tasks of jobs that are seen in outline."""
    return "YOUR-TASKS" if any(job.get("outline") for job in jobs) else "TASKS"


def _narrowed(row: dict[str, str], width: int) -> dict[str, str]:
    """Return a row without what one screen has no room for. A state is never cut."""
    return {
        name: cell if name == "STATE" else clipped(cell, int(width * _CELL_SHARE))
        for name, cell in row.items()
        if name not in ("DISK", "OFFERED")
    }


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


def _allocated_of_total(agents: list[_AgentStatus], name: str) -> str:
    if not (having := [agent for agent in agents if name in agent.total]):
        return ""
    allocated = sum(agent.allocated.get(name, 0) for agent in having)
    total = sum(agent.total[name] for agent in having)
    return f"{amount_text(name, allocated)}/{amount_text(name, total)}"


def _framework_row(framework: _FrameworkStatus, tasks_heading: str) -> dict[str, str]:
    return {
        "FRAMEWORK": framework.name,
        "ROLES": ",".join(framework.roles),
        "STATE": framework.state,
        tasks_heading: str(framework.tasks),
        "ALLOCATED": amounts_text(framework.allocated),
        "OFFERED": amounts_text(framework.offered),
    }
