"""Whether a job could ever start: on some known agent, and within its role's limits.

One that could not is refused when it is submitted, unless it is forced. Nothing forces a job past
a user limit, or past the limits of the GPU models that it names. This ignores all that is running.
A job that fits, but for what its role or its user holds now, is queued and waits in `demand.py`.
"""

from typing import NamedTuple

from msgspec.structs import replace

from runrig._internal.base.spelling import is_near_miss, suggestion
from runrig._internal.queue.core.model.amounts import Amounts, counted, describe, describe_one
from runrig._internal.queue.core.model.inventory import (
    Agent,
    Inventory,
    meets_constraints,
    values_in,
)
from runrig._internal.queue.core.model.limits import passed_anywhere
from runrig._internal.queue.core.model.records import JobSpec, Shape, Volume
from runrig._internal.queue.core.spec.building import BadOption
from runrig._internal.resources import fitting, gpus, quantities
from runrig._internal.resources.text import attributes_text
from runrig._internal.scheduling import quota
from runrig._internal.scheduling.holdings import nothing_held
from runrig.wire import mesos

_MOST_NAMED = 10


class Infeasibility(NamedTuple):
    """Why a job can never start on the cluster as it is."""

    option: str  # The one at fault.
    cause: str


def checked_spec(inventory: Inventory, spec: JobSpec, *, force: bool) -> JobSpec:
    """Refuse a job that could never start, and return its spec with each volume tied to its host.

    So a volume of the same name elsewhere is never taken for it.
    """
    if found := _past_a_limit(inventory, spec, on_new_agents=True):
        raise BadOption(found.option, f"the job cannot fit: {found.cause}")
    if not force and (found := obstacle(inventory, spec)):
        raise BadOption(
            found.option, f"the job cannot fit: {found.cause}; to queue it anyway, use --force"
        )
    if not force:
        _check_excluded_keys(inventory, spec.shape)
    if not spec.shape.volumes:
        return spec
    hosts = sorted({agent.host for agent in inventory.feasible(spec.shape, spec.role)})
    if len(hosts) > 1:
        raise BadOption(
            "volume",
            f"volume {spec.shape.volumes[0].name!r} is on {hosts[0]!r} and on {hosts[1]!r};"
            " choose with --on host=HOST",
        )
    volumes = tuple(replace(v, host=hosts[0]) if hosts else v for v in spec.shape.volumes)
    return replace(spec, shape=replace(spec.shape, volumes=volumes))


def _check_excluded_keys(inventory: Inventory, shape: Shape) -> None:
    """Refuse a `KEY!=VALUE` whose key looks mistyped, since it would exclude nothing."""
    if not (keys := {key.removesuffix("!") for key, _ in shape.on if key.endswith("!")}):
        return
    agents = inventory.agents.values()
    known = {"host", *(each.name for agent in agents for each in agent.info.attributes)}
    for key in sorted(keys - known):
        if meant := next((each for each in sorted(known) if is_near_miss(key, each)), None):
            raise BadOption(
                "on",
                f"no agent has the attribute {key!r} (did you mean {meant}?);"
                " to queue the job anyway, use --force",
            )


def obstacle(inventory: Inventory, spec: JobSpec) -> Infeasibility | None:
    """Return why the job could never start, or None if it could."""
    shape = spec.shape
    if not (agents := inventory.feasible(shape, spec.role)):
        option, cause = _why_no_agent(inventory, spec)
        return Infeasibility(option, cause + _unreachable_note(inventory, spec))
    if len(agents) < shape.width:
        return Infeasibility(
            "nodes",
            f"it needs {shape.nodes} agents with {describe(shape.quantities)} each,"
            f" and the cluster has {len(agents)}{_unreachable_note(inventory, spec)}",
        )
    need = quantities.times(shape.quantities, shape.width)
    role = inventory.roles.nearest(spec.role)
    if limit := quota.exceeded_limit(role, need, as_if=quota.nothing_consumed):
        return Infeasibility(
            _option_for(limit.name),
            f"it needs {describe_one(limit.name, need[limit.name])}, and role {limit.role.name!r}"
            f" has a limit of {describe_one(limit.name, limit.remaining)}",
        )
    return _past_a_limit(inventory, spec)


def _past_a_limit(
    inventory: Inventory, spec: JobSpec, *, on_new_agents: bool = False
) -> Infeasibility | None:
    """Return the user limit or model limit that the job would pass by itself, if there is one."""
    shape = spec.shape
    passed = passed_anywhere(
        inventory, shape, spec.role, spec.user, nothing_held, on_new_agents=on_new_agents
    )
    if passed is None:
        return None
    resource = gpus.resource_in(passed.name)
    need = describe_one(resource, shape.quantities.get(resource, 0) * shape.width)
    if resource == "disk" and shape.volumes:
        need = "more disk, with its volumes"
    whose = "" if passed.user is None else " for each user"
    return Infeasibility(
        _option_for(resource),
        f"it needs {need}, and role {passed.role!r} has a limit of"
        f" {describe_one(passed.name, passed.limit)}{whose}",
    )


def _unreachable_note(inventory: Inventory, spec: JobSpec) -> str:
    """Return a remark on the agents that are down, since one may be what the job needs."""
    hosts = inventory.unreachable_hosts()
    if (named := dict(spec.shape.on).get("host")) is not None:
        hosts = [host for host in values_in(named) if host in hosts]
    if len(hosts) > 1:
        return f" ({hosts[0]} and {len(hosts) - 1} more are down)"
    return f" ({hosts[0]} is down)" if hosts else ""


def _why_no_agent(inventory: Inventory, spec: JobSpec) -> Infeasibility:
    shape, role, agents = spec.shape, spec.role, list(inventory.agents.values())
    for volume in shape.volumes:
        if problem := _volume_problem(agents, volume, role):
            return Infeasibility("volume", problem)
    if not agents:
        return Infeasibility("cpus", "the cluster has no agent")
    for name, _ in shape.scalars:
        if name not in inventory.capacity:
            return Infeasibility("resource", _unknown_resource(inventory, name))
    if found := _gpu_problem(agents, shape):
        return found
    if not any(meets_constraints(shape, agent.info) for agent in agents):
        return Infeasibility("on", _unmet_attributes([agent.info for agent in agents], shape))
    if not (suitable := [agent for agent in agents if agent.suits(shape, role)]):
        return Infeasibility("volume", "no one agent has all its volumes and attributes")
    which = "agent" if len(suitable) == len(agents) else "agent that suits it"
    return _why_too_small(suitable, which, spec)


def _unmet_attributes(agents: list[mesos.AgentInfo], shape: Shape) -> str:
    """Say that no agent meets the job's `--on`, and give the nearest key or value if one is off."""
    wanted = " and ".join(repr(f"{key}={value}") for key, value in shape.on)
    with_gpus = " with such GPUs" if shape.gpu_models or shape.gpu_mem else ""
    problem = f"no agent{with_gpus} has {wanted}"
    known = {"host": {agent.hostname for agent in agents}}
    for attribute in {each for agent in agents for each in agent.attributes}:
        known.setdefault(attribute.name, set()).add(attributes_text((attribute,)).partition(":")[2])
    for key, text in shape.on:
        if key.endswith("!"):
            continue
        if key not in known:
            keys = sorted(known)
            return f"{problem} ({suggestion(key, keys, '', f'the keys are {_listed(keys)}')})"
        if known[key].isdisjoint(values_in(text)):
            values = sorted(known[key])
            hint = suggestion(text, values, f"{key}=", f"{key} is one of {_listed(values)}")
            return f"{problem} ({hint})"
    return problem


def _unknown_resource(inventory: Inventory, name: str) -> str:
    if any(name in agent.total.quantities for agent in inventory.agents.values()):
        return f"the resource {name!r} is not a scalar"
    known = sorted(inventory.capacity)
    hint = suggestion(name, known, "", otherwise=f"agents have {_listed(known)}")
    return f"no agent has the resource {name!r} ({hint})"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (" and more" if names[_MOST_NAMED:] else "")


def _gpu_problem(agents: list[Agent], shape: Shape) -> Infeasibility | None:
    """Return why no agent has GPUs of the job's models and memory, if none has."""
    if not (shape.gpu_models or shape.gpu_mem):
        return None
    if not (with_gpus := [agent.info for agent in agents if "gpus" in agent.total.scalars]):
        return Infeasibility("gpus", "no agent has a GPU")
    if not (of_model := list(filter(gpus.GpuKind(shape.gpu_models).allows, with_gpus))):
        return Infeasibility("gpus", _unknown_model(with_gpus, shape.gpu_models))
    most = max(gpus.nominal_memory(gpus.memory_of(agent) or 0) for agent in of_model)
    if most >= shape.gpu_mem:
        return None
    which = f"{' or '.join(shape.gpu_models)} GPU".lstrip()
    largest = (
        f"the largest has {describe_one('mem', 1000 * most)}"
        if most
        else "no agent has the attribute gpu_mem"
    )
    return Infeasibility(
        "gpu_mem", f"no {which} has {describe_one('mem', 1000 * shape.gpu_mem)}; {largest}"
    )


def _unknown_model(agents: list[mesos.AgentInfo], wanted: tuple[str, ...]) -> str:
    for agent in agents:
        if not set(mixed := gpus.models_of(agent)).isdisjoint(wanted):
            return f"{agent.hostname!r} mixes GPU models; ask for any, as in {','.join(mixed)}:1"
    problem = f"no agent has the GPU model {' or '.join(map(repr, wanted))}"
    if not (known := sorted({model for agent in agents for model in gpus.models_of(agent)})):
        return f"{problem} (none says its model; see the attribute gpu_model)"
    hints = filter(None, (suggestion(model, known, "", otherwise="") for model in wanted))
    return f"{problem} ({next(hints, f'agents have {_listed(known)}')})"


def _why_too_small(agents: list[Agent], which: str, spec: JobSpec) -> Infeasibility:
    """Compare the job with the agent that comes nearest to holding it."""
    need = spec.shape.quantities
    names = list(dict.fromkeys((*Amounts._fields, *need)))

    def nearness(agent: Agent) -> tuple[int, list[int]]:
        capacity = agent.capacity(spec.role)
        lacking = quantities.excess(need, capacity)
        shortfall = sum(amount * 1000 // need[name] for name, amount in lacking.items())
        return -shortfall, [capacity.get(name, 0) for name in names]

    largest = max(agents, key=nearness)
    capacity = largest.capacity(spec.role)
    if not (lacking := quantities.excess(need, capacity)):
        ports = counted(spec.shape.ports, "port")
        return Infeasibility("port", f"it needs {ports}, and no agent has so many")
    has = describe({name: capacity[name] for name in names if name in capacity})
    absent = [name for name in lacking if name not in ("cpus", "mem", *capacity)]
    if absent:
        has += " but no " + " or ".join("GPU" if name == "gpus" else repr(name) for name in absent)
    return Infeasibility(
        _option_for(next(iter(lacking))),
        f"it needs {describe(need)}, and the largest {which}, {largest.host!r}, has {has}",
    )


def _volume_problem(agents: list[Agent], volume: Volume, role: str) -> str | None:
    found = [kind for agent in agents if (kind := agent.volume(volume))]
    if not found and volume.host:
        return f"volume {volume.name!r} is on {volume.host!r}, which is away or has lost it"
    if not found:
        return f"no agent has a volume {volume.name!r} (see runrig volume list)"
    if not any(fitting.is_open_to(role, kind) for kind in found):
        return f"volume {volume.name!r} belongs to role {found[0].role!r}, not {role!r}"
    return None


def _option_for(resource_name: str) -> str:
    return resource_name if resource_name in Amounts._fields else "resource"
