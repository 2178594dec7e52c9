"""The list of frameworks, and one's offers, filters and demand."""

import heapq
import itertools
from collections.abc import Iterable

from runrig._internal.master.api import explain, standing
from runrig._internal.master.api.metrics import LIVE_TASK_STATES
from runrig._internal.master.core.state.records import Framework
from runrig._internal.master.core.views import ClusterView
from runrig._internal.master.page.reading import ROWS, Reading, brief, named, those
from runrig._internal.resources import Resources, quantities
from runrig._internal.scheduling.model import AgentLedger, Filter, FrameworkRole, ResourceRequest
from runrig._internal.server.api.documents import Document, in_batches

_LISTED = 10
_EXPLAINED = 3
_FAULTS = ("TASK_FAILED", "TASK_ERROR", "TASK_LOST", "TASK_DROPPED", "TASK_GONE")


async def listing(reading: Reading) -> Document:
    """Those with most tasks come first, and those that have ended last."""
    cluster, search = reading.cluster, reading.search

    def is_wanted(framework: Framework) -> bool:
        found = search in framework.info.name.lower() or search in framework.id
        return found and reading.view.framework(framework.info)

    known = [*cluster.frameworks.values(), *reversed(cluster.completed_frameworks)]
    shown = await those(known, is_wanted)
    shown.sort(key=lambda framework: -len(framework.tasks))
    return reading.page(shown, lambda framework: _row(cluster, framework))


async def one(reading: Reading) -> Document:
    cluster, framework = reading.cluster, reading.framework()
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
        "user": brief(framework.info.user),
        "principal": brief(framework.info.principal),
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


async def why(reading: Reading) -> Document:
    """What stands in the way of its oldest requests."""
    cluster = reading.cluster
    framework_roles = [
        b for b in _framework_roles(cluster, reading.framework()) if not b.suppressed
    ]
    requests = (
        request for framework_role in framework_roles for request in framework_role.demand.requests
    )
    explained = []
    for request in _oldest(requests, _EXPLAINED):
        reasons = await explain.reasons_for(cluster, request, reading.caller)
        sentences = [{"text": reason.message, "agents": reason.agents} for reason in reasons]
        explained.append(_request(request) | {"reasons": sentences})
    return {"requests": explained}


def _framework_roles(cluster: ClusterView, framework: Framework) -> list[FrameworkRole]:
    return list(cluster.ledger.framework_roles.get(framework.id, {}).values())


def _row(cluster: ClusterView, framework: Framework) -> Document:
    framework_roles, states = _framework_roles(cluster, framework), framework.stats.task_states
    connection = "connected" if framework.session else "disconnected"
    return named(framework) | {
        "state": "ended" if framework.removed_at else connection,
        "roles": [
            {"name": b.role.name, "suppressed": b.suppressed} for b in framework_roles[:ROWS]
        ],
        "tasks": sum(states.get(state, 0) for state in LIVE_TASK_STATES),
        "failed": sum(states.get(state, 0) for state in _FAULTS),
        "waiting": sum([request.count for b in framework_roles for request in b.demand.requests]),
        "allocated": quantities.to_numbers(
            quantities.total(*(b.allocated for b in framework_roles))
        ),
        "offered": quantities.to_numbers(quantities.total(*(b.offered for b in framework_roles))),
        "offers": sum(len(framework_role.offers) for framework_role in framework_roles),
        "hoarding": any(
            standing.is_hoarding(cluster, framework_role) for framework_role in framework_roles
        ),
    }


async def _filters(framework_roles: list[FrameworkRole]) -> Document:
    """Those that last longest are the likeliest reason for a wait."""
    count = 0
    longest: list[Filter] = []
    async for part in in_batches(
        [on_one for b in framework_roles for on_one in b.filters.values()]
    ):
        filters = [each for on_one in part for each in on_one]
        count += len(filters)
        longest = heapq.nlargest(_LISTED, longest + filters, key=lambda each: each.until)
    rows = [_placed(f.framework_role, f.agent, f.resources) | {"at": f.until} for f in longest]
    return {"filter_count": count, "longest_filters": rows}


def _placed(framework_role: FrameworkRole, agent: AgentLedger, resources: Resources) -> Document:
    return {
        "role": framework_role.role.name,
        "agent_id": agent.id,
        "host": brief(agent.info.hostname),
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
        "priority": request.need.priority,
        "since": request.waiting_since,
    }
