"""`runrig undrain`: put agents back into service."""

from runrig._internal.cli.calling import say
from runrig._internal.cli.cluster.drain import chosen_agents, hosts_parser
from runrig._internal.cli.cluster.hosts import id_of
from runrig._internal.cli.cluster.operating import connected


def main(arguments: list[str]) -> int:
    options = hosts_parser("runrig undrain", "Offer these agents again.").parse_args(arguments)
    with connected(options) as operator:
        for agent in chosen_agents(operator, options.hosts):
            if agent.deactivated:
                operator.reactivate_agent(id_of(agent))
            outcome = "back in service" if agent.deactivated else "was not drained"
            say(f"{agent.agent_info.hostname}: {outcome}")
    return 0
