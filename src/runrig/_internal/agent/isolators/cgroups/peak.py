"""The most memory that a job's task has held, without the page cache.

The kernel keeps a peak only of all that a cgroup is charged for. So the held part is sampled, and a
spike between two samples is worked out from that peak and from the largest process.
"""

from runrig._internal.agent.isolators.cgroups.cgroup import Cgroup, MemoryStat

_NEGLIGIBLE_BYTES = 4 * 2**20  # Under this, the cache is not worth telling apart.


class PeakMemory:
    """An estimate of one cgroup's peak, which each `sample` improves."""

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._last = cgroup.memory() or MemoryStat(0, 0, 0, 0)
        self._charged_peak = self._held = self._possible = self._mapped = 0

    def sample(self) -> None:
        charged_peak = self._cgroup.peak_memory() or 0
        if (now := self._cgroup.memory()) is None:
            return
        last, self._last = self._last, now
        # Memory comes through page faults, unlike the cache of a file that was written and deleted.
        possible = last.held + now.faulted - last.faulted
        spike = (
            charged_peak - max(last.other, now.other) if charged_peak > self._charged_peak else 0
        )
        self._charged_peak = charged_peak
        self._held = max(self._held, now.held, min(spike, possible))
        self._possible = max(self._possible, possible)
        self._mapped = max(self._mapped, now.mapped)

    def finish(self, largest_process: int | None) -> int | None:
        """Return the estimate, in bytes, for a task that has ended.

        `largest_process` is the kernel's peak for one process, with the files that it mapped.
        """
        charged_peak = self._cgroup.peak_memory()
        if charged_peak is not None and charged_peak < _NEGLIGIBLE_BYTES:
            return charged_peak
        self.sample()
        alone = (largest_process or 0) - self._mapped
        return max(self._held, min(alone, self._possible, charged_peak or alone))
