"""Taking an agent out of the cluster, and telling frameworks what they lost with it."""

from typing import NamedTuple

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.master.core import (
    former_ids,
    frameworks,
    inverse_offers,
    operations,
    registry,
    tasks,
)
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.records import Agent, Answer, is_queue
from runrig._internal.net.link import messages
from runrig.wire import master, mesos
from runrig.wire.scheduler import Event

_log = Logger(__name__)


class Cause(NamedTuple):
    text: str
    metric: str
    task_state: mesos.TaskState = "TASK_LOST"
    reason: mesos.TaskStatusReason = "REASON_AGENT_REMOVED"
    operation_state: mesos.OperationState = "OPERATION_UNREACHABLE"


UNREACHABLE = Cause("it stopped answering", "reason_unhealthy", "TASK_UNREACHABLE")
UNREGISTERED = Cause("it left", "reason_unregistered")
REPLACED = Cause("a new agent has its address", "reason_registered")
MACHINE_DOWN = Cause("its machine is down for maintenance", "reason_unregistered")
GONE = Cause(
    "it was marked gone",
    "reason_unregistered",
    "TASK_GONE_BY_OPERATOR",
    "REASON_AGENT_REMOVED_BY_OPERATOR",
    "OPERATION_GONE_BY_OPERATOR",
)


def lose_link(cluster: Cluster, agent: Agent) -> None:
    if agent.link is not None:
        cluster.links.pop(agent.link, None)
    agent.link, agent.is_backed_up = None, False
    operations.lose_contact(agent)
    cluster.update_openness(agent)


def mark_gone(cluster: Cluster, agent_id: str, answer: Answer) -> None:
    if agent_id in cluster.gone_agents:
        answer(None)
    elif is_known(cluster, agent_id):
        remove(cluster, [agent_id], GONE, answer)
    else:
        raise Refusal(f"agent_id: no agent has the id {agent_id!r}", ErrorCode.NOT_FOUND)


def is_known(cluster: Cluster, agent_id: str) -> bool:
    places = (cluster.agents, cluster.expected_agents, cluster.unreachable_agents)
    return any(agent_id in place for place in places)


def remove(cluster: Cluster, agent_ids: list[str], cause: Cause, answer: Answer) -> None:
    leaving = [cluster.agents[name] for name in agent_ids if name in cluster.agents]

    def written(refusal: Refusal | None) -> None:
        for agent in leaving:
            agent.removals_under_way -= 1
        answer(refusal)

    for agent in leaving:
        agent.removals_under_way += 1
    writes = removal_writes(cluster, agent_ids, cause)
    cluster.commit(writes, lambda: apply_removal(cluster, agent_ids, cause), written)


def displace(cluster: Cluster, agent: Agent) -> None:
    """Remove a disconnected agent whose address a new one has taken.

    If it may still run jobs under its lease, only other frameworks' tasks are lost now, and it is
    removed when it has missed its pings.
    """
    if cluster.arriving_agents[agent.id]:  # It is back, and is about to get a lease.
        return
    if agent.has_lease and any(is_queue(task.framework.info) for task in agent.tasks.values()):
        text = _removal_text(agent, REPLACED)
        for task in [task for task in agent.tasks.values() if not is_queue(task.framework.info)]:
            tasks.end(cluster, task, REPLACED.task_state, REPLACED.reason, text)
    else:
        remove(cluster, [agent.id], REPLACED, lambda _: None)


def _removal_text(agent: Agent, cause: Cause) -> str:
    return f"Its agent {agent.info.hostname} was removed: {cause.text}"


def removal_writes(cluster: Cluster, agent_ids: list[str], cause: Cause) -> registry.Records:
    most = cluster.config.registry_max_agent_count
    writes: registry.Records = {}
    for agent_id in agent_ids:
        writes |= registry.AGENTS.delete(agent_id)
        if cause is UNREACHABLE:
            while len(cluster.unreachable_agents) >= max(most, 1):
                oldest, _ = cluster.unreachable_agents.popitem(last=False)
                cluster.unreachable_infos.pop(oldest, None)
                writes |= registry.without_unreachable(oldest)
            writes |= registry.UNREACHABLE_AGENTS.put(agent_id, cluster.now)
            if info := cluster.recorded_info(agent_id):
                writes |= registry.UNREACHABLE_INFOS.put(agent_id, info)
            continue
        writes |= registry.without_unreachable(agent_id) | registry.HOLDS.delete(agent_id)
        if cause is GONE:
            writes |= registry.GONE_AGENTS.make_room(cluster.gone_agents, most)
            writes |= registry.GONE_AGENTS.put(agent_id, cluster.now)
    return writes


def apply_removal(cluster: Cluster, agent_ids: list[str], cause: Cause) -> None:
    for agent_id in agent_ids:
        is_repeat = cause is UNREACHABLE and agent_id in cluster.unreachable_agents
        if is_repeat or not is_known(cluster, agent_id):
            continue
        _log.warning("Agent {agent_id} is removed: {}", cause.text, agent_id=agent_id)
        cluster.outbox.changes.agents[agent_id] = None
        info = cluster.recorded_info(agent_id)
        if agent := cluster.agents.get(agent_id):
            _dismantle(cluster, agent, cause)
        cluster.expected_agents.pop(agent_id, None)
        if cause is UNREACHABLE:
            assert info
            cluster.unreachable_agents[agent_id] = cluster.now
            cluster.unreachable_infos[agent_id] = info
        else:
            cluster.unreachable_infos.pop(agent_id, None)
            if cluster.unreachable_agents.pop(agent_id, None):
                _end_unreachable_tasks(cluster, agent_id, cause)
            cluster.holds.pop(agent_id, None)
        if cause is GONE:
            cluster.gone_agents[agent_id] = cluster.now
        cluster.counters["slave_removals"] += 1
        cluster.counters[f"slave_removals/{cause.metric}"] += 1
        failure = Event(type="FAILURE", failure=Event.Failure(mesos.AgentID(agent_id)))
        for framework in cluster.frameworks.values():
            cluster.outbox.tell(framework, failure)


def _dismantle(cluster: Cluster, agent: Agent, cause: Cause) -> None:
    if agent.link is not None:
        if cause is not UNREACHABLE:
            cluster.outbox.order(agent, messages.Shutdown(cause.text))
        cluster.outbox.closed_links.append(agent.link)
    lose_link(cluster, agent)
    cluster.tallies.note_lost(agent.id, agent.info.hostname)
    text = _removal_text(agent, cause)
    for task in list(agent.tasks.values()):
        tasks.end(cluster, task, cause.task_state, cause.reason, text)
    for executor in list(agent.executors.values()):
        tasks.forget_executor(cluster, executor)
    for operation in list(agent.operations.values()):
        operations.give_up(cluster, operation, cause.operation_state, text)
    for framework_id in list(agent.leaving):
        frameworks.ended_on(cluster, agent, framework_id)
    inverse_offers.reset_agent(cluster, agent)
    cluster.allocator.remove_agent(agent.ledger)
    cluster.maybe_drained.pop(agent, None)
    former_ids.claim(cluster, agent, ())
    del cluster.agents[agent.id]
    if cluster.agents_by_place.get(agent.place) is agent:
        del cluster.agents_by_place[agent.place]
    removed = master.Event.AgentRemoved(mesos.AgentID(agent.id))
    cluster.announce(lambda: master.Event(type="AGENT_REMOVED", agent_removed=removed))


def _end_unreachable_tasks(cluster: Cluster, agent_id: str, cause: Cause) -> None:
    text = f"Its agent was removed: {cause.text}"
    for framework, task_id in list(cluster.unreachable_tasks.get(agent_id, ())):
        status = tasks.end_unreachable(
            cluster, framework, task_id, cause.task_state, cause.reason, text
        )
        cluster.outbox.tell_status(framework, status)
