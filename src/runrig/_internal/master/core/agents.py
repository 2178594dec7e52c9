"""Listening to agents, and noticing when they fall silent."""

import math

from runrig._internal.base.logs import Logger
from runrig._internal.master.core import absent_agents, conditions, frameworks, operations, tasks
from runrig._internal.master.core.agent_removal import UNREGISTERED, lose_link, remove
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.records import Agent, Arrival
from runrig._internal.net.link import messages
from runrig.wire import mesos
from runrig.wire.scheduler import Event

# How long a task that does not checkpoint outlives its agent's connection.
RECONNECT_SECONDS = 3.0
_PING_GRID_SECONDS = 0.05  # Pings that fall due together cost one wake-up.

_log = Logger(__name__)


def receive(cluster: Cluster, link: int, batch: list[messages.ToMaster]) -> None:
    for message in batch:
        peer = cluster.links.get(link)
        if isinstance(peer, Agent):
            peer.missed_pings, peer.heard_at = 0, cluster.now
            _obey(cluster, peer, message)
        elif peer is not None:
            peer.backlog.append(message)
        elif isinstance(message, messages.Register):
            _queue(cluster, link, message)


def _obey(cluster: Cluster, agent: Agent, message: messages.ToMaster) -> None:
    match message:
        case messages.StatusUpdate():
            tasks.receive_update(cluster, agent, message)
        case messages.Pong():
            renew_lease(cluster, agent, message.sent_at)
        case messages.Condition():
            conditions.report(cluster, agent, message)
            cluster.update_openness(agent)
        case messages.OperationUpdate():
            operations.receive_update(cluster, agent, message)
        case messages.ExecutorExited():
            tasks.executor_exited(cluster, agent, message)
        case messages.FrameworkEnded():
            frameworks.ended_on(cluster, agent, message.framework_id)
        case messages.ExecutorMessage():
            if framework := cluster.frameworks.get(message.framework_id):
                sender = mesos.AgentID(agent.id), mesos.ExecutorID(message.executor_id)
                event = Event(type="MESSAGE", message=Event.Message(*sender, message.data))
                cluster.outbox.tell(framework, event)
        case messages.ChannelData() | messages.ChannelCredit() | messages.CloseChannel():
            assert agent.link is not None
            cluster.outbox.channel_traffic.append((agent.link, message))
        case messages.Unregister():
            remove(cluster, [agent.id], UNREGISTERED, lambda _: None)
        case messages.Register():  # Its picture of itself has changed.
            assert agent.link is not None
            link = agent.link
            lose_link(cluster, agent)
            _queue(cluster, link, message)


def renew_lease(cluster: Cluster, agent: Agent, sent_at: float | None) -> None:
    """Call only when `missed_pings` has just been reset, since that is what keeps the promise.

    An agent of an earlier release gives no `sent_at`, and could not decode `Heard`.
    """
    if sent_at is not None and not agent.removals_under_way:
        agent.has_lease = True
        heard = messages.Heard(sent_at, cluster.config.lease_seconds, cluster.masters)
        cluster.outbox.order(agent, heard)


def _queue(cluster: Cluster, link: int, register: messages.Register) -> None:
    cluster.links[link] = arrival = Arrival(link, register)
    cluster.arrivals.append(arrival)
    if register.info.id:
        cluster.arriving_agents[register.info.id.value] += 1


def set_backed_up(cluster: Cluster, link: int, is_backed_up: bool) -> None:
    """Offers wait meanwhile, or large tasks could fill a slow link until it is dropped."""
    if isinstance(agent := cluster.links.get(link), Agent):
        agent.is_backed_up = is_backed_up
        cluster.update_openness(agent)


def link_closed(cluster: Cluster, link: int) -> None:
    if isinstance(agent := cluster.links.pop(link, None), Agent):
        _log.info("Agent {agent_id} disconnected", agent_id=agent.id)
        lose_link(cluster, agent)
        cluster.timers.set((give_up_on_tasks, agent), cluster.now + RECONNECT_SECONDS)


def give_up_on_tasks(cluster: Cluster, agent: Agent) -> None:
    """An agent that crashes takes with it the tasks that do not checkpoint."""
    for task in list(agent.tasks.values()):
        if not task.framework.info.checkpoint:
            text = "Its agent disconnected, and its framework does not checkpoint"
            tasks.end(cluster, task, "TASK_LOST", "REASON_AGENT_DISCONNECTED", text)


def schedule_ping(cluster: Cluster, agent: Agent) -> None:
    due = cluster.now + cluster.config.agent_ping_timeout
    cluster.timers.set((_ping, agent), math.ceil(due / _PING_GRID_SECONDS) * _PING_GRID_SECONDS)


def _ping(cluster: Cluster, agent: Agent) -> None:
    """Missed pings are counted, not timed, so that a master that was paused blames no one."""
    if cluster.agents.get(agent.id) is not agent:
        return
    agent.missed_pings += 1
    if absent_agents.is_absent(cluster, agent.id):
        absent_agents.give_up_on(cluster, agent.id)
    cluster.outbox.order(agent, messages.Ping())
    schedule_ping(cluster, agent)
