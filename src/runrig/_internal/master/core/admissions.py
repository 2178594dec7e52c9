"""Admitting agents, a few at a time, so that thousands that return at once stall no one."""

from msgspec.structs import replace

from runrig._internal.auth.acls import ANYONE
from runrig._internal.base.errors import Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.master.core import (
    agent_reports,
    agents,
    authorization,
    conditions,
    drains,
    former_ids,
    inverse_offers,
    registry,
)
from runrig._internal.master.core.agent_removal import displace, lose_link
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.machines import machine_of
from runrig._internal.master.core.records import Agent, Answer, Arrival, place_of
from runrig._internal.master.core.views import AgentView
from runrig._internal.net.link import messages
from runrig._internal.resources import NOTHING, ResourceError
from runrig._internal.resources.names import id_problem
from runrig.wire import master, mesos

# Work is counted in tasks, and an agent itself is worth a few.
_MOST_WORK_UNDER_WAY = 800
_WORK_FOR_AN_AGENT = 4

_log = Logger(__name__)


def begin_waiting(cluster: Cluster) -> None:
    while cluster.arrivals and cluster.admission_work < _MOST_WORK_UNDER_WAY:
        _begin(cluster, cluster.arrivals.popleft())


def _begin(cluster: Cluster, arrival: Arrival) -> None:
    register = arrival.register
    work = _WORK_FOR_AN_AGENT + len(register.tasks)

    def settled(refusal: Refusal | None) -> None:
        cluster.admission_work -= work
        if refusal:
            _turn_away(cluster, arrival, messages.Refused(str(refusal)))
        if register.info.id:
            cluster.arriving_agents[name := register.info.id.value] -= 1
            if not cluster.arriving_agents[name]:
                del cluster.arriving_agents[name]

    cluster.admission_work += work
    if cluster.links.get(arrival.link) is not arrival or _is_turned_away(cluster, arrival):
        settled(None)
        return
    try:
        caller = cluster.link_callers.get(arrival.link, ANYONE)
        authorization.check_static_reservations(caller, register.info)
        report = agent_reports.read(register)
    except Refusal as refusal:
        settled(refusal)
    except ResourceError as error:
        settled(Refusal(f"its report does not add up: {error}"))
    else:
        _record(cluster, arrival, report, settled)


def _record(
    cluster: Cluster, arrival: Arrival, report: agent_reports.Report, settled: Answer
) -> None:
    info, link = arrival.register.info, arrival.link
    agent_id = info.id.value if info.id else f"{cluster.info.id}-S{cluster.next_serial('agent')}"
    info = replace(info, id=mesos.AgentID(agent_id), port=info.port or 5051)
    # One that is on record writes nothing, so it can return although the disk is full.
    was_on_record = cluster.recorded_info(agent_id) == info
    writes: registry.Records = {}
    if not was_on_record:
        writes = registry.AGENTS.put(agent_id, info) | registry.without_unreachable(agent_id)
    for framework_id, stored in agent_reports.unknown_frameworks(cluster, report).items():
        writes |= registry.FRAMEWORKS.put(framework_id, stored)

    def admit() -> None:
        if _is_turned_away(cluster, arrival):
            return
        if was_on_record and cluster.recorded_info(agent_id) != info:
            _turn_away(cluster, arrival, messages.Refused("its record changed while it registered"))
            return
        is_connected = cluster.links.get(link) is arrival
        agent = _admit(cluster, link, info, arrival.register, report)
        agents.receive(cluster, link, arrival.backlog)
        if not is_connected and agent.link == link:
            agents.link_closed(cluster, link)

    cluster.commit(writes, admit, settled)


def _is_turned_away(cluster: Cluster, arrival: Arrival) -> bool:
    register = arrival.register
    if order := _objection(cluster, register.info, register.ip) or _id_in_use(cluster, register):
        _turn_away(cluster, arrival, order)
    return order is not None


def _turn_away(
    cluster: Cluster, arrival: Arrival, order: messages.Refused | messages.Shutdown
) -> None:
    _log.warning("Turning away the agent on {!r}: {}", arrival.register.info.hostname, order.reason)
    cluster.links.pop(arrival.link, None)
    cluster.outbox.orders[arrival.link].append(order)
    cluster.outbox.closed_links.append(arrival.link)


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


def _id_in_use(
    cluster: Cluster, register: messages.Register
) -> messages.Refused | messages.Shutdown | None:
    """Keep a copy of a connected agent's work directory from taking that agent's place.

    A link can outlast its machine, so the newcomer is a copy only if the other answers afterwards.
    """
    agent = cluster.agents.get(register.info.id.value) if register.info.id else None
    if not agent or agent.link is None or register.instance in (None, agent.instance):
        return None
    assert register.instance
    in_use = f"its id is in use by the agent on {agent.info.hostname}"
    if agent.heard_at > agent.rivals.setdefault(register.instance, cluster.now):
        del agent.rivals[register.instance]
        return messages.Shutdown(
            f"{in_use}, of whose work directory it has a copy; start it again for an id of its own",
            is_failure=True,
        )
    cluster.outbox.order(agent, messages.Ping())
    return messages.Refused(in_use)


def _admit(
    cluster: Cluster,
    link: int,
    info: mesos.AgentInfo,
    register: messages.Register,
    report: agent_reports.Report,
) -> Agent:
    assert info.id and info.port
    config, agent_id = cluster.config, info.id.value
    scheme = "https" if cluster.config.uses_tls else "http"  # As in Mesos, all or none have TLS.
    url = mesos.URL(scheme, mesos.Address(info.port, info.hostname, register.ip), "/slave(1)")
    known = cluster.agents.get(agent_id)
    if agent := known:
        _forget_last_visit(cluster, agent, info)
    else:
        ledger = cluster.allocator.add_agent(agent_id, info, NOTHING)
        agent = cluster.agents[agent_id] = Agent(agent_id, info, url, ledger, cluster.now)
    predecessor = cluster.agents_by_place.get(place_of(agent_id, url, register.instance))
    if predecessor and predecessor is not agent and predecessor.link is None:
        displace(cluster, predecessor)
    agent.info = agent.ledger.info = info
    agent.url, agent.link, agent.missed_pings = url, link, 0
    agent.reregistered_at = cluster.now if register.info.id else None
    agent.unavailability = cluster.maintenance.windows.get(machine_of(info.hostname, register.ip))
    agent.instance, agent.is_copy, agent.rivals = register.instance, register.is_copy, {}
    cluster.links[link] = cluster.agents_by_place[agent.place] = agent
    cluster.unreachable_agents.pop(agent_id, None)
    cluster.unreachable_infos.pop(agent_id, None)
    cluster.counters["slave_reregistrations" if register.info.id else "slave_registrations"] += 1

    silence = config.agent_ping_timeout * config.max_agent_ping_timeouts + config.agent_ping_timeout
    cluster.outbox.order(agent, messages.Registered(agent_id, cluster.info, silence))
    agents.renew_lease(cluster, agent, register.sent_at)
    conditions.report(
        cluster, agent, register.condition if register.runs_jobs else conditions.NOT_UPGRADED
    )
    former_ids.claim(cluster, agent, register.former_ids)
    agent_reports.adopt(cluster, agent, report)
    cluster.expected_agents.pop(agent_id, None)
    drains.tell_agent(cluster, agent)
    cluster.update_openness(agent)
    cluster.workload_changed(agent)
    if agent.unavailability:
        cluster.maintenance.agents_to_ask_about[agent] = None
    agents.schedule_ping(cluster, agent)
    _log.info("Agent {agent_id} on {!r} registered", info.hostname, agent_id=agent_id)
    if not known:
        cluster.announce(lambda: _added_event(cluster, agent))
    return agent


def _forget_last_visit(cluster: Cluster, agent: Agent, info: mesos.AgentInfo) -> None:
    if agent.link is not None:
        cluster.outbox.closed_links.append(agent.link)
        lose_link(cluster, agent)
    cluster.timers.cancel((agents.give_up_on_tasks, agent))
    if cluster.agents_by_place.get(agent.place) is agent:
        del cluster.agents_by_place[agent.place]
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
