"""The answers to EXPLAIN and GET_PREEMPTION."""

from runrig.allocation.demand import Request
from runrig.errors import Refusal
from runrig.master.core import asks
from runrig.master.core.cluster import Cluster
from runrig.master.core.demand import checked_request
from runrig.master.core.records import time_info
from runrig.preemption.explanation import Explanation, Finding
from runrig.resources import quantities, to_wire
from runrig.server.documents import Document, Rows, in_turns
from runrig.wire import mesos
from runrig.wire.master import Call, ReasonType, Response

_AGENTS_PER_TURN = 500
_SENTENCES: dict[ReasonType, str] = {
    "DISCONNECTED": "The framework is not connected",
    "SUPPRESSED": "The framework has suppressed offers for role {roles}",
    "AGENT_UNAVAILABLE": "The agent is disconnected, deactivated or draining",
    "CONSTRAINTS": "The constraints rule the agent out, or it needs GPU_RESOURCES or REGION_AWARE",
    "TOO_BIG": "The request is too big; the largest agent has {largest}",
    "TOO_SMALL": "What is free is below the minimum size of an offer",
    "RESERVED_ELSEWHERE": "It would fit, but for reservations that it cannot use, of {roles}",
    "AT_LIMIT": "It would take {roles} past its limit",
    "HELD_FOR_GUARANTEE": "What is free is held for the guarantee of {roles}",
    "FILTERED": "The framework has declined these resources, for {seconds:.0f} s more",
    "EARMARKED": "The room is earmarked for {roles}",
    "OFFERED": "The room is in an offer to {roles}",
    "TAKEN_BY_COVERED_TASKS": "The room is taken by tasks that the guarantee of {roles} covers",
    "WAITING_ITS_TURN": "It is waiting for room{behind}",
}


async def explain(cluster: Cluster, call: Call.Explain) -> Document:
    if (framework := cluster.frameworks.get(call.framework_id.value)) is None:
        raise Refusal(f"framework_id: no framework has the id {call.framework_id.value[:300]!r}")
    bidder, need, count = checked_request(
        cluster.allocator.subscribed(framework.id), call.request, "request"
    )
    findings: dict[ReasonType, Finding]
    if bidder.suppressed:
        reason: ReasonType = "SUPPRESSED" if framework.stream else "DISCONNECTED"
        findings = {reason: Finding(len(cluster.agents), {bidder.role.name: None})}
    else:
        stated = (
            r
            for r in bidder.demand.requests
            if r.need == need and (r.count == count or not need.gang)
        )
        request = next(stated, Request(bidder, need, count, cluster.now, cluster.now))
        explanation = Explanation(cluster.preemptor.view(cluster.now), request)
        async for agents in in_turns(
            list(cluster.allocator.ledger.agents.values()), _AGENTS_PER_TURN
        ):
            for agent in agents:
                explanation.consider(agent)
        findings = explanation.findings
    ordered = sorted(findings.items(), key=lambda entry: -entry[1].agents)
    return {"reasons": [_reason(kind, finding, cluster.now) for kind, finding in ordered]}


def _reason(kind: ReasonType, finding: Finding, now: float) -> Response.Explain.Reason:
    roles = ", ".join(map(repr, finding.roles))
    message = _SENTENCES[kind].format(
        roles=roles,
        largest=finding.largest,
        seconds=(finding.until or now) - now,
        behind=f", behind {roles}" if roles else "",
    )
    return Response.Explain.Reason(
        kind,
        finding.agents,
        message,
        tuple(finding.roles),
        tuple(map(mesos.FrameworkID, finding.frameworks)),
        time_info(finding.until) if finding.until else None,
        to_wire(finding.largest),
    )


def preemption(cluster: Cluster) -> Document:
    standings, known = (
        cluster.preemptor.view(cluster.now).standings,
        cluster.allocator.ledger.roles.by_name,
    )
    roles = [
        Response.GetPreemption.Role(name, *map(quantities.to_scalars, (s.demand, s.ideal, s.debt)))
        for name, s in sorted(standings.items())
        if name in known
    ]
    victims = [
        asked.message(cluster.now, for_operator=True)
        for asked in asks.present(cluster, observed_too=True)
    ]
    return {"victims": Rows(victims), "roles": Rows(roles)}
