"""Giving up on agents that are silent or have not returned, and in the end forgetting them."""

from runrig._internal.base.errors import Refusal
from runrig._internal.master.core import agent_removal, former_ids, registry, tasks
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.frameworks import RETRY_SECONDS
from runrig.wire import mesos


def give_up_on(cluster: Cluster, agent_id: str) -> None:
    """Mark it unreachable: at once, or in its turn if removals are limited."""
    if cluster.config.agent_removal_rate_limit is None:
        cluster.counters["slave_unreachable_scheduled"] += 1
        _mark_unreachable(cluster, agent_id)
    elif agent_id not in cluster.removal_queue:
        cluster.counters["slave_unreachable_scheduled"] += 1
        cluster.removal_queue[agent_id] = None
        if (_remove_next, None) not in cluster.timers:
            _remove_next(cluster, None)


def _remove_next(cluster: Cluster, _: None) -> None:
    rate = cluster.config.agent_removal_rate_limit
    assert rate
    while cluster.removal_queue:
        agent_id, _ = cluster.removal_queue.popitem(last=False)
        if is_absent(cluster, agent_id):
            _mark_unreachable(cluster, agent_id)
            cluster.timers.set((_remove_next, None), cluster.now + rate.seconds / rate.events)
            return
        cluster.counters["slave_unreachable_canceled"] += 1


def is_absent(cluster: Cluster, agent_id: str) -> bool:
    """The latest ping has not had its time yet, so it does not count."""
    if agent := cluster.agents.get(agent_id):
        return agent.missed_pings > cluster.config.max_agent_ping_timeouts
    return agent_id in cluster.expected_agents


def _mark_unreachable(cluster: Cluster, agent_id: str) -> None:
    def written(refusal: Refusal | None) -> None:
        if refusal is None:
            cluster.counters["slave_unreachable_completed"] += 1
        elif agent_id in cluster.expected_agents:  # Others are retried at the next ping.
            cluster.timers.set((stop_waiting, None), cluster.now + RETRY_SECONDS)

    if cluster.arriving_agents[agent_id]:  # It is back, and only the disk is late.
        written(Refusal("it is registering"))
        return
    # One that missed the answer to its first registration lives on under another id.
    agent = cluster.agents.get(agent_id)
    is_replaced = agent and cluster.agents_by_place.get(agent.place, agent) is not agent
    cause = agent_removal.REPLACED if is_replaced else agent_removal.UNREACHABLE
    agent_removal.remove(cluster, [agent_id], cause, written)


def lost(cluster: Cluster) -> dict[str, mesos.AgentInfo]:
    """The awaited agents, and the unreachable ones whose machines are not back under new ids."""
    unreachable = {
        agent_id: cluster.unreachable_infos.get(agent_id)
        or mesos.AgentInfo(agent_id, id=mesos.AgentID(agent_id))
        for agent_id in cluster.unreachable_agents
        if agent_id not in cluster.heirs or not former_ids.agent_for(cluster, agent_id)
    }
    return cluster.expected_agents | unreachable


def stop_waiting(cluster: Cluster, _: None) -> None:
    """For the agents that have not returned since the master started."""
    missing, limit = len(cluster.expected_agents), cluster.config.recovery_agent_removal_limit
    if missing > limit * cluster.agents_at_start:
        cluster.outbox.fatal = (
            f"{missing} of {cluster.agents_at_start} agents have not returned within"
            f" --agent_reregister_timeout, which is over --recovery_agent_removal_limit"
            f"={limit:.0%}; none was removed. Bring them back, or raise the limit"
        )
        return
    cluster.awaits_agents = False
    for agent_id in cluster.expected_agents:
        give_up_on(cluster, agent_id)


def forget_old(cluster: Cluster, _: None) -> None:
    cluster.timers.set((forget_old, None), cluster.now + cluster.config.registry_gc_interval)
    cutoff = cluster.now - cluster.config.registry_max_agent_age
    histories = {
        registry.UNREACHABLE_AGENTS: cluster.unreachable_agents,
        registry.GONE_AGENTS: cluster.gone_agents,
    }
    writes: registry.Records = {}
    old = []
    for table, history in histories.items():
        for agent_id, since in history.items():
            if since < cutoff and not cluster.arriving_agents[agent_id]:
                for each in (table, registry.UNREACHABLE_INFOS, registry.HOLDS):
                    writes |= each.delete(agent_id)
                old.append((history, agent_id))

    def apply() -> None:
        for history, agent_id in old:
            history.pop(agent_id, None)
            cluster.unreachable_infos.pop(agent_id, None)
            cluster.holds.pop(agent_id, None)
            for framework, task_id in list(cluster.unreachable_tasks.get(agent_id, ())):
                tasks.pop_unreachable(cluster, framework, task_id)

    if writes:
        cluster.commit(writes, apply, lambda _: None)
