"""`runrig drain`, `undrain` and `forget`: taking agents out of service, and back, or for good."""

from runrig._internal.base.units import duration_text, parse_duration
from runrig._internal.cli.arguments import ArgumentParser, CommandError, checked
from runrig._internal.cli.cluster.operator import (
    Agent,
    LostAgent,
    agents_named,
    all_agents,
    id_of,
    is_connected,
    open_operator,
)
from runrig._internal.cli.connection import add_master_option, master_of
from runrig._internal.cli.jobs.session import queue_at
from runrig._internal.cli.output import say
from runrig.client import Operator
from runrig.wire import mesos


def drain(arguments: list[str]) -> int:
    parser = _hosts_parser(
        "runrig drain",
        "Start nothing more on these agents. `runrig status` shows them as drained once their"
        " tasks have ended.",
    )
    ending = parser.add_mutually_exclusive_group()
    ending.add_argument(
        "--deadline",
        type=checked(parse_duration),
        metavar="TIME",
        help="give their tasks notice now, and kill what remains after this long",
    )
    ending.add_argument(
        "--kill", action="store_const", const=0, dest="deadline", help="kill their tasks now"
    )
    parser.add_argument("--reason", metavar="TEXT", help="a note that `runrig status` shows")
    options = parser.parse_args(arguments)
    with open_operator(options) as operator:
        for agent in _chosen_agents(operator, options.hosts):
            outcome = _drain_agent(operator, agent, options.deadline, options.reason)
            say(f"{agent.agent_info.hostname}: {outcome}")
    return 0


def _hosts_parser(prog: str, description: str) -> ArgumentParser:
    parser = ArgumentParser(prog=prog, description=description)
    parser.add_argument("hosts", nargs="+", metavar="HOST", help="a host name or an agent id")
    add_master_option(parser)
    return parser


def _chosen_agents(operator: Operator, hosts: list[str]) -> list[Agent | LostAgent]:
    """Return the agents named. One unknown name refuses them all, before anything is changed."""
    agents = all_agents(operator)
    return list({id_of(a): a for host in hosts for a in agents_named(agents, host)}.values())


def _drain_agent(
    operator: Operator, agent: Agent | LostAgent, deadline: float | None, reason: str | None
) -> str:
    """Drain one agent, and return what to tell the operator."""
    if deadline is not None:
        _set_deadline(operator, agent, deadline, reason)
    elif reason is not None or not agent.deactivated:
        operator.deactivate_agent(id_of(agent), reason=reason)
    if isinstance(agent, LostAgent):
        return "down; it takes no task when it returns"
    if not agent.allocated_resources:
        return "drained"
    if deadline:
        return f"draining; its tasks have notice, and are killed in {duration_text(deadline)}"
    if deadline == 0:
        return "draining; its tasks are being killed"
    if agent.drain_info:
        return "draining; the earlier --deadline or --kill stands"
    return "draining; its tasks run on until they end, or until --deadline or --kill"


def _set_deadline(
    operator: Operator, agent: Agent | LostAgent, seconds: float, reason: str | None
) -> None:
    """Drain with a deadline. The call replaces any earlier drain, so its settings are repeated."""
    if isinstance(agent, LostAgent):
        earlier = agent.drain_config or mesos.DrainConfig()
    else:
        earlier = agent.drain_info.config if agent.drain_info else mesos.DrainConfig()
    cap = earlier.max_grace_period
    operator.drain_agent(
        id_of(agent),
        deadline_seconds=seconds or None,
        max_grace_seconds=cap.nanoseconds / 1e9 if cap else None,
        mark_gone=bool(earlier.mark_gone),
        reason=reason,
    )


def undrain(arguments: list[str]) -> int:
    options = _hosts_parser("runrig undrain", "Offer these agents again.").parse_args(arguments)
    with open_operator(options) as operator:
        for agent in _chosen_agents(operator, options.hosts):
            if agent.deactivated:
                operator.reactivate_agent(id_of(agent))
            outcome = "back in service" if agent.deactivated else "was not drained"
            say(f"{agent.agent_info.hostname}: {outcome}")
    return 0


def forget(arguments: list[str]) -> int:
    options = _hosts_parser(
        "runrig forget",
        "Mark these agents gone, so that they are no longer listed. One that returns all the same"
        " ends its tasks and exits, and joins as a new agent at its next start.",
    ).parse_args(arguments)
    with open_operator(options) as operator, queue_at(master_of(options)) as queue:
        agents, chosen = all_agents(operator), list[Agent | LostAgent]()
        for host in options.hosts:
            named = agents_named(agents, host)
            if not (away := [agent for agent in named if not is_connected(agent, queue.transport)]):
                raise CommandError(
                    f"the agent on {host} is connected; drain it and stop it, and then forget it"
                )
            chosen += [agent for agent in away if agent not in chosen]
        for agent in chosen:
            operator.mark_agent_gone(id_of(agent))
            say(f"{agent.agent_info.hostname}: forgotten")
    return 0
