"""Finding agents by the names that people know them by."""

from collections.abc import Sequence

from runrig._cli.arguments import CommandError
from runrig.wire import mesos
from runrig.wire.master import Response

Agent = Response.GetAgents.Agent


def id_of(agent: Agent) -> mesos.AgentID:
    assert agent.agent_info.id, "a master lists only agents that it has given an id"
    return agent.agent_info.id


def agents_named(agents: Sequence[Agent], name: str) -> list[Agent]:
    """The agent with this id, or all those on this host."""
    found = [
        agent
        for agent in agents
        if name == id_of(agent).value or name.lower() == agent.agent_info.hostname.lower()
    ]
    if not found:
        raise CommandError(f"no agent has the host name or id {name!r}; see `runrig status`")
    return found
