"""`runrig status`: agents and frameworks."""

from collections import Counter
from dataclasses import asdict, dataclass

from runrig.cli.amounts import Amounts, amount_text, amounts_text
from runrig.cli.arguments import ArgumentParser
from runrig.cli.hosts import Agent, id_of
from runrig.cli.operating import add_json_option, add_master_option, connected, print_json
from runrig.cli.tables import table
from runrig.client import totals
from runrig.wire import mesos
from runrig.wire.master import Response
from runrig.wire.states import TERMINAL_TASK_STATES


@dataclass(frozen=True)
class _AgentStatus:
    id: str
    hostname: str
    state: str
    tasks: int
    total: Amounts
    allocated: Amounts
    offered: Amounts


@dataclass(frozen=True)
class _FrameworkStatus:
    id: str
    name: str
    roles: list[str]
    state: str
    tasks: int
    allocated: Amounts
    offered: Amounts


def main(arguments: list[str]) -> int:
    parser = ArgumentParser(prog="runrig status", description="Show agents and frameworks.")
    add_master_option(parser)
    add_json_option(parser)
    options = parser.parse_args(arguments)
    with connected(options) as operator:
        state = operator.state()
    tasks = state.get_tasks.tasks if state.get_tasks else ()
    live = [task for task in tasks if task.state not in TERMINAL_TASK_STATES]
    agents = _agents(state.get_agents or Response.GetAgents(), live)
    frameworks = _frameworks(state.get_frameworks or Response.GetFrameworks(), live)
    if options.json:
        print_json({"agents": [*map(asdict, agents)], "frameworks": [*map(asdict, frameworks)]})
    else:
        print(_agents_table(agents) if agents else "No agents.", end="\n\n")
        print(_frameworks_table(frameworks) if frameworks else "No frameworks.")
    return 0


def _agents(listed: Response.GetAgents, tasks: list[mesos.Task]) -> list[_AgentStatus]:
    counts = Counter(task.agent_id for task in tasks)
    agents = [
        _AgentStatus(
            id_of(agent).value,
            agent.agent_info.hostname,
            _agent_state(agent),
            counts[id_of(agent)],
            dict(totals(agent.total_resources)),
            dict(totals(agent.allocated_resources)),
            dict(totals(agent.offered_resources)),
        )
        for agent in listed.agents
    ]
    agents += [
        _AgentStatus(
            info.id.value, info.hostname, "awaited", 0, dict(totals(info.resources)), {}, {}
        )
        for info in listed.recovered_agents
        if info.id
    ]
    return sorted(agents, key=lambda agent: (agent.hostname, agent.id))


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
            agent.state,
            str(agent.tasks),
            *(_allocated_of_total(agent, name) for name in names),
            agent.id,
        ]
        for agent in agents
    ]
    return table(["AGENT", "STATE", "TASKS", *map(str.upper, names), "ID"], rows)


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
