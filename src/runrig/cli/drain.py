"""`runrig drain`: take agents out of service."""

import argparse

from runrig.cli.arguments import ArgumentParser, CommandError
from runrig.cli.hosts import Agent, agents_named, id_of
from runrig.cli.operating import add_master_option, connected, say
from runrig.client import Operator


def main(arguments: list[str]) -> int:
    parser = hosts_parser(
        "runrig drain",
        "Start nothing more on these agents. `runrig status` shows them as drained once their"
        " tasks have ended.",
    )
    parser.add_argument("--kill", action="store_true", help="kill their tasks now")
    parser.add_argument("--deadline", nargs="?", const="", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.deadline is not None:
        raise CommandError(
            "--deadline is not supported, since this release has no preemption;"
            " drain without it, and again with --kill when the time has come"
        )
    with connected(options) as operator:
        for agent in chosen_agents(operator, options.hosts):
            say(f"{agent.agent_info.hostname}: {_drain(operator, agent, kill=options.kill)}")
    return 0


def hosts_parser(prog: str, description: str) -> ArgumentParser:
    parser = ArgumentParser(prog=prog, description=description)
    parser.add_argument("hosts", nargs="+", metavar="HOST", help="a host name or an agent id")
    add_master_option(parser)
    return parser


def chosen_agents(operator: Operator, hosts: list[str]) -> list[Agent]:
    """One unknown name refuses them all, before anything is changed."""
    agents = operator.agents().agents
    return list({id_of(a): a for host in hosts for a in agents_named(agents, host)}.values())


def _drain(operator: Operator, agent: Agent, *, kill: bool) -> str:
    if kill and not agent.drain_info:
        operator.drain_agent(id_of(agent))
    elif not agent.deactivated:
        operator.deactivate_agent(id_of(agent))
    if not agent.allocated_resources:
        return "drained"
    if kill or agent.drain_info:
        return "draining; its tasks are being killed"
    return "draining; its tasks run on until they end, or until --kill"
