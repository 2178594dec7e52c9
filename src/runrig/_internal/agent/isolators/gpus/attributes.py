"""The attributes by which an agent tells the model and the memory of its GPUs."""

import re
from collections.abc import Sequence

from runrig._internal.agent.isolators.gpus.inventory import Gpu
from runrig._internal.base import logs as logs
from runrig._internal.resources.gpus import MEMORY_ATTRIBUTE, MODEL_ATTRIBUTE, memory_of
from runrig.wire import mesos

_BRANDS = ("nvidia", "tesla", "geforce", "quadro", "grid")
_VARIANTS = ("ti", "super", "ada", "d")  # After its number, these make it another card.
_LEAST_MEGABYTES = 512  # Less was meant as gigabytes.


def with_gpu_attributes(
    given: tuple[mesos.Attribute, ...], offered: Sequence[Gpu]
) -> tuple[mesos.Attribute, ...]:
    """Return `--attributes`, with NVML's word on the offered GPUs for each that it leaves out."""
    names = {attribute.name for attribute in given}
    stated = mesos.AgentInfo("", attributes=given)
    if MEMORY_ATTRIBUTE in names and (memory_of(stated) or 0) < _LEAST_MEGABYTES:
        logs.notices.warning(
            "--attributes should give the megabytes of one GPU, or a size"
            " with its unit, as in gpu_mem:81920 or gpu_mem:80G"
        )
    found = []
    models = sorted({short_model(gpu.product) for gpu in offered if gpu.product} - {""})
    if models and MODEL_ATTRIBUTE not in names:
        text = mesos.Value.Text(",".join(models))
        found.append(mesos.Attribute(MODEL_ATTRIBUTE, "TEXT", text=text))
    sizes = [gpu.memory >> 20 for gpu in offered if gpu.memory]
    if sizes and MEMORY_ATTRIBUTE not in names:
        found.append(
            mesos.Attribute(MEMORY_ATTRIBUTE, "SCALAR", scalar=mesos.Value.Scalar(min(sizes)))
        )
    if len(models) > 1:
        logs.notices.warning(
            "The GPUs are of several models ({}), so only jobs that accept them all will run here;"
            " to keep them apart, run an agent for each model with --nvidia_gpu_devices",
            ", ".join(models),
        )
    return (*given, *found)


def short_model(product: str) -> str:
    """Return the model in NVML's name for a GPU: `a100` for "NVIDIA A100-SXM4-80GB".

    What follows its number is mostly the board and the memory, which are left out.
    """
    words = [word for word in re.findall(r"[a-z0-9]+", product.lower()) if word not in _BRANDS]
    for place, word in enumerate(words):
        if not word.isalpha():
            series = [] if word[0].isalpha() else words[:place]  # A6000 says enough, 4090 does not.
            return "".join([*series, word, *(w for w in words[place + 1 :] if w in _VARIANTS)])
    return "".join(words)
