"""Which GPUs the agent's `gpus` resource stands for."""

import ctypes
import functools
import logging
import os
from typing import NamedTuple

from runrig._agent.isolators.config import IsolationConfig
from runrig._errors import StartupError
from runrig._flags.parsers import split_list

_log = logging.getLogger(__name__)


class Gpu(NamedTuple):
    name: str  # For CUDA_VISIBLE_DEVICES: its UUID if known, as CUDA and NVML number differently.
    number: int
    path: str | None = None  # None if NVML does not know it.


@functools.cache
def installed() -> tuple[Gpu, ...]:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return ()
    import pynvml  # Slow to import, and most machines have no use for it.

    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        found = tuple(
            Gpu(
                pynvml.nvmlDeviceGetUUID(one),
                i,
                f"/dev/nvidia{pynvml.nvmlDeviceGetMinorNumber(one)}",
            )
            for i, one in enumerate(handles)
        )
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        _log.warning("NVML is installed, but cannot list the GPUs: %s", error)
        return ()
    return found


def detected_gpus(config: IsolationConfig) -> int:
    """How many to offer if `--resources` does not say."""
    if config.isolation is not None and "gpu/nvidia" not in config.isolation:
        return len(config.nvidia_gpu_devices or ())
    return len(_candidates(config) or ())


def offered_gpus(config: IsolationConfig, count: int) -> list[Gpu]:
    """Without NVML they are only numbers, which still keeps well-behaved tasks apart."""
    if "gpu/nvidia" in (config.isolation or ()) and not installed():
        raise StartupError("--isolation names gpu/nvidia, but NVML finds no GPU; check nvidia-smi")
    if config.nvidia_gpu_devices is not None and len(config.nvidia_gpu_devices) != count:
        raise StartupError(f"--nvidia_gpu_devices must name as many as --resources has: {count}")
    if not count:
        return []
    if (candidates := _candidates(config)) is None:
        return [Gpu(str(index), index) for index in range(count)]
    if len(candidates) < count:
        raise StartupError(f"--resources has {count} gpus, but the agent can see {len(candidates)}")
    return candidates[:count]


def _candidates(config: IsolationConfig) -> list[Gpu] | None:
    """An agent that was itself given some of a machine's GPUs hands out only those."""
    if config.nvidia_gpu_devices is not None:
        return [_named(str(index), "--nvidia_gpu_devices") for index in config.nvidia_gpu_devices]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and installed():
        names = dict.fromkeys(name for name in split_list(visible) if name != "-1")
        return [_named(name, "CUDA_VISIBLE_DEVICES") for name in names]
    return list(installed()) or None


def _named(name: str, origin: str) -> Gpu:
    if not installed():
        return Gpu(name, int(name))
    for gpu in installed():
        if name == str(gpu.number) or gpu.name.startswith(name):
            return gpu
    raise StartupError(f"{origin} names the GPU {name}, which NVML does not know")
