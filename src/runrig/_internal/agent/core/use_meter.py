"""One task's use: its latest figures and its totals, worked out from its container's measurements.

GPUs count as idle only for as long as every measurement has found them all unused. So a doubt, such
as a gap in NVML's answers, a pause or the agent's restart, begins that time afresh.
"""

from msgspec.structs import replace

from runrig._internal.agent.container_types import GpuMeasurement, Measurement
from runrig.wire import mesos

_MIB = 2**20
_NO_GPUS = GpuMeasurement()
_LONGEST_GAP_SECONDS = 120.0  # GPUs' readings reach no further back.


class UseMeter:
    """Keeps a task's `TaskUse`. It may begin from the totals of a checkpoint."""

    __slots__ = ("reported", "use")

    def __init__(self, totals: mesos.TaskUse | None = None) -> None:
        self.use = totals or mesos.TaskUse()
        self.reported = totals  # The last that a master was sent.

    def add(
        self, seconds: float, part: Measurement, cpus: float | None, gpus: int, is_paused: bool
    ) -> None:
        """Count the last `seconds`, in which the task ran on `cpus` and held `gpus`.

        `part` is its part of its container's figures, with only the CPU time that is new.
        """
        old = self.use
        utilization, gpu_bytes = (gpus and part.gpus) or _NO_GPUS
        mem, gpu_mem = _mebibytes(part.memory), _mebibytes(gpu_bytes)
        is_idle = utilization == 0 and not is_paused and seconds <= _LONGEST_GAP_SECONDS
        self.use = mesos.TaskUse(
            cpus=cpus,
            mem=mem,
            gpu_utilization=utilization,
            gpu_mem=gpu_mem,
            gpu_idle_seconds=_plus(old.gpu_idle_seconds, seconds) if is_idle else None,
            cpu_seconds=_plus(old.cpu_seconds, part.cpu_seconds),
            mem_seconds=_plus(old.mem_seconds, mem, seconds),
            gpu_seconds=_plus(old.gpu_seconds, utilization, seconds * gpus / 100),
            gpu_mem_seconds=_plus(old.gpu_mem_seconds, gpu_mem, seconds),
            measured_gpu_seconds=_plus(
                old.measured_gpu_seconds, None if utilization is None else gpus, seconds
            ),
            peak_gpu_mem=old.peak_gpu_mem
            if gpu_mem is None
            else max(old.peak_gpu_mem or 0, gpu_mem),
        )

    @property
    def totals(self) -> mesos.TaskUse:
        """Its use without the figures that hold only for the moment."""
        return replace(
            self.use, cpus=None, mem=None, gpu_utilization=None, gpu_mem=None, gpu_idle_seconds=None
        )

    def final(self, cpu_seconds: float | None) -> mesos.TaskUse:
        """Return the totals of an ended task, whose reaped processes took `cpu_seconds`."""
        known = [each for each in (self.use.cpu_seconds, cpu_seconds) if each is not None]
        return replace(
            self.totals,
            cpu_seconds=max(known, default=None),
            gpu_idle_seconds=self.use.gpu_idle_seconds,
        )


def _mebibytes(size: float | None) -> float | None:
    return None if size is None else size / _MIB


def _plus(total: float | None, amount: float | None, times: float = 1.0) -> float | None:
    return total if amount is None else (total or 0.0) + amount * times
