"""Finding output that was stored under an id which its agent no longer has."""

from runrig._internal.base.logs import Logger
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.records import Agent
from runrig._internal.resources.names import id_problem

MAX_FORMER_IDS = 4096

_log = Logger(__name__)


def claim(cluster: Cluster, agent: Agent, ids: tuple[str, ...]) -> None:
    """Replace the ids that the agent answers for, besides its own."""
    for name in agent.former_ids:
        del cluster.heirs[name][agent]
        if not cluster.heirs[name]:
            del cluster.heirs[name]
    if len(ids) > MAX_FORMER_IDS:
        _log.warning(
            "Agent {agent_id} names over {} former ids; ignoring the rest",
            MAX_FORMER_IDS,
            agent_id=agent.id,
        )
    valid = (name for name in ids[:MAX_FORMER_IDS] if not id_problem(name, "id"))
    agent.former_ids = tuple(dict.fromkeys(valid))
    for name in agent.former_ids:
        cluster.heirs.setdefault(name, {})[agent] = None


def agent_for(cluster: Cluster, agent_id: str) -> Agent | None:
    """The agent of that id, or else the latest that had it before. A connected one comes first.

    While the id is on record, a copy does not answer for it, since it lacks the later output. An
    heir of another name is taken for one.
    """
    own = [cluster.agents[agent_id]] if agent_id in cluster.agents else []
    info = cluster.last_info(agent_id)
    heirs = [
        heir
        for heir in reversed(cluster.heirs.get(agent_id, {}))
        if info is None or (heir.info.hostname == info.hostname and not heir.is_copy)
    ]
    return min([*own, *heirs], key=lambda agent: agent.link is None, default=None)
