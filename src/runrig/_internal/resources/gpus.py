"""The model and the memory of an agent's GPUs, and the names under which a model is limited.

An agent states both in attributes, as in `gpu_model:a100;gpu_mem:81920`. Its resource is plain
`gpus`, so frameworks see what they would on Mesos. Limits, budgets and usage count the GPUs that
are held on it a second time, as `gpus:a100`.

The master does not know which of an agent's GPUs a task gets. So those of an agent with several
models (`gpu_model:a100,v100`) count as each, and serve only work that accepts them all.
"""

from collections.abc import Iterable

from runrig._internal.base.units import parse_size
from runrig._internal.resources.quantities import Quantities
from runrig.wire import mesos

MODEL_ATTRIBUTE = "gpu_model"
MEMORY_ATTRIBUTE = "gpu_mem"  # Of one GPU, in megabytes.
_PREFIX = "gpus:"


def models_of(agent: mesos.AgentInfo) -> tuple[str, ...]:
    """Return the models of the agent's GPUs, in lower case and sorted. Most have one or none."""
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


def name_of(model: str) -> str:
    """Return the name under which GPUs of a model are counted: `gpus:a100`."""
    return _PREFIX + model.lower()


def model_in(name: str) -> str | None:
    """Return the model in a name such as `gpus:a100`, or None if it is a resource's own name."""
    return name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else None


def with_models(amounts: Quantities, models: Iterable[str]) -> Quantities:
    """Return what `amounts` count as on an agent with these models. That may be `amounts` itself.

    The result is for limits, budgets and usage. A share would count its GPUs twice.
    """
    if not models or "gpus" not in amounts:
        return amounts
    return amounts | dict.fromkeys(map(name_of, models), amounts["gpus"])
