"""Opening the operator API for a command, and finding agents by the names that people use."""

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.connection import client_errors, master_of, open_client
from runrig._internal.jobs.client.transport import Transport
from runrig._internal.net.http_client.protocol import quoted
from runrig.client import ClientError, Operator
from runrig.wire import mesos
from runrig.wire.master import Response

Agent = Response.GetAgents.Agent
LostAgent = Response.GetLostAgents.Agent
_Listed = TypeVar("_Listed", bound=Agent | LostAgent)


def id_of(agent: Agent | LostAgent) -> mesos.AgentID:
    assert agent.agent_info.id, "a master lists only agents that it has given an id"
    return agent.agent_info.id


def all_agents(operator: Operator) -> list[Agent | LostAgent]:
    """Return the agents that are admitted, and those that are lost."""
    listed: list[Agent | LostAgent] = [*operator.lost_agents(), *operator.agents().agents]
    return list({id_of(agent): agent for agent in listed}.values())


def agents_named(agents: Sequence[_Listed], name: str) -> list[_Listed]:
    """Return the agent with this id, or all those on this host. Refuse a name that has none."""
    found = [
        agent
        for agent in agents
        if name == id_of(agent).value or name.lower() == agent.agent_info.hostname.lower()
    ]
    if not found:
        raise CommandError(f"no agent has the host name or id {name!r}; see `runrig status --all`")
    return found


def is_connected(agent: Agent | LostAgent, transport: Transport) -> bool:
    """Return whether the agent has a link to the master.

    Mesos's `active` is false for any agent that is deactivated, so those are asked through the
    master.
    """
    if isinstance(agent, LostAgent):
        return False
    if not agent.deactivated:
        return agent.active
    try:
        transport.request(f"/agents/{quoted(id_of(agent).value)}/health", timeout=0)
    except ClientError as error:
        return error.status not in (None, 404, 503)
    return True


@contextlib.contextmanager
def open_operator(options: argparse.Namespace) -> Iterator[Operator]:
    """Yield an operator client, whose failures end the command with the right exit code."""
    with open_client(Operator, master_of(options)) as operator, client_errors():
        yield operator
