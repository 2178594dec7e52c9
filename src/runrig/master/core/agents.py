"""An agent's life: joining, talking, falling silent and being removed."""

import logging
import math

from msgspec.structs import replace

from runrig.errors import Refusal
from runrig.link import messages
from runrig.master.core import (
    agent_reports,
    drains,
    frameworks,
    inverse_offers,
    operations,
    registry,
    tasks,
)
from runrig.master.core.agent_removal import (
    REPLACED,
    UNREGISTERED,
    lose_link,
    mark_unreachable,
    remove,
)
from runrig.master.core.cluster import Cluster
from runrig.master.core.machines import machine_of
from runrig.master.core.records import Agent
from runrig.master.core.views import AgentView
from runrig.resources import NOTHING, ResourceError
from runrig.resources.names import id_problem
from runrig.wire import master, mesos
from runrig.wire.scheduler import Event

# How long a task that does not checkpoint outlives its agent's connection.
RECONNECT_SECONDS = 3.0
_PING_GRID_SECONDS = 0.05  # Pings that fall due together cost one wake-up.

_log = logging.getLogger(__name__)


def receive(cluster: Cluster, link: int, batch: list[messages.ToMaster]) -> None:
    for message in batch:
        peer = cluster.links.get(link)
        if isinstance(peer, Agent):
            peer.missed_pings = 0
            _obey(cluster, peer, message)
        elif peer is not None:
            peer.append(message)
        elif isinstance(message, messages.Register):
            _register(cluster, link, message)


def _obey(cluster: Cluster, agent: Agent, message: messages.ToMaster) -> None:
    match message:
        case messages.StatusUpdate():
            tasks.receive_update(cluster, agent, message)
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
        case messages.Unregister():
            remove(cluster, [agent.id], UNREGISTERED, lambda _: None)
        case messages.Register():  # Its picture of itself has changed.
            assert agent.link is not None
            link = agent.link
            lose_link(cluster, agent)
            _register(cluster, link, message)


def _register(cluster: Cluster, link: int, register: messages.Register) -> None:
    def turn_away(order: messages.Refused | messages.Shutdown) -> None:
        _log.warning("Turning away the agent on %r: %s", register.info.hostname, order.reason)
        cluster.links.pop(link, None)
        cluster.outbox.orders[link].append(order)
        cluster.outbox.closed_links.append(link)

    info = register.info
    if order := _objection(cluster, info, register.ip):
        turn_away(order)
        return
    try:
        report = agent_reports.read(register)
    except ResourceError as error:
        turn_away(messages.Refused(f"its report does not add up: {error}"))
        return
    agent_id = info.id.value if info.id else f"{cluster.info.id}-S{cluster.next_serial('agent')}"
    info = replace(info, id=mesos.AgentID(agent_id), port=info.port or 5051)
    # Always written, since the agent's removal may be on its way to the disk.
    writes = registry.AGENTS.put(agent_id, info) | registry.UNREACHABLE_AGENTS.delete(agent_id)
    for framework_id, stored in agent_reports.unknown_frameworks(cluster, report).items():
        writes |= registry.FRAMEWORKS.put(framework_id, stored)
    backlog: list[messages.ToMaster] = []
    cluster.links[link] = backlog

    def admit() -> None:
        if order := _objection(cluster, info, register.ip):
            turn_away(order)
        else:
            is_connected = cluster.links.get(link) is backlog
            agent = _admit(cluster, link, info, register, report)
            receive(cluster, link, backlog)
            if not is_connected and agent.link == link:
                link_closed(cluster, link)

    def answer(refusal: Refusal | None) -> None:
        if refusal:
            turn_away(messages.Refused(str(refusal)))

    cluster.commit(writes, admit, answer)


def _objection(
    cluster: Cluster, info: mesos.AgentInfo, ip: str
) -> messages.Refused | messages.Shutdown | None:
    if info.id and (problem := id_problem(info.id.value, "its id")):
        return messages.Refused(problem)
    if info.id and info.id.value in cluster.gone_agents:
        return messages.Shutdown("it was marked gone")
    if cluster.maintenance.down and machine_of(info.hostname, ip) in cluster.maintenance.down:
        return messages.Shutdown("its machine is down for maintenance")
    if info.domain and not cluster.info.domain:
        return messages.Refused("it has a --domain, but the master has none")
    if cluster.config.require_agent_domain and not info.domain:
        return messages.Refused("the master requires it to have a --domain")
    return None


def _admit(
    cluster: Cluster,
    link: int,
    info: mesos.AgentInfo,
    register: messages.Register,
    report: agent_reports.Report,
) -> Agent:
    assert info.id and info.port
    config, agent_id = cluster.config, info.id.value
    url = mesos.URL("http", mesos.Address(info.port, info.hostname, register.ip), "/slave(1)")
    known = cluster.agents.get(agent_id)
    if agent := known:
        _forget_last_visit(cluster, agent, info)
    else:
        ledger = cluster.allocator.add_agent(agent_id, info, NOTHING)
        agent = cluster.agents[agent_id] = Agent(agent_id, info, url, ledger, cluster.now)
    predecessor = cluster.agents_by_url.get(url)
    if predecessor and predecessor is not agent and predecessor.link is None:
        remove(cluster, [predecessor.id], REPLACED, lambda _: None)
    agent.info = agent.ledger.info = info
    agent.url, agent.link, agent.missed_pings = url, link, 0
    agent.reregistered_at = cluster.now if register.info.id else None
    agent.unavailability = cluster.maintenance.windows.get(machine_of(info.hostname, register.ip))
    cluster.links[link] = cluster.agents_by_url[url] = agent
    cluster.unreachable_agents.pop(agent_id, None)
    cluster.counters["slave_reregistrations" if register.info.id else "slave_registrations"] += 1

    silence = config.agent_ping_timeout * config.max_agent_ping_timeouts + config.agent_ping_timeout
    cluster.outbox.order(agent, messages.Registered(agent_id, cluster.info, silence))
    agent_reports.adopt(cluster, agent, report)
    cluster.expected_agents.pop(agent_id, None)
    drains.tell_agent(cluster, agent)
    cluster.update_openness(agent)
    cluster.workload_changed(agent)
    if agent.unavailability:
        cluster.maintenance.agents_to_ask_about[agent] = None
    _schedule_ping(cluster, agent)
    _log.info("Agent %s on %r registered", agent_id, info.hostname)
    if not known:
        cluster.announce(lambda: _added_event(cluster, agent))
    return agent


def _forget_last_visit(cluster: Cluster, agent: Agent, info: mesos.AgentInfo) -> None:
    if agent.link is not None:
        cluster.outbox.closed_links.append(agent.link)
        lose_link(cluster, agent)
    cluster.timers.cancel((_give_up_on_tasks, agent))
    if cluster.agents_by_url.get(agent.url) is agent:
        del cluster.agents_by_url[agent.url]
    if (info.attributes, info.hostname, info.domain) != (
        agent.info.attributes,
        agent.info.hostname,
        agent.info.domain,
    ):
        cluster.allocator.clear_filters_on(agent.ledger)
        inverse_offers.reset_agent(cluster, agent)


def _added_event(cluster: Cluster, agent: Agent) -> master.Event:
    added = master.Event.AgentAdded(AgentView.of(cluster, agent).message())
    return master.Event(type="AGENT_ADDED", agent_added=added)


def link_closed(cluster: Cluster, link: int) -> None:
    if isinstance(agent := cluster.links.pop(link, None), Agent):
        _log.info("Agent %s disconnected", agent.id)
        lose_link(cluster, agent)
        cluster.timers.set((_give_up_on_tasks, agent), cluster.now + RECONNECT_SECONDS)


def _give_up_on_tasks(cluster: Cluster, agent: Agent) -> None:
    """An agent that crashes takes with it the tasks that do not checkpoint."""
    for task in list(agent.tasks.values()):
        if not task.framework.info.checkpoint:
            text = "Its agent disconnected, and its framework does not checkpoint"
            tasks.end(cluster, task, "TASK_LOST", "REASON_AGENT_DISCONNECTED", text)


def _schedule_ping(cluster: Cluster, agent: Agent) -> None:
    due = cluster.now + cluster.config.agent_ping_timeout
    cluster.timers.set((_ping, agent), math.ceil(due / _PING_GRID_SECONDS) * _PING_GRID_SECONDS)


def _ping(cluster: Cluster, agent: Agent) -> None:
    """Missed pings are counted, not timed, so that a master that was paused blames no one."""
    if cluster.agents.get(agent.id) is not agent:
        return
    if agent.missed_pings >= cluster.config.max_agent_ping_timeouts:
        mark_unreachable(cluster, agent.id)
    agent.missed_pings += 1
    cluster.outbox.order(agent, messages.Ping())
    _schedule_ping(cluster, agent)
