"""Choosing, at the agent's start, which GPUs its `gpus` resource stands for.

The inventory is kept on disk, so that a GPU that has failed or fallen off the bus keeps its place,
and the agent's resources do not change because of it.
"""

import glob
import itertools
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.gpus import device_files
from runrig._internal.agent.isolators.gpus.inventory import Gpu, GpuInventory
from runrig._internal.agent.isolators.gpus.nvml import NvmlReport, first_report
from runrig._internal.agent.isolators.workspaces import write_atomically
from runrig._internal.base import logs as logs
from runrig._internal.base.errors import StartupError
from runrig._internal.base.logs import Logger

RECORD = "meta/gpus.json"
_NUMBER = re.compile(r"[0-9]{1,6}")
_log = Logger(__name__)


def detected_gpus(config: IsolationConfig, work_dir: Path, earlier: int) -> int:
    """Return how many GPUs to offer if `--resources` does not say.

    `earlier` is how many the agent had before. Those of them that have failed still count.
    """
    named = config.nvidia_gpu_devices
    if config.isolation is not None and "gpu/nvidia" not in config.isolation:
        return len(named or ())
    if named is not None:
        return len(named)
    candidates, _ = _candidates(config, _load_and_survey(config, work_dir, earlier))
    whole = sum(gpu.is_listed and not gpu.is_mig for gpu in candidates)
    return max(whole, min(earlier, len(candidates)))


def offered_gpus(config: IsolationConfig, count: int, work_dir: Path) -> GpuInventory:
    """Return the inventory, with `count` of its GPUs marked as offered. Raises StartupError.

    Without NVML they are only numbers, which still keeps well-behaved tasks apart.
    """
    named = config.nvidia_gpu_devices
    inventory = _load_and_survey(config, work_dir, _expected(config, count))
    if "gpu/nvidia" in (config.isolation or ()) and not inventory.gpus:
        raise StartupError("--isolation names gpu/nvidia, but NVML finds no GPU; check nvidia-smi")
    if named is not None and len(named) != count:
        raise StartupError(f"--nvidia_gpu_devices must name as many as --resources has: {count}")
    if (report := first_report()) and report.problem:
        _log.warning("No GPU can be used: {}", report.problem)
    if not inventory.gpus:
        numbers = named or _own_numbers(count) or range(count)
        return GpuInventory([Gpu(number, is_offered=True) for number in numbers], has_driver=False)
    candidates, left_out = _candidates(config, inventory)
    if left_out:
        logs.notices.warning("{}", left_out)
    if len(candidates) < count:
        raise StartupError(f"--resources has {count} gpus, but the agent can see {len(candidates)}")
    ranked = _ranked(inventory, candidates, count)
    for gpu in inventory.gpus:
        gpu.is_offered = gpu in ranked[:count]
        if gpu.is_mig and gpu in ranked[count:]:
            logs.notices.warning("Not offering {}", gpu.failure)
    return inventory


def gpus_to_offer(config: IsolationConfig, count: int, work_dir: Path) -> list[Gpu]:
    """Return the GPUs that `offered_gpus` will mark, as far as NVML knows them."""
    if not count:
        return []
    inventory = _load_and_survey(config, work_dir, _expected(config, count))
    candidates = _candidates(config, inventory)[0] if inventory.gpus else []
    return _ranked(inventory, candidates, count)[:count]


def save_inventory(inventory: GpuInventory, work_dir: Path) -> None:
    try:
        (work_dir / RECORD).parent.mkdir(exist_ok=True)
        write_atomically(work_dir / RECORD, msgspec.json.encode(inventory))
    except OSError as error:
        _log.warning("Cannot record the GPUs: {}", error)


def _expected(config: IsolationConfig, count: int) -> int:
    """Return how many GPUs the machine must have, for the agent to offer `count`."""
    return max(config.nvidia_gpu_devices) + 1 if config.nvidia_gpu_devices else count


def _ranked(inventory: GpuInventory, candidates: list[Gpu], count: int) -> list[Gpu]:
    """Return the candidates in the order in which they are offered: as before, and sound first."""
    as_before = len(inventory.offered) == count
    return sorted(
        candidates,
        key=lambda gpu: (as_before and not gpu.is_offered, not gpu.is_listed, gpu.is_mig),
    )


def _load_and_survey(config: IsolationConfig, work_dir: Path, expected: int) -> GpuInventory:
    """Return the stored inventory, brought up to date by NVML.

    While NVML cannot count the GPUs, there are taken to be at least the `expected`.
    """
    try:
        inventory = msgspec.json.decode((work_dir / RECORD).read_bytes(), type=GpuInventory)
    except (OSError, msgspec.DecodeError):
        inventory = GpuInventory()
    report = first_report() or NvmlReport(
        problem="NVML is not installed" if inventory.gpus else None
    )
    selection = _selection(config)
    if report.problem:
        known = len(glob.glob("/proc/driver/nvidia/gpus/*"))
        least = max(expected, min(known, len(device_files.gpu_files())))
        inventory.gpus += map(Gpu, range(len(inventory.gpus), least))
    inventory.apply_survey(report, time.time())
    if selection != inventory.selection:  # Its numbers are those of today.
        inventory.gpus = [gpu for gpu in inventory.gpus if gpu.is_listed]
        inventory.selection = selection
    if all(gpu.is_listed for gpu in inventory.gpus):
        inventory.gpus.sort(key=lambda gpu: gpu.number)
    return inventory


def _selection(config: IsolationConfig) -> str | None:
    """Return the list that restricts the agent to some GPUs: its flag, or its own variable."""
    if config.nvidia_gpu_devices is not None:
        return ",".join(map(str, config.nvidia_gpu_devices))
    return os.environ.get("CUDA_VISIBLE_DEVICES")


def _candidates(config: IsolationConfig, inventory: GpuInventory) -> tuple[list[Gpu], str | None]:
    """Return the GPUs that the selection allows, and a warning if part of it was ignored.

    As for CUDA, the list ends before the first name that is no GPU's.
    """
    if inventory.selection is None:
        return inventory.gpus, None
    found: list[Gpu] = []
    for name in map(str.strip, inventory.selection.split(",")):
        if gpu := _find_gpu(name, inventory.gpus):
            if gpu not in found:
                found.append(gpu)
        elif name in ("", "-1"):
            break
        elif config.nvidia_gpu_devices is not None:
            raise StartupError(
                f"--nvidia_gpu_devices names the GPU {name}, which NVML does not know"
            )
        else:
            is_mig = name.startswith("MIG-")
            what = "a MIG instance, which is not supported" if is_mig else "no single GPU"
            return found, f"CUDA_VISIBLE_DEVICES is read only up to {name!r}: that is {what}"
    return found, None


def _find_gpu(name: str, gpus: Sequence[Gpu]) -> Gpu | None:
    """Return the GPU with this number, UUID or start of a UUID.

    A number is a place in the list, so that the loss of a GPU does not shift those after it.
    """
    if _NUMBER.fullmatch(name):
        return gpus[int(name)] if int(name) < len(gpus) else None
    matches = [gpu for gpu in gpus if gpu.uuid == name] or [
        gpu for gpu in gpus if name.startswith("GPU-") and gpu.name.startswith(name)
    ]
    return matches[0] if len(matches) == 1 else None


def _own_numbers(count: int) -> list[int] | None:
    """Return the first numbers in the agent's own CUDA_VISIBLE_DEVICES, if it has that many."""
    names = map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    numbers = list(dict.fromkeys(map(int, itertools.takewhile(_NUMBER.fullmatch, names))))
    return numbers[:count] if len(numbers) >= count else None
