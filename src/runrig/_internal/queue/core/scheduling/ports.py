"""Choosing ports. A request must name its ports, so they are chosen before any offer comes."""

import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from runrig._internal.queue.core.model.inventory import Agent, is_open_to, port_spans, reserved_for
from runrig._internal.queue.core.model.pending import SchedulingClass
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.scheduling.pool import port_ranges
from runrig.wire import mesos

# Below the ports that agents offer by default, and those that the kernel hands out.
RENDEZVOUS_PORTS = range(20000, 30000)
_MOST_TRIES = 2000


def for_rendezvous(queue: QueueState) -> int:
    """A gang's MASTER_PORT."""
    unused = (port for port in _in_turn(queue, [RENDEZVOUS_PORTS]) if port not in queue.ports)
    return next(unused, RENDEZVOUS_PORTS.start)


def requested(queue: QueueState, lane: SchedulingClass) -> tuple[mesos.Resource, ...]:
    """Keep the lane's ports while they are free where it has most room. Empty if none are."""
    shape, role = lane.kind.shape, lane.role
    agents = [agent for agent in queue.inventory.able(shape, role) if agent.open]
    roomy = [agent for agent in agents if agent.free(role).covers(shape.amounts)]
    for candidates in (roomy, agents):
        for ports in itertools.chain([lane.ports], _fresh(queue, lane, candidates)):
            having = (a for a in candidates if ports and _are_free(queue, a, role, ports))
            if len(found := list(itertools.islice(having, shape.width))) == shape.width:
                lane.ports = ports
                return tuple(_as_on(found[0], port, role) for port in ports)
    lane.ports = ()
    return ()


def _fresh(
    queue: QueueState, lane: SchedulingClass, agents: list[Agent]
) -> Iterator[tuple[int, ...]]:
    """If it can be, a port is in no other use by the queue, as agents may share a machine."""
    wanted = {port for other in queue.pending.by_role[lane.role].values() for port in other.ports}
    for agent in agents:
        free = (
            port
            for port in _in_turn(queue, agent.ports(lane.role))
            if _are_free(queue, agent, lane.role, (port,))
        )
        count = lane.kind.shape.ports
        some = list(itertools.islice(free, count + 64))
        some.sort(key=lambda port: port in queue.ports or port in wanted)
        if len(some) >= count:
            yield tuple(some[:count])


def _in_turn(queue: QueueState, spans: list[range]) -> Iterator[int]:
    """Each search begins somewhere else, so that a port which will not bind is left behind."""
    queue.ports_drawn += 1
    start, count = queue.settings.seed + 97 * queue.ports_drawn, sum(map(len, spans))
    for step in range(min(count, _MOST_TRIES)):
        position = (start + step) % count
        for span in spans:
            if position < len(span):
                yield span[position]
                break
            position -= len(span)


def _are_free(queue: QueueState, agent: Agent, role: str, ports: tuple[int, ...]) -> bool:
    ours = {port for run in queue.runs_on.get(agent.id, {}).values() for port in run.attempt.ports}
    there, taken = agent.ports(role), port_spans(agent.allocated)
    return all(
        port not in ours
        and any(port in span for span in there)
        and not any(port in span for span in taken)
        for port in ports
    )


def _as_on(agent: Agent, port: int, role: str) -> mesos.Resource:
    """With the reservation that it has there."""
    source = next(
        each
        for each in agent.resources
        if is_open_to(each, role) and any(port in span for span in port_spans([each]))
    )
    plain = mesos.Resource("ports", "RANGES", ranges=port_ranges((port,)))
    return replace(plain, reservations=source.reservations) if reserved_for(source) else plain
