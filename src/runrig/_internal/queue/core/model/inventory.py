"""What the operator API last said of agents and roles."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from runrig._internal.queue.core.model.amounts import NOTHING, Amounts, amounts_in, limits_in, total
from runrig._internal.queue.core.model.records import Shape, Volume
from runrig.wire import mesos
from runrig.wire._attributes import has_value
from runrig.wire.master import Response

_SECONDS_KEPT_PER_AGENT = 0.01  # Asking then takes about a hundredth of a core, at any size.


@dataclass(frozen=True)
class Agent:
    id: str
    host: str
    attributes: tuple[mesos.Attribute, ...]
    resources: tuple[mesos.Resource, ...]
    allocated: tuple[mesos.Resource, ...] = ()
    open: bool = False  # Tasks can start there.
    foreign: Amounts = NOTHING  # Allocated to other frameworks.
    problem: str | None = None  # Why it takes no job.
    is_away: bool = True  # It is disconnected or awaited, and not drained.
    is_drained: bool = False
    _free: dict[str, Amounts] = field(default_factory=dict, compare=False)

    def capacity(self, role: str) -> Amounts:
        return amounts_in(each for each in self.resources if is_open_to(each, role))

    def free(self, role: str) -> Amounts:
        if role not in self._free:
            taken = amounts_in(each for each in self.allocated if is_open_to(each, role))
            self._free[role] = self.capacity(role).minus(taken)
        return self._free[role]

    def ports(self, role: str) -> list[range]:
        return port_spans(each for each in self.resources if is_open_to(each, role))

    def volume(self, wanted: Volume) -> mesos.Resource | None:
        return find_volume(self.resources, wanted) if wanted.host in (None, self.host) else None

    def suits(self, shape: Shape, role: str) -> bool:
        """Whether its attributes and volumes are right, whatever its size."""
        if not (shape.on or shape.volumes):
            return True
        volumes = map(self.volume, shape.volumes)
        return matches(shape, self.host, self.attributes) and all(
            volume and is_open_to(volume, role) for volume in volumes
        )


class Inventory:
    def __init__(self) -> None:
        self.agents: dict[str, Agent] = {}
        self.down: tuple[str, ...] = ()  # The hosts of unreachable agents.
        self.capacity = NOTHING
        self.taken_at = -math.inf
        self.version = 0
        self._limits: dict[str, Amounts] = {}
        self.able = functools.lru_cache(1024)(self._able)

    def set_agents(
        self, answer: Response.GetAgents, ours: Mapping[str, Amounts], now: float
    ) -> None:
        agents = [
            Agent(info.id.value, info.hostname, info.attributes, info.resources)
            for info in answer.recovered_agents
            if info.id
        ]
        agents += [
            Agent(
                info.id.value,
                info.hostname,
                info.attributes,
                agent.total_resources,
                agent.allocated_resources,
                agent.active and not (agent.deactivated or agent.problem),
                amounts_in(agent.allocated_resources).minus(ours.get(info.id.value, NOTHING)),
                agent.problem,
                not (agent.active or agent.deactivated),
                bool(agent.deactivated),
            )
            for agent in answer.agents
            if (info := agent.agent_info).id
        ]
        self.agents = {agent.id: agent for agent in agents}
        self.capacity = total(amounts_in(agent.resources) for agent in agents)
        self.taken_at, self.version = now, self.version + 1
        self.able.cache_clear()

    @property
    def shelf_life(self) -> float:
        return _SECONDS_KEPT_PER_AGENT * len(self.agents)

    def set_limits(self, roles: Iterable[Response.GetAccounts.Role]) -> None:
        self._limits = {role.name: limits_in(role.limits) for role in roles if role.limits}

    def limits(self, role: str) -> Iterator[tuple[str, Amounts]]:
        """The role's own, and its ancestors'."""
        while role:
            if role in self._limits:
                yield role, self._limits[role]
            role = role.rpartition("/")[0]

    def _able(self, shape: Shape, role: str) -> list[Agent]:
        """The agents that could hold such a task, were nothing else there."""
        return [
            agent
            for agent in self.agents.values()
            if agent.suits(shape, role)
            and agent.capacity(role).covers(shape.amounts)
            and (not shape.ports or sum(map(len, agent.ports(role))) >= shape.ports)
        ]


def is_within(role: str, ancestor: str) -> bool:
    return f"{role}/".startswith(f"{ancestor}/")


def reserved_for(resource: mesos.Resource) -> str | None:
    role = resource.reservations[-1].role if resource.reservations else resource.role
    return None if role == "*" else role


def is_open_to(resource: mesos.Resource, role: str) -> bool:
    owner = reserved_for(resource)
    return not resource.revocable and (owner is None or is_within(role, owner))


def matches(shape: Shape, host: str, attributes: tuple[mesos.Attribute, ...]) -> bool:
    return all(
        host == value
        if key == "host"
        else any(each.name == key and has_value(each, value) for each in attributes)
        for key, value in shape.on
    )


def find_volume(resources: Iterable[mesos.Resource], wanted: Volume) -> mesos.Resource | None:
    for each in resources:
        if each.disk and each.disk.persistence and each.disk.persistence.id == wanted.name:
            return each
    return None


def port_spans(resources: Iterable[mesos.Resource]) -> list[range]:
    return [
        range(span.begin, span.end + 1)
        for each in resources
        if each.name == "ports" and each.ranges
        for span in each.ranges.range
    ]
