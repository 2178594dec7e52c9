"""The map of the cluster, the list of agents, and one agent in full."""

import math
import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.master.core.state.agent_registry import AgentState
from runrig._internal.master.core.state.records import Agent
from runrig._internal.master.core.views import ClusterView
from runrig._internal.master.page.cache import CostBasedCache
from runrig._internal.master.page.query import ROWS, PageQuery, filter_in_batches, truncated
from runrig._internal.resources import Resources, quantities, summary
from runrig._internal.scheduling.model import AgentLedger
from runrig._internal.server.api.documents import Document, in_batches

_MOST_CELLS = 500
_AGENTS_PER_BATCH = 1000
_MAPPED = ("cpus", "mem", "gpus")
_NUMBER = re.compile(r"\d+")
_SHOWN_STATES = {
    AgentState.RECOVERED: "disconnected",
    AgentState.DISCONNECTED: "disconnected",
    AgentState.UNREACHABLE: "unreachable",
}
_WORST_FIRST = ("unreachable", "disconnected", "draining", "drained")


class _AgentSummary(NamedTuple):
    """What the map and the filters need of one agent."""

    id: str
    host: str
    state: str
    use: float  # The share of its fullest resource that is allocated.


class _AgentScan(NamedTuple):
    """The result of looking at every agent."""

    entries: list[_AgentSummary]  # By name.
    summary: Document


class AgentListing:
    """The list and the map of agents. Looking at them all is what costs, so readers share it."""

    def __init__(self) -> None:
        self._scan: CostBasedCache[_AgentScan] = CostBasedCache()
        self._order: list[tuple[str, str]] = []
        self._order_made_for: tuple[int, ...] = ()

    async def listing(self, query: PageQuery) -> Document:
        cluster, search, state = query.cluster, query.search, query.parameters.get("state")
        entries, about_all = await self._scan.get(None, lambda: self._scan_all(cluster))
        if search or state:
            entries = await filter_in_batches(
                entries,
                lambda e: state in (None, e.state) and (search in e.host.lower() or search == e.id),
            )
        return about_all | query.paginate(entries, lambda entry: _row(cluster, entry.id))

    async def _scan_all(self, cluster: ClusterView) -> _AgentScan:
        entries = []
        async for part in in_batches(await self._by_name(cluster), _AGENTS_PER_BATCH):
            for agent_id, host in part:
                agent = cluster.agents.get(agent_id)
                use = _use(agent.ledger) if agent else 0.0
                entries.append(_AgentSummary(agent_id, host, _state(cluster, agent_id, agent), use))
        size = math.ceil(len(entries) / _MOST_CELLS) or 1
        cells = [_cell(entries[start : start + size]) for start in range(0, len(entries), size)]
        states = Counter([entry.state for entry in entries])
        return _AgentScan(entries, {"states": states, "per_cell": size, "cells": cells})

    async def _by_name(self, cluster: ClusterView) -> list[tuple[str, str]]:
        """Return each agent's id and host, in natural order: node2 comes before node10."""
        groups: list[Collection[str]] = [
            cluster.agents,
            cluster.agents_in(AgentState.RECOVERED),
            cluster.agents_in(AgentState.UNREACHABLE),
        ]
        version = (cluster.ledger.layout_version, *map(len, groups))
        if version != self._order_made_for:
            keys = {}
            async for part in in_batches([i for group in groups for i in group], _AGENTS_PER_BATCH):
                for agent_id in part:
                    host = host_of(cluster, agent_id)
                    keys[agent_id, host] = _NUMBER.sub(lambda digits: digits[0].zfill(12), host)
            self._order, self._order_made_for = sorted(keys, key=keys.__getitem__), version
        return self._order


async def one(query: PageQuery) -> Document:
    """Return one agent in full."""
    cluster, agent_id = query.cluster, query.parameters.get("agent", "")
    agent, cordon = cluster.agents.get(agent_id), cluster.cordons.get(agent_id)
    if _state(cluster, agent_id, agent) == "removed":
        raise Refusal(f"No agent has the id {agent_id[:200]!r}", ErrorCode.NOT_FOUND)
    total = agent.ledger.total if agent else Resources({})
    attributes = summary.summarise_attributes(agent.info.attributes[:ROWS] if agent else ())
    unreachable = cluster.agents_in(AgentState.UNREACHABLE).get(agent_id)
    window = agent.unavailability if agent else None
    return _row(cluster, agent_id) | {
        "registered_at": agent.registered_at if agent else None,
        "lost_at": unreachable.since if unreachable else None,
        "drain_deadline": (cordon.deadline or cordon.since) if cordon and cordon.drain else None,
        "maintenance_at": window.start.nanoseconds / 1e9 if window else None,
        "attributes": [
            {"key": truncated(k), "value": truncated(str(v))} for k, v in attributes.items()
        ],
        "reservations": [
            {"role": role, "amounts": quantities.to_numbers(part.scalars)}
            for role, part in summary.by_reservation(total).items()
            if query.view.role(role)
        ],
        "volumes": _volumes(query, agent.ledger) if agent else [],
    }


def host_of(cluster: ClusterView, agent_id: str) -> str:
    """Return an agent's host name, or its id if it was removed long ago or by an earlier leader."""
    info = cluster.agent_info(agent_id)
    return truncated(info.hostname if info else cluster.stats.removed_hosts.get(agent_id, agent_id))


def _state(cluster: ClusterView, agent_id: str, agent: Agent | None) -> str:
    """Return the word for an agent's state that the page shows."""
    state = cluster.agent_state(agent_id)
    if agent is None or state is not AgentState.CONNECTED:
        return _SHOWN_STATES.get(state, "removed")
    if agent_id not in cluster.cordons:
        return "active"
    return "drained" if agent.is_empty else "draining"


def _use(ledger: AgentLedger) -> float:
    """Return the allocated share of the agent's fullest resource."""
    if not ledger.allocated:
        return 0.0
    total, unused, most = ledger.total.scalars, ledger.available.scalars, 0.0
    for offer in ledger.offers:
        unused = quantities.total(unused, offer.resources.scalars)
    for name in _MAPPED:
        if name in total and (share := 1 - unused.get(name, 0) / total[name]) > most:
            most = share
    return most


def _cell(entries: list[_AgentSummary]) -> Document:
    """Return one cell of the map. It has the state of the agent that is worst off."""
    states = {entry.state for entry in entries}
    worst = next((state for state in _WORST_FIRST if state in states), "active")
    return {
        "id": entries[0].id if len(entries) == 1 else None,
        "host": entries[0].host,
        "state": worst,
        "use": round(sum([entry.use for entry in entries]) / len(entries), 2),
    }


def _row(cluster: ClusterView, agent_id: str) -> Document:
    agent = cluster.agents.get(agent_id)
    ledger = agent.ledger if agent else None
    accounts = {
        "capacity": [ledger.total] if ledger else [],
        "allocated": list(ledger.allocated.values()) if ledger else [],
        "offered": [offer.resources for offer in ledger.offers] if ledger else [],
    }
    return {
        "id": agent_id,
        "host": host_of(cluster, agent_id),
        "state": _state(cluster, agent_id, agent),
        "problem": agent.problem if agent else None,
        "failed_gpus": agent.condition.failed_gpus if agent else (),
        "drain_reason": cordon.reason if (cordon := cluster.cordons.get(agent_id)) else None,
        "tasks": len(agent.tasks) if agent else 0,
        **{
            name: quantities.to_numbers(quantities.total(*(part.scalars for part in parts)))
            for name, parts in accounts.items()
        },
    }


def _volumes(query: PageQuery, ledger: AgentLedger) -> list[Document]:
    in_use = {kind for held in ledger.allocated.values() for kind in held}
    return [
        {
            "id": truncated(kind.volume_id),
            "role": kind.role,
            "size": kind.size / 1000,
            "shared": kind.shared,
            "in_use": kind in in_use,
        }
        for kind in ledger.total
        if kind.volume_id and query.view.role(kind.role)
    ]
