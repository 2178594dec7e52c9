"""`runrig forget`: mark lost agents gone."""

from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.calling import master_of, say
from runrig._internal.cli.cluster.drain import hosts_parser
from runrig._internal.cli.cluster.hosts import (
    Agent,
    LostAgent,
    agents_named,
    all_agents,
    id_of,
    is_connected,
)
from runrig._internal.cli.cluster.operating import connected
from runrig._internal.cli.jobs.session import queue_at


def main(arguments: list[str]) -> int:
    options = hosts_parser(
        "runrig forget",
        "Mark these agents gone, so that they are no longer listed. One that returns all the same"
        " ends its tasks and exits, and joins as a new agent at its next start.",
    ).parse_args(arguments)
    with connected(options) as operator, queue_at(master_of(options)) as queue:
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
