"""The rules that concern GPUs alone: their model and memory, and the margin that is left for them.

An agent states model and memory in attributes, as in `gpu_model:a100;gpu_mem:81920`. Its resource
is plain `gpus`, so frameworks see what they would on Mesos. Limits, budgets and usage count the
GPUs that are held on it a second time, as `gpus:a100`.

The master does not know which of an agent's GPUs a task gets. So those of an agent with several
models (`gpu_model:a100,v100`) count as each, and serve only work that accepts them all.

A free GPU is of no use without a CPU and some memory beside it. Those are its *margin*, which work
without GPUs leaves free.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from runrig._internal.base.units import parse_size
from runrig._internal.resources import fitting
from runrig._internal.resources.arithmetic import Resources
from runrig._internal.resources.kind import ResourceKind
from runrig._internal.resources.quantities import Quantities, covers
from runrig.wire import mesos

MODEL_ATTRIBUTE = "gpu_model"
MEMORY_ATTRIBUTE = "gpu_mem"  # Of one GPU, in megabytes.
_PREFIX = "gpus:"
_MARGIN = {"cpus": 1, "mem": 1024}  # For each GPU.
# With ECC, a GDDR card reports up to 8% less than it is sold as: 46,068 MiB for "48 GB".
_SIZES_WITH_ECC = (16, 24, 32, 48)
_LEAST_PART_WITH_ECC = 0.92


class GpuKind(NamedTuple):
    """Which GPUs will do for some work."""

    models: tuple[str, ...] = ()  # In lower case. With none, any will.
    memory: int = 0  # The least for each GPU, in megabytes.

    def allows(self, agent: mesos.AgentInfo) -> bool:
        """Return whether every GPU of the agent is known to be of this kind."""
        if self.models and not ((models := models_of(agent)) and set(models) <= set(self.models)):
            return False
        return not self.memory or nominal_memory(memory_of(agent) or 0) >= self.memory


def models_of(agent: mesos.AgentInfo) -> tuple[str, ...]:
    """Return the models of the agent's GPUs, in lower case and sorted. Most have one or none."""
    if not agent.attributes:
        return ()
    models: set[str] = set()
    for attribute in agent.attributes:
        if attribute.name == MODEL_ATTRIBUTE:
            if attribute.text:
                models.update(filter(None, attribute.text.value.lower().split(",")))
            elif attribute.scalar:  # `gpu_model:4090` is read as a number.
                models.add(f"{attribute.scalar.value:.15g}")
    return tuple(sorted(models))


def memory_of(agent: mesos.AgentInfo) -> int | None:
    """Return the megabytes of the agent's smallest GPU, or None if it does not say."""
    for attribute in agent.attributes:
        if attribute.name == MEMORY_ATTRIBUTE:
            try:
                if attribute.scalar:
                    return int(attribute.scalar.value)
                return parse_size(attribute.text.value) >> 20 if attribute.text else None
            except (ValueError, OverflowError):
                return None
    return None


def nominal_memory(megabytes: int) -> int:
    """Return the size that a GPU with so many megabytes is sold as, which people ask for."""
    gigabytes = megabytes / 1024
    sold_as = (size for size in _SIZES_WITH_ECC if _LEAST_PART_WITH_ECC * size <= gigabytes <= size)
    return 1024 * next(sold_as, math.ceil(gigabytes))


def name_of(model: str) -> str:
    """Return the name under which GPUs of a model are counted: `gpus:a100`."""
    return _PREFIX + model.lower()


def model_in(name: str) -> str | None:
    """Return the model in a name such as `gpus:a100`, or None if it is a resource's own name."""
    return name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else None


def resource_in(name: str) -> str:
    """Return the resource that a limit or a budget of this name is on: `gpus` for `gpus:a100`."""
    return "gpus" if model_in(name) else name


def with_models(amounts: Quantities, models: Iterable[str]) -> Quantities:
    """Return what `amounts` count as on an agent with these models. That may be `amounts` itself.

    The result is for limits, budgets and usage. A share would count its GPUs twice.
    """
    if not models or "gpus" not in amounts:
        return amounts
    return amounts | dict.fromkeys(map(name_of, models), amounts["gpus"])


def margin_for(amounts: Quantities) -> Quantities:
    """Return the margin of the GPUs among `amounts`."""
    count = amounts.get("gpus")
    return {name: each * count for name, each in _MARGIN.items()} if count else {}


def has_margin(free: Resources) -> bool:
    """Return whether an agent's free resources hold the margin of all the GPUs among them."""
    return covers((free - beside_margin(free)).scalars, margin_for(free.scalars))


@functools.lru_cache(4096)
def beside_margin(free: Resources) -> Resources:
    """Return what is left of an agent's free resources once each of its GPUs has its margin.

    The margin of a reserved GPU comes from its role's reservations first, as a task's would.
    """
    left = free
    for kind, amount in free.items():
        if kind.name == "gpus" and kind.type == "SCALAR":
            amounts = margin_for({"gpus": amount})
            margin = Resources({ResourceKind.of(name): each for name, each in amounts.items()})
            may_use = functools.partial(fitting.is_open_to, kind.role or "*")
            left -= fitting.part_for(left, margin, may_use)
    return left
