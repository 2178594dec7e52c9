"""Who holds the cluster, what waits, and what needs attention."""

import heapq
import itertools

from runrig import __version__
from runrig._internal.master.api import figures
from runrig._internal.master.api.metrics import LIVE_TASK_STATES
from runrig._internal.master.core.state.agent_registry import AgentState
from runrig._internal.master.page import agents, preemption
from runrig._internal.master.page.query import PageQuery, id_and_name
from runrig._internal.resources.quantities import to_numbers
from runrig._internal.server.api.documents import Document

_HOLDERS = 7
_LISTED = 5


async def pulse(query: PageQuery) -> Document:
    """Return what every screen needs. The page tells a fail-over by the master's id."""
    cluster = query.cluster
    capacity = cluster.ledger.roles.capacity
    return {
        "id": cluster.info.id,
        "host": cluster.info.hostname,
        "cluster": cluster.settings.cluster,
        "version": __version__,
        "started_at": cluster.started_at,
        "now": cluster.now,
        "principal": query.view.caller.principal,
        "agents": len(cluster.agents),
        "preemption": cluster.settings.preemption.mode,
        "capacity": {name: capacity[name] / 1000 for name in figures.resource_names(cluster)},
    }


async def view(query: PageQuery) -> Document:
    """Return the overview."""
    cluster = query.cluster
    victims = await preemption.victims(query)
    root = cluster.ledger.roles.root
    holding = [r for r in root.children.values() if r.allocated and query.view.role(r.name)]
    holders = heapq.nlargest(
        _HOLDERS, holding, key=lambda role: cluster.ledger.dominant_share(role.allocated)
    )
    return {
        "agents": len(cluster.agents),
        "frameworks": len(cluster.frameworks),
        "tasks": sum(cluster.stats.task_states[state] for state in LIVE_TASK_STATES),
        "allocated": to_numbers(root.allocated),
        "offered": to_numbers(root.offered),
        "holders": [{"name": r.name, "allocated": to_numbers(r.allocated)} for r in holders],
        "victims": len(victims),
        "first_deadline": victims[0].deadline if victims else None,
        **_waiting(query),
        **_lost_agents(query),
        **_hoarders(query),
    }


def _waiting(query: PageQuery) -> Document:
    cluster = query.cluster
    by_role = figures.waiting_by_role(cluster)
    in_all = by_role.pop(cluster.ledger.roles.root)
    asking = {framework_role.role for framework_role in cluster.ledger.requesting}
    shown = [(r.name, w) for r, w in by_role.items() if r in asking and query.view.role(r.name)]
    return {
        "waiting": in_all.units,
        "waiting_roles": [
            {"name": name, "tasks": w.units, "amounts": to_numbers(w.amounts), "since": w.since}
            for name, w in heapq.nsmallest(_LISTED, shown, key=lambda pair: pair[1].since)
        ],
    }


def _lost_agents(query: PageQuery) -> Document:
    cluster = query.cluster
    away = [agent.id for agent in cluster.agents.values() if agent.link is None]
    expected, unreachable = (
        cluster.agents_in(AgentState.RECOVERED),
        cluster.agents_in(AgentState.UNREACHABLE),
    )
    latest = itertools.islice(itertools.chain(away, expected, reversed(unreachable)), _LISTED)
    return {
        "lost": len(away) + len(expected) + len(unreachable),
        "lost_agents": [{"id": i, "host": agents.host_of(cluster, i)} for i in latest],
    }


def _hoarders(query: PageQuery) -> Document:
    cluster, rows = query.cluster, []
    for framework_role in figures.hoarders(cluster):
        framework = cluster.frameworks.get(framework_role.framework_id)
        if framework and query.view.framework(framework.info):
            rows.append(
                (
                    cluster.ledger.dominant_share(framework_role.offered),
                    framework,
                    framework_role,
                )
            )
    return {
        "hoarding": len(rows),
        "hoarders": [
            id_and_name(framework)
            | {
                "offered": to_numbers(framework_role.offered),
                "since": next(iter(framework_role.offers)).made_at
                if framework_role.offers
                else None,
            }
            for _, framework, framework_role in heapq.nlargest(
                _LISTED, rows, key=lambda row: row[0]
            )
        ],
    }
