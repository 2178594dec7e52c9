"""Starting the core from its registry, and what it does between events."""

from collections.abc import Mapping

from msgspec.structs import astuple

from runrig._internal.master.core import (
    absent_agents,
    admissions,
    asks,
    conditions,
    drains,
    frameworks,
    inverse_offers,
    maintenance,
    offers,
    registry,
)
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.scheduling.roles import Quota

_TIMERS_PER_TURN = 500
# A limit means little until the master knows what is consumed, so offers wait for this many agents.
_RETURNED_FOR_QUOTA = 0.8


def recover(cluster: Cluster, records: Mapping[str, bytes]) -> None:
    for role, weight in {**cluster.config.weights, **registry.WEIGHTS.read(records)}.items():
        cluster.allocator.set_weight(role, weight)
    for role, quota in registry.QUOTAS.read(records).items():
        cluster.allocator.set_quota(role, Quota(*astuple(quota)))
    for plan in registry.MAINTENANCE.read(records).values():
        maintenance.adopt(cluster, plan)
    cluster.holds = registry.HOLDS.read(records)
    for agent_id in cluster.holds:
        drains.watch_deadline(cluster, agent_id)
    cluster.gone_agents = registry.GONE_AGENTS.read_in_order(records)
    cluster.unreachable_agents = registry.UNREACHABLE_AGENTS.read_in_order(records)
    for agent_id, info in registry.UNREACHABLE_INFOS.read(records).items():
        if agent_id in cluster.unreachable_agents:
            cluster.unreachable_infos[agent_id] = info
    cluster.removed_frameworks = registry.REMOVED_FRAMEWORKS.read_in_order(records)
    # A write that crossed with a removal leaves both records, and the removal stands.
    for framework_id, stored in registry.FRAMEWORKS.read(records).items():
        if framework_id not in cluster.removed_frameworks:
            frameworks.recover(cluster, stored)
    for agent_id, info in registry.AGENTS.read(records).items():
        if agent_id not in cluster.gone_agents:
            cluster.expected_agents[agent_id] = info
    cluster.agents_at_start = len(cluster.expected_agents)
    cluster.awaits_agents = bool(cluster.allocator.ledger.roles.with_quota)
    patience = cluster.config.agent_reregister_timeout
    cluster.timers.set((absent_agents.stop_waiting, None), cluster.now + patience)
    absent_agents.forget_old(cluster, None)


def tick(cluster: Cluster) -> None:
    """Call after a batch of events, and at `next_deadline`."""
    for count, (function, subject) in enumerate(cluster.timers.pop_due(cluster.now), 1):
        function(cluster, subject)
        if count == _TIMERS_PER_TURN:
            break
    if cluster.arrivals:
        admissions.begin_waiting(cluster)
    if cluster.maybe_drained:
        drains.remove_drained(cluster)
    if cluster.with_failed_gpus:
        conditions.hold_back_failed_gpus(cluster)
    cluster.preemptor.set_paused(bool(cluster.expected_agents))
    if _may_offer(cluster):
        offers.send(cluster)
        if cluster.preemptor.next_deadline() <= cluster.now:
            asks.run_round(cluster)
    if cluster.maintenance.agents_to_ask_about:
        inverse_offers.send(cluster)


def next_deadline(cluster: Cluster) -> float:
    if not _may_offer(cluster):
        return cluster.timers.earliest()
    return min(
        cluster.timers.earliest(),
        cluster.allocator.next_deadline(),
        cluster.preemptor.next_deadline(),
    )


def _may_offer(cluster: Cluster) -> bool:
    if len(cluster.agents) >= int(cluster.agents_at_start * _RETURNED_FOR_QUOTA):
        cluster.awaits_agents = False
    return not cluster.awaits_agents
