"""The queue's copy of the cluster's agents and of its roles' limits.

The master sends each change (`master/transports/queue_session.py`). An agent's state, its total
resources and the limits are current whenever a request or a scheduler event is handled. Only what
is allocated lags, so it guides backfill, the choice of ports and `why`, and never a refusal.
"""

import functools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from runrig._internal.queue.core.model.messages import (
    AgentAllocation,
    AgentsChanged,
    AgentStatus,
    QuotasChanged,
)
from runrig._internal.queue.core.model.records import Shape, Volume
from runrig._internal.resources import (
    NOTHING,
    Quantities,
    Ranges,
    ResourceKind,
    Resources,
    fitting,
    from_wire,
    gpus,
    quantities,
)
from runrig._internal.resources.constraints import Constraints
from runrig._internal.resources.ports import ports_in
from runrig._internal.scheduling.roles import RoleTree
from runrig.wire import mesos
from runrig.wire.scheduler import AttributeConstraint

_CACHED_SHAPES = 1024


@dataclass(eq=False, slots=True)
class Agent:
    """An agent as the queue knows it."""

    id: str
    info: mesos.AgentInfo
    total: Resources
    is_open: bool  # Tasks can start there.
    is_away: bool  # It is disconnected or awaited, and not cordoned.
    is_cordoned: bool
    problem: str | None  # Why it takes no job.
    former_ids: tuple[str, ...]
    taken_ports: Ranges  # By programs that the master knows nothing of.
    allocated: Resources = NOTHING
    foreign: Quantities = field(default_factory=dict)  # Allocated to other frameworks.
    foreign_parts: tuple[tuple[str, Quantities], ...] = ()  # As in `AgentAllocation`.

    @property
    def host(self) -> str:
        return self.info.hostname

    def capacity(self, role: str) -> Quantities:
        """Return the scalars that the role could have here, were nothing running."""
        return _usable(self.total, role).scalars

    def free(self, role: str) -> Quantities:
        """Return the scalars that the role could have here, beside what is allocated."""
        return quantities.excess(self.capacity(role), _usable(self.allocated, role).scalars)

    def has_room_for(self, shape: Shape, role: str) -> bool:
        """Return whether the scalars of one task of the shape are free here."""
        return quantities.covers(self.free(role), shape.quantities)

    def ports(self, role: str) -> Ranges:
        """Return the ports that the role could have here, whether or not they are free."""
        return ports_in(_usable(self.total, role))

    def volume(self, wanted: Volume) -> ResourceKind | None:
        """Return the volume if it is here, whichever role it is reserved for."""
        return find_volume(self.total, self.host, wanted)

    def suits(self, shape: Shape, role: str) -> bool:
        """Return whether it has the attributes and the volumes of the shape, whatever its size."""
        if not (shape.is_selective or shape.volumes):
            return True
        volumes = map(self.volume, shape.volumes)
        return meets_constraints(shape, self.info) and all(
            volume and fitting.is_open_to(role, volume) for volume in volumes
        )

    def could_hold_beside_margin(self, shape: Shape, role: str) -> bool:
        """Return whether the scalars of one task would leave the margin of all its GPUs."""
        room = gpus.beside_margin(self.total)
        return fitting.units_in(room, scalars_of(shape), may_use(role)) > 0

    def could_hold(self, shape: Shape, role: str) -> bool:
        """Return whether one task of the shape would fit here, were nothing running."""
        return (
            self.suits(shape, role)
            and fitting.units_in(self.total, scalars_of(shape), may_use(role)) > 0
            and (not shape.ports or self.ports(role).count() >= shape.ports)
        )


@dataclass(slots=True)
class _Feasible:
    """The agents that could hold one shape in one role."""

    agents: dict[str, Agent]
    changes_seen: int  # How many entries of `Inventory._changes` it reflects.


class Inventory:
    """All agents and limits, with a cache of the agents that could hold each shape."""

    def __init__(self) -> None:
        self.agents: dict[str, Agent] = {}
        self._unreachable: dict[str, str] = {}  # Host names, by agent id.
        self.capacity: Quantities = {}  # Of all agents together.
        self.roles = RoleTree()  # It has the limits. Its accounts stay empty.
        self.weights: dict[str, float] = {}  # These three are as in `QuotasChanged`.
        self.lends = False
        self.usage_half_life = 0.0
        self.excluded_from_shares: frozenset[str] = frozenset()
        self.version = 0  # Rises when an agent changes, other than in what is allocated.
        self._feasible: dict[tuple[Shape, str], _Feasible] = {}  # The least recently used first.
        self._services: dict[str, Quantities] = {}  # What their tasks hold, by agent.
        self._leaves_margin = functools.lru_cache(_CACHED_SHAPES)(self._could_leave_margin)
        self.feasible_by_models = functools.lru_cache(_CACHED_SHAPES)(self._count_by_models)
        self._changes: list[str] = []  # The ids of agents, in the order in which they changed.

    def update_agents(self, changed: AgentsChanged) -> None:
        for status in changed.present:
            self._put(status)
        for agent_id in (*changed.unreachable, *changed.removed):
            self._remove(agent_id)
        self._unreachable |= changed.unreachable
        self.version += 1
        self._leaves_margin.cache_clear()
        self.feasible_by_models.cache_clear()
        if len(self._changes) > 2 * len(self.agents):  # Starting afresh now costs less.
            self._feasible.clear()
            self._changes.clear()

    def update_allocation(self, allocation: AgentAllocation) -> None:
        if agent := self.agents.get(allocation.agent_id):
            agent.allocated, agent.foreign = from_wire(allocation.allocated), allocation.foreign
            agent.foreign_parts = allocation.foreign_parts

    def update_quotas(self, changed: QuotasChanged) -> None:
        self.roles = RoleTree.of(changed.quotas)
        self.excluded_from_shares = changed.excluded_from_shares
        self.weights, self.lends = changed.weights, changed.lends
        self.usage_half_life = changed.usage_half_life

    def unreachable_hosts(self) -> list[str]:
        """Return the hosts of the unreachable agents, but for those that are back under new ids."""
        if not self._unreachable:
            return []
        back = {each for agent in self.agents.values() for each in agent.former_ids}
        return [host for agent_id, host in self._unreachable.items() if agent_id not in back]

    def feasible(self, shape: Shape, role: str) -> Collection[Agent]:
        """Return the agents that could hold one task of the shape, were nothing running there.

        Only agents that have changed since the last call are examined again, so that a large
        cluster can register while jobs wait.
        """
        if (cached := self._feasible.pop((shape, role), None)) is None:
            found = {a.id: a for a in self.agents.values() if a.could_hold(shape, role)}
            cached = _Feasible(found, len(self._changes))
        for agent_id in self._changes[cached.changes_seen :]:
            if (agent := self.agents.get(agent_id)) and agent.could_hold(shape, role):
                cached.agents[agent_id] = agent
            else:
                cached.agents.pop(agent_id, None)
        cached.changes_seen = len(self._changes)
        self._feasible[shape, role] = cached
        if len(self._feasible) > _CACHED_SHAPES:
            del self._feasible[next(iter(self._feasible))]
        return cached.agents.values()

    def note_service(self, agent_id: str, amounts: Quantities, *, is_running: bool) -> None:
        """Record that a task of a service has started or ended."""
        held = self._services.setdefault(agent_id, {})
        (quantities.add if is_running else quantities.subtract)(held, amounts)
        if not held:
            del self._services[agent_id]
        self._leaves_margin.cache_clear()

    def leaves_margin(
        self, shape: Shape, role: str, excluded: frozenset[str], *, is_service: bool
    ) -> bool:
        """Return whether tasks of the shape must leave free GPUs their margin.

        All without GPUs must, unless they could then start nowhere once all but services had ended.
        A service is judged by empty agents, or its tasks would take the margin one by one.

        The master is told with each request, so that its offers and the queue's use of them agree.
        """
        if shape.amounts.gpus:
            return False
        return "gpus" not in self.capacity or self._leaves_margin(shape, role, excluded, is_service)

    def _could_leave_margin(
        self, shape: Shape, role: str, excluded: frozenset[str], is_service: bool
    ) -> bool:
        usable = beside_margin = 0
        for agent in self.feasible(shape, role):
            if not (agent.is_open or agent.is_away) or agent.id in excluded:
                continue
            fits = agent.could_hold_beside_margin(shape, role)
            if not is_service and (held := self._services.get(agent.id)):
                room = quantities.excess(agent.capacity(role), held)
                if not quantities.covers(room, shape.quantities):
                    continue
                need = quantities.total(shape.quantities, gpus.margin_for(room))
                fits &= quantities.covers(room, need)
            usable, beside_margin = usable + 1, beside_margin + fits
            if beside_margin == shape.width:
                return True
        return usable < shape.width  # Then the margin is not what keeps it from starting.

    def _count_by_models(self, shape: Shape, role: str) -> Counter[tuple[str, ...]]:
        """Return how many of the `feasible` agents have each set of GPU models."""
        return Counter(gpus.models_of(agent.info) for agent in self.feasible(shape, role))

    def _put(self, status: AgentStatus) -> None:
        agent = Agent(
            status.id,
            status.info,
            from_wire(status.total),
            is_open=status.is_connected and not (status.is_cordoned or status.problem),
            is_away=not (status.is_connected or status.is_cordoned),
            is_cordoned=status.is_cordoned,
            problem=status.problem,
            former_ids=status.former_ids,
            taken_ports=Ranges.of(status.taken_ports),
        )
        if old := self.agents.get(agent.id):
            quantities.subtract(self.capacity, old.total.scalars)
        quantities.add(self.capacity, agent.total.scalars)
        self.agents[agent.id] = agent
        self._unreachable.pop(agent.id, None)
        self._changes.append(agent.id)
        if status.allocation:
            self.update_allocation(status.allocation)

    def _remove(self, agent_id: str) -> None:
        self._unreachable.pop(agent_id, None)
        if old := self.agents.pop(agent_id, None):
            quantities.subtract(self.capacity, old.total.scalars)
            self._changes.append(agent_id)


# A job's shape, in the terms of `resources`


@functools.lru_cache(_CACHED_SHAPES)
def scalars_of(shape: Shape) -> Resources:
    """Return the scalars of one task, as resources that name no reservation."""
    return Resources({ResourceKind.of(name): amount for name, amount in shape.quantities.items()})


def may_use(role: str) -> fitting.MayUse:
    """Return the test of which kinds of resource a job in the role may use."""
    return functools.partial(fitting.is_open_to, role)


def constraints_of(shape: Shape) -> tuple[AttributeConstraint, ...]:
    """Return the job's `--on` as constraints, all of which an agent must meet."""
    return tuple(_constraint(key, text) for key, text in shape.on)


def values_in(text: str) -> tuple[str, ...]:
    """Return the values that `--on KEY=TEXT` lists. An attribute may itself hold a comma."""
    return tuple(dict.fromkeys([text, *map(str.strip, text.split(","))]))


def meets_constraints(shape: Shape, agent: mesos.AgentInfo) -> bool:
    """Return whether the agent has the attributes and the kind of GPU that the job asks for."""
    if shape.on and not _compiled_constraints(shape).allow(agent):
        return False
    return gpus.GpuKind(shape.gpu_models, shape.gpu_mem).allows(agent)


def find_volume(resources: Resources, host: str, wanted: Volume) -> ResourceKind | None:
    """Return the volume among a host's resources, unless the job is tied to another host's."""
    if wanted.host not in (None, host):
        return None
    return next((kind for kind in resources if kind.volume_id == wanted.name), None)


def _constraint(key: str, text: str) -> AttributeConstraint:
    selector, predicate = AttributeConstraint.Selector, AttributeConstraint.Predicate
    name, values = key.removesuffix("!").strip(), predicate.Values(values_in(text))
    return AttributeConstraint(
        selector(pseudoattribute_type="HOSTNAME")
        if name == "host"
        else selector(attribute_name=name),
        predicate(has_none=values) if key.endswith("!") else predicate(has_any=values),
    )


@functools.lru_cache(_CACHED_SHAPES)
def _compiled_constraints(shape: Shape) -> Constraints:
    return Constraints.of([constraints_of(shape)])


@functools.lru_cache(4096)
def _usable(resources: Resources, role: str) -> Resources:
    """Return what is open to the role, less volumes and disks that must be asked for by name."""
    return resources.where(lambda kind: fitting.is_open_to(role, kind) and not kind.disk)
