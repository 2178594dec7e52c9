"""Choosing ports. A request must name its ports, so they are chosen before any offer comes.

Each agent says which of its ports other programs have taken (`agent/isolators/taken_ports.py`).
"""

import itertools
from collections.abc import Iterator

from runrig._internal.jobs.constants import RENDEZVOUS_PORTS
from runrig._internal.queue.core.model.inventory import Agent
from runrig._internal.queue.core.model.pending import SchedulingClass
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.resources import NOTHING, Ranges, Resources
from runrig._internal.resources.ports import find_port, port_set, ports_in

_MOST_TRIES = 2000
_SPARE_CANDIDATES = 64


def for_rendezvous(queue: QueueState, agent_id: str) -> int:
    """Return a gang's MASTER_PORT, given its first rank's agent. It is no resource of any agent."""
    free = Ranges.of([RENDEZVOUS_PORTS]) - _taken_on(queue, agent_id)
    unused = (port for port in _search(queue, free) if port not in queue.ports)
    return next(unused, RENDEZVOUS_PORTS[0])


def are_taken(queue: QueueState, job_class: SchedulingClass, agent_id: str) -> bool:
    """Return whether another program on an agent has one of the ports chosen for the class."""
    return any(port in _taken_on(queue, agent_id) for port in job_class.ports)


def agents_to_avoid(queue: QueueState, job_class: SchedulingClass) -> set[str]:
    """Return the agents that would be offered for the class's ports, though they are taken."""
    agents = queue.inventory.feasible(job_class.key.shape, job_class.role)
    return {each.id for each in agents if each.taken_ports and are_taken(queue, job_class, each.id)}


def choose(queue: QueueState, job_class: SchedulingClass) -> Resources:
    """Choose the ports of the class's next task, and return them. Empty if none are free.

    They are free on as many agents as it needs, preferably on those that have room for it now.
    An earlier choice is kept for as long as it is as good.
    """
    shape, role = job_class.key.shape, job_class.role
    agents = [agent for agent in queue.inventory.feasible(shape, role) if agent.is_open]
    roomy = [agent for agent in agents if agent.has_room_for(shape, role)]
    for candidates in (roomy, agents):
        earlier = [job_class.ports] if job_class.ports else []
        for ports in itertools.chain(earlier, _fresh_choices(queue, job_class, candidates)):
            wanted = port_set(ports)
            having = (agent for agent in candidates if _free_on(queue, agent, role) >= wanted)
            if len(found := list(itertools.islice(having, shape.width))) == shape.width:
                job_class.ports = ports
                return Resources.sum(find_port(found[0].total, port) or NOTHING for port in ports)
    job_class.ports = ()
    return NOTHING


def _fresh_choices(
    queue: QueueState, job_class: SchedulingClass, agents: list[Agent]
) -> Iterator[tuple[int, ...]]:
    """Yield a choice from the free ports of each agent.

    Ports that the queue uses or wants anywhere else come last, since agents may share a machine.
    """
    role, count = job_class.role, job_class.key.shape.ports
    wanted = {port for other in queue.pending.by_role[role].values() for port in other.ports}
    for agent in agents:
        free = _free_on(queue, agent, role)
        some = list(itertools.islice(_search(queue, free), count + _SPARE_CANDIDATES))
        some.sort(key=lambda port: port in queue.ports or port in wanted)
        if len(some) >= count:
            yield tuple(some[:count])


def _search(queue: QueueState, ports: Ranges) -> Iterator[int]:
    """Yield ports, from another start each time, so that one which was just used can rest."""
    queue.port_searches += 1
    spans = [range(first, last + 1) for first, last in ports.spans]
    start, count = queue.settings.seed + 97 * queue.port_searches, ports.count()
    for step in range(min(count, _MOST_TRIES)):
        position = (start + step) % count
        for span in spans:
            if position < len(span):
                yield span[position]
                break
            position -= len(span)


def _free_on(queue: QueueState, agent: Agent, role: str) -> Ranges:
    """Return the agent's free ports. Our own are counted apart, since `allocated` lags."""
    runs = queue.runs_on.get(agent.id, {}).values()
    ours = port_set(port for run in runs for port in run.attempt.ports)
    return agent.ports(role) - ports_in(agent.allocated) - ours - agent.taken_ports


def _taken_on(queue: QueueState, agent_id: str) -> Ranges:
    agent = queue.inventory.agents.get(agent_id)
    return agent.taken_ports if agent else Ranges(())
