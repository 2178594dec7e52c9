"""Whether any known agent, and the role's limits, could ever hold a job."""

from msgspec.structs import replace

from runrig._internal.queue.core.model.amounts import Amounts, counted
from runrig._internal.queue.core.model.inventory import (
    Agent,
    Inventory,
    is_open_to,
    matches,
    reserved_for,
)
from runrig._internal.queue.core.model.records import JobSpec, Volume
from runrig._internal.queue.core.spec.building import BadOption


class Unfit(BadOption):
    """A newer inventory may say otherwise."""


def checked_spec(inventory: Inventory, plan: JobSpec, *, force: bool) -> JobSpec:
    """The plan with each volume tied to its host, so that a namesake is never taken for it."""
    if not force and (found := obstacle(inventory, plan)):
        raise Unfit(found[0], f"the job cannot fit: {found[1]}; to queue it anyway, use --force")
    if not plan.shape.volumes:
        return plan
    hosts = sorted({agent.host for agent in inventory.able(plan.shape, plan.role)})
    if len(hosts) > 1:
        raise BadOption(
            "volume",
            f"volume {plan.shape.volumes[0].name!r} is on {hosts[0]!r} and on {hosts[1]!r};"
            " choose with --on host=HOST",
        )
    volumes = tuple(replace(v, host=hosts[0]) if hosts else v for v in plan.shape.volumes)
    return replace(plan, shape=replace(plan.shape, volumes=volumes))


def obstacle(inventory: Inventory, plan: JobSpec) -> tuple[str, str] | None:
    """The option at fault, and a phrase that says why."""
    shape = plan.shape
    if not (able := inventory.able(shape, plan.role)):
        option, cause = _lack_of_agents(list(inventory.agents.values()), plan)
        return option, cause + _those_down(inventory.down, plan)
    if len(able) < shape.width:
        return "nodes", (
            f"it needs {shape.nodes} agents with {shape.amounts} each,"
            f" and the cluster has {len(able)}{_those_down(inventory.down, plan)}"
        )
    need = shape.amounts.times(shape.width)
    for role, limit in inventory.limits(plan.role):
        if not limit.covers(need):
            name = _short_of(limit, need)
            return name, (
                f"it needs {need.text(name)}, and role {role!r} has a limit of {limit.text(name)}"
            )
    return None


def _those_down(hosts: tuple[str, ...], plan: JobSpec) -> str:
    """One of them may be what the job needs."""
    if (named := dict(plan.shape.on).get("host")) is not None:
        hosts = (named,) if named in hosts else ()
    if len(hosts) > 1:
        return f" ({hosts[0]} and {len(hosts) - 1} more are down)"
    return f" ({hosts[0]} is down)" if hosts else ""


def _lack_of_agents(agents: list[Agent], plan: JobSpec) -> tuple[str, str]:
    shape, role = plan.shape, plan.role
    for volume in shape.volumes:
        if problem := _volume_problem(agents, volume, role):
            return "volume", problem
    if not agents:
        return "cpus", "the cluster has no agent"
    if not any(matches(shape, agent.host, agent.attributes) for agent in agents):
        wanted = " and ".join(repr(f"{key}={value}") for key, value in shape.on)
        return "on", f"no agent has {wanted}"
    if not (suitable := [agent for agent in agents if agent.suits(shape, role)]):
        return "volume", "no one agent has all its volumes and attributes"

    def nearness(agent: Agent) -> tuple[int, Amounts]:
        capacity = agent.capacity(role)
        return -sum(shape.amounts.minus(capacity)[i] * 1000 // n for i, n in needed), capacity

    needed = [(position, amount) for position, amount in enumerate(shape.amounts) if amount]
    largest = max(suitable, key=nearness)
    if (capacity := largest.capacity(role)).covers(shape.amounts):
        return "port", f"it needs {counted(shape.ports, 'port')}, and no agent has so many"
    which = "agent" if len(suitable) == len(agents) else "agent that suits it"
    gpus = " but no GPU" if shape.amounts.gpus and not capacity.gpus else ""
    return _short_of(capacity, shape.amounts), (
        f"it needs {shape.amounts}, and the largest {which}, {largest.host!r}, has {capacity}{gpus}"
    )


def _volume_problem(agents: list[Agent], volume: Volume, role: str) -> str | None:
    found = [resource for agent in agents if (resource := agent.volume(volume))]
    if not found and volume.host:
        return f"volume {volume.name!r} is on {volume.host!r}, which is away or has lost it"
    if not found:
        return f"no agent has a volume {volume.name!r} (see runrig volume list)"
    if not any(is_open_to(resource, role) for resource in found):
        return f"volume {volume.name!r} belongs to role {reserved_for(found[0])!r}, not {role!r}"
    return None


def _short_of(there: Amounts, need: Amounts) -> str:
    return next(name for name in need._fields if getattr(there, name) < getattr(need, name))
