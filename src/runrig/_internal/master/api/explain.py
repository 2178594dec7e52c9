"""The answers to EXPLAIN and GET_PREEMPTION.

`scheduling.explain` finds what stands in a request's way. This puts that into words, and leaves
out what the caller may not see.
"""

import dataclasses

from runrig._internal.base.errors import Refusal
from runrig._internal.base.units import short_duration_text
from runrig._internal.master.core.state.records import time_info
from runrig._internal.master.core.views import AuthorizedCluster, ClusterView
from runrig._internal.resources import quantities, to_wire
from runrig._internal.scheduling.explain import Finding
from runrig._internal.scheduling.model import ResourceRequest
from runrig._internal.server.api.documents import Document, Rows, in_batches
from runrig.wire import mesos
from runrig.wire.master import Call, ReasonType, Response
from runrig.wire.scheduler import Victim

_AGENTS_PER_BATCH = 500
_SENTENCES: dict[ReasonType, str] = {
    "DISCONNECTED": "The framework is not connected",
    "NOT_A_MEMBER": "Role {roles} does not admit the framework's owner",
    "SUPPRESSED": "The framework has suppressed offers for role {roles}",
    "AGENT_UNAVAILABLE": "The agent is disconnected, deactivated or draining, or takes no jobs",
    "CONSTRAINTS": "The constraints rule the agent out, or it needs GPU_RESOURCES or REGION_AWARE",
    "TOO_BIG": "The request is too big; the largest agent has {largest}",
    "TOO_SMALL": "What is free is below the minimum size of an offer",
    "RESERVED_ELSEWHERE": "It would fit, but for reservations that it cannot use, of {roles}",
    "AT_LIMIT": "It would take {roles} past its limit",
    "AT_USER_LIMIT": "It would take its user past the limit of {resource} for each user of {roles}",
    "BUDGET_SPENT": "The budget of {resource} of {roles} is spent, for {time} more",
    "USER_BUDGET_SPENT": "Its user's budget of {resource} in {roles} is spent, for {time} more",
    "HELD_FOR_GUARANTEE": "What is free is held for the guarantee of {roles}",
    "FILTERED": "The framework has declined these resources, for {seconds:.0f} s more",
    "EARMARKED": "The room is earmarked for {roles}",
    "OFFERED": "The room is in an offer to {roles}",
    "TAKEN_BY_COVERED_TASKS": "The room is taken by tasks that the guarantee of {roles} covers",
    "WAITING_ITS_TURN": "It is waiting for room{behind}",
}


async def explain(view: AuthorizedCluster, call: Call.Explain) -> Document:
    """Return why a framework's request, stated or supposed, gets no offer."""
    cluster = view.cluster
    framework = cluster.frameworks.get(call.framework_id.value)
    if framework is None or not view.framework(framework.info):
        raise Refusal(f"framework_id: no framework has the id {call.framework_id.value[:300]!r}")
    framework_role, need, count = cluster.checked_request(framework, call.request, "request")
    if framework_role.suppressed or not framework_role.admitted:
        reason: ReasonType = "SUPPRESSED" if framework_role.admitted else "NOT_A_MEMBER"
        reason = reason if framework.session else "DISCONNECTED"
        finding = Finding(len(cluster.agents), {framework_role.role.name: None})
        return {"reasons": [_reason(cluster, reason, finding)]}
    stated = (
        r
        for r in framework_role.demand.requests
        if r.need == need and (r.count == count or not need.gang)
    )
    request = next(stated, ResourceRequest(framework_role, need, count, cluster.now, cluster.now))
    return {"reasons": await reasons_for(view, request)}


async def reasons_for(
    view: AuthorizedCluster, request: ResourceRequest
) -> list[Response.Explain.Reason]:
    """Return the reasons why a request waits, the one that holds on most agents first."""
    cluster = view.cluster
    explanation = cluster.explanation(request)
    async for agents in in_batches(list(cluster.ledger.agents.values()), _AGENTS_PER_BATCH):
        for agent in agents:
            explanation.consider(agent)
    ordered = sorted(explanation.findings.items(), key=lambda entry: -entry[1].agents)
    return [_reason(cluster, kind, _as_seen(view, finding)) for kind, finding in ordered]


def _as_seen(view: AuthorizedCluster, finding: Finding) -> Finding:
    """Return the finding without the roles and frameworks that the caller may not see."""
    present = view.cluster.frameworks
    return dataclasses.replace(
        finding,
        largest=view.resources(finding.largest),
        roles=dict.fromkeys(filter(view.role, finding.roles)),
        frameworks=dict.fromkeys(
            name
            for name in finding.frameworks
            if name in present and view.framework(present[name].info)
        ),
    )


def _reason(cluster: ClusterView, kind: ReasonType, finding: Finding) -> Response.Explain.Reason:
    roles, now = ", ".join(map(repr, finding.roles)), cluster.now
    lending_is_off = kind == "HELD_FOR_GUARANTEE" and not cluster.settings.preemption.lends
    message = _SENTENCES[kind].format(
        roles=roles or "another role",
        largest=finding.largest,
        resource=finding.resource,
        time=short_duration_text(round((finding.until or now) - now)),
        seconds=(finding.until or now) - now,
        behind=f", behind {roles}" if roles else "",
    )
    return Response.Explain.Reason(
        kind,
        finding.agents,
        f"{message}, since lending is off" if lending_is_off else message,
        tuple(finding.roles),
        tuple(map(mesos.FrameworkID, finding.frameworks)),
        time_info(finding.until) if finding.until else None,
        to_wire(finding.largest),
        lending_is_off or None,
        finding.resource,
    )


def preemption(view: AuthorizedCluster) -> Document:
    """Return the present victims, and each role's demand, ideal share and debt."""
    cluster = view.cluster
    shares = cluster.role_shares()
    known = cluster.ledger.roles.by_name
    roles = [
        Response.GetPreemption.Role(name, *map(quantities.to_scalars, (s.demand, s.ideal, s.debt)))
        for name, s in sorted(shares.items())
        if name in known and view.role(name)
    ]
    victims = [
        eviction.message(cluster.now, for_operator=True)
        for eviction in cluster.evictions(observed_too=True)
    ]
    return {
        "victims": Rows([victim for victim in victims if _shows(view, victim)]),
        "roles": Rows(roles),
    }


def _shows(view: AuthorizedCluster, victim: Victim) -> bool:
    framework_id = victim.framework_id.value if victim.framework_id else ""
    return view.role(victim.role) and view.task_by_id(framework_id, victim.task_id.value)
