"""The list of frameworks, and one's offers, filters and demand."""

import heapq
import itertools
from collections.abc import Iterable

from runrig._internal.master.api import explain, figures
from runrig._internal.master.api.metrics import LIVE_TASK_STATES
from runrig._internal.master.core.state.records import Framework
from runrig._internal.master.core.views import ClusterView
from runrig._internal.master.page.query import (
    ROWS,
    PageQuery,
    filter_in_batches,
    id_and_name,
    truncated,
)
from runrig._internal.resources import Resources, quantities
from runrig._internal.scheduling.model import AgentLedger, Filter, FrameworkRole, ResourceRequest
from runrig._internal.server.api.documents import Document, in_batches

_LISTED = 10
_EXPLAINED = 3
_FAULTS = ("TASK_FAILED", "TASK_ERROR", "TASK_LOST", "TASK_DROPPED", "TASK_GONE")


async def listing(query: PageQuery) -> Document:
    """Return the frameworks: those with most tasks first, and those that have ended last."""
    cluster, search = query.cluster, query.search

    def is_wanted(framework: Framework) -> bool:
        found = search in framework.info.name.lower() or search in framework.id
        return found and query.view.framework(framework.info)

    known = [*cluster.frameworks.values(), *reversed(cluster.completed_frameworks)]
    shown = await filter_in_batches(known, is_wanted)
    shown.sort(key=lambda framework: -len(framework.tasks))
    return query.paginate(shown, lambda framework: _row(cluster, framework))


async def one(query: PageQuery) -> Document:
    """Return one framework in full."""
    cluster, framework = query.cluster, query.framework()
    framework_roles = _framework_roles(cluster, framework)
    offers = (
        offer
        for framework_role in framework_roles
        for offer in itertools.islice(framework_role.offers, _LISTED)
    )
    requests = [
        request for framework_role in framework_roles for request in framework_role.demand.requests
    ]
    return _row(cluster, framework) | {
        "user": truncated(framework.info.user),
        "principal": truncated(framework.info.principal),
        "registered_at": framework.registered_at,
        "capabilities": sorted(framework.capabilities),
        "oldest_offers": [
            _placed(offer.framework_role, offer.agent, offer.resources) | {"at": offer.made_at}
            for offer in heapq.nsmallest(_LISTED, offers, key=lambda offer: offer.made_at)
        ],
        "request_count": len(requests),
        "requests": [_request(request) for request in _oldest(requests, _LISTED)],
        **await _filters(framework_roles),
    }


async def why(query: PageQuery) -> Document:
    """Return what stands in the way of a framework's oldest requests."""
    cluster = query.cluster
    framework_roles = [
        each for each in _framework_roles(cluster, query.framework()) if not each.suppressed
    ]
    requests = (
        request for framework_role in framework_roles for request in framework_role.demand.requests
    )
    explained = []
    for request in _oldest(requests, _EXPLAINED):
        reasons = await explain.reasons_for(query.view, request)
        sentences = [{"text": reason.message, "agents": reason.agents} for reason in reasons]
        explained.append(_request(request) | {"reasons": sentences})
    return {"requests": explained}


def _framework_roles(cluster: ClusterView, framework: Framework) -> list[FrameworkRole]:
    return list(cluster.ledger.framework_roles.get(framework.id, {}).values())


def _row(cluster: ClusterView, framework: Framework) -> Document:
    framework_roles, states = _framework_roles(cluster, framework), framework.stats.task_states
    connection = "connected" if framework.session else "disconnected"
    return id_and_name(framework) | {
        "state": "ended" if framework.removed_at else connection,
        "roles": [
            {"name": each.role.name, "suppressed": each.suppressed}
            for each in framework_roles[:ROWS]
        ],
        "tasks": sum(states.get(state, 0) for state in LIVE_TASK_STATES),
        "failed": sum(states.get(state, 0) for state in _FAULTS),
        "waiting": sum(
            [request.count for each in framework_roles for request in each.demand.requests]
        ),
        "allocated": quantities.to_numbers(
            quantities.total(*(each.allocated for each in framework_roles))
        ),
        "offered": quantities.to_numbers(
            quantities.total(*(each.offered for each in framework_roles))
        ),
        "offers": sum(len(framework_role.offers) for framework_role in framework_roles),
        "hoarding": any(
            figures.is_hoarding(cluster, framework_role) for framework_role in framework_roles
        ),
    }


async def _filters(framework_roles: list[FrameworkRole]) -> Document:
    """Return the filters that last longest, which are the likeliest reason for a wait."""
    count = 0
    longest: list[Filter] = []
    by_agent = [on_one for each in framework_roles for on_one in each.filters.values()]
    async for part in in_batches(by_agent):
        filters = [each for on_one in part for each in on_one]
        count += len(filters)
        longest = heapq.nlargest(_LISTED, longest + filters, key=lambda each: each.until)
    rows = [_placed(f.framework_role, f.agent, f.resources) | {"at": f.until} for f in longest]
    return {"filter_count": count, "longest_filters": rows}


def _placed(framework_role: FrameworkRole, agent: AgentLedger, resources: Resources) -> Document:
    """Return a row for resources that are offered or filtered on an agent."""
    return {
        "role": framework_role.role.name,
        "agent_id": agent.id,
        "host": truncated(agent.info.hostname),
        "amounts": quantities.to_numbers(resources.scalars),
    }


def _oldest(requests: Iterable[ResourceRequest], count: int) -> list[ResourceRequest]:
    return heapq.nsmallest(count, requests, key=lambda request: request.waiting_since)


def _request(request: ResourceRequest) -> Document:
    return {
        "role": request.framework_role.role.name,
        "count": request.count,
        "each": quantities.to_numbers(request.need.resources.scalars),
        "gang": request.need.gang,
        "priority": request.need.priority or request.need.own_priority,
        "since": request.waiting_since,
    }
