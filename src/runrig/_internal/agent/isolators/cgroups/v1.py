"""cgroups v1: a directory for each controller."""

import contextlib
import errno
import mmap
import os
from collections.abc import Sequence
from typing import Any

from runrig._internal.agent.isolators.cgroups.cgroup import (
    HUGE_PAGE_BYTES,
    PERIOD_MICROSECONDS,
    Cgroup,
    MemoryStat,
    number,
    read,
    read_all,
    subdirectories,
    table,
    write,
)
from runrig._internal.agent.isolators.devices import ANY, DeviceRule

_NO_LIMIT_FROM = 2**62
_NEGLIGIBLE_BYTES = 2 * 2**20  # Even an empty cgroup is charged for some caches.
_MEMORY_STATISTICS = {
    "mem_rss_bytes": "total_rss",
    "mem_anon_bytes": "total_rss",
    "mem_cache_bytes": "total_cache",
    "mem_file_bytes": "total_cache",
    "mem_mapped_file_bytes": "total_mapped_file",
    "mem_swap_bytes": "total_swap",
    "mem_unevictable_bytes": "total_unevictable",
}


class CgroupV1(Cgroup):
    """A cgroup under v1. Unlike one under v2, it can be renamed, and so reused."""

    def delegate(self) -> None:
        if (memory := self.paths.get("memory")) and number(memory, "memory.use_hierarchy") == 0:
            write(memory, "memory.use_hierarchy", 1)

    def join_paths(self) -> list[str]:
        # Moving one thread is quicker than moving a process, which takes a lock on all.
        return [f"{path}/tasks" for path in self.directories]

    def path_for_runc(self, name: str) -> str:
        return name  # Relative, so beneath its caller's under every controller.

    def limit_cpu(self, share: float, cap: float | None) -> None:
        cpu = self.paths["cpu"]
        write(cpu, "cpu.shares", min(max(round(share * 1024), 2), 2**18))
        if cap is None and number(cpu, "cpu.cfs_quota_us") is None:
            return
        quota = -1 if cap is None else max(round(cap * PERIOD_MICROSECONDS), 1000)
        try:
            write(cpu, "cpu.cfs_quota_us", quota)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Which says that an ancestor's cap is lower.
                raise

    def limit_memory(self, soft: int, hard: int | None, swap_too: bool) -> None:
        memory = self.paths["memory"]
        write(memory, "memory.soft_limit_in_bytes", soft)
        files = ["memory.limit_in_bytes"]
        if swap_too and self.counts_swap():  # The limit of both must never be the lower.
            is_first = self.memory_limit() is None
            files.insert(1 if is_first else 0, "memory.memsw.limit_in_bytes")
        for name in files:
            write(memory, name, -1 if hard is None else hard)

    def counts_swap(self) -> bool:
        return os.path.exists(f"{self.paths['memory']}/memory.memsw.limit_in_bytes")

    def memory_limit(self) -> int | None:
        limit = number(self.paths["memory"], "memory.limit_in_bytes")
        return limit if limit and limit < _NO_LIMIT_FROM else None

    def peak_memory(self) -> int | None:
        return number(self.paths["memory"], "memory.max_usage_in_bytes")

    def memory(self) -> MemoryStat | None:
        sizes = table(read(self.paths["memory"], "memory.stat"))
        charged = number(self.paths["memory"], "memory.usage_in_bytes")
        if not sizes or charged is None:
            return None
        shared = sizes.get("total_shmem", 0)
        held = sizes["total_rss"] + shared
        faulted = sizes["total_pgfault"] * mmap.PAGESIZE + _huge_faults() * HUGE_PAGE_BYTES
        return MemoryStat(
            held, max(charged - held, 0), max(sizes["total_mapped_file"] - shared, 0), faulted
        )

    def cpu_seconds(self) -> float | None:
        cpuacct = self.paths.get("cpuacct")
        nanoseconds = number(cpuacct, "cpuacct.usage") if cpuacct else None
        return None if nanoseconds is None else nanoseconds / 1e9

    def oom_kills(self) -> int:
        texts = read_all(self.paths["memory"], "memory.oom_control", nested=False)
        return sum(table(text).get("oom_kill", 0) for text in texts)

    def oom_eventfd(self) -> int:
        memory = self.paths["memory"]
        alarm = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        try:
            with open(f"{memory}/memory.oom_control", "rb", 0) as control:
                write(memory, "cgroup.event_control", f"{alarm} {control.fileno()}")
        except OSError:
            os.close(alarm)
            raise
        return alarm

    def restrict_devices(self, rules: Sequence[DeviceRule], allow_others: bool) -> None:
        devices = self.paths["devices"]
        if not allow_others and read(devices, "devices.list").startswith("a "):
            write(devices, "devices.deny", "a")
        for rule in rules:
            major, minor = ("*" if part == ANY else part for part in (rule.major, rule.minor))
            name = "devices.allow" if rule.allow else "devices.deny"
            with contextlib.suppress(PermissionError):  # An ancestor may not use it either.
                write(devices, name, f"{rule.type} {major}:{minor} {rule.access}")

    def statistics(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if cpuacct := self.paths.get("cpuacct"):
            for mode, name in (("user", "usage_user"), ("system", "usage_sys")):
                found[f"cpus_{mode}_time_secs"] = (number(cpuacct, f"cpuacct.{name}") or 0) / 1e9
        if (cpu := self.paths.get("cpu")) and (quota := number(cpu, "cpu.cfs_quota_us")):
            periods = table(read(cpu, "cpu.stat"))
            found |= {
                "cpus_limit": quota / PERIOD_MICROSECONDS,
                "cpus_nr_periods": periods.get("nr_periods"),
                "cpus_nr_throttled": periods.get("nr_throttled"),
                "cpus_throttled_time_secs": periods.get("throttled_time", 0) / 1e9,
            }
        if memory := self.paths.get("memory"):
            sizes = table(read(memory, "memory.stat"))
            found |= {field: sizes.get(name) for field, name in _MEMORY_STATISTICS.items()}
            found["mem_total_bytes"] = number(memory, "memory.usage_in_bytes")
            found["mem_total_memsw_bytes"] = number(memory, "memory.memsw.usage_in_bytes")
        return found

    def is_reusable(self) -> bool:
        """Whether nothing of its container is left but what `reset_counters` clears."""
        if self.threads() != 0 or any(map(subdirectories, self.directories)):
            return False
        if not (memory := self.paths.get("memory")):
            return True
        charged = number(memory, "memory.usage_in_bytes")
        has_had_oom = table(read(memory, "memory.oom_control")).get("oom_kill")
        return charged is not None and charged < _NEGLIGIBLE_BYTES and not has_had_oom

    def reset_counters(self) -> None:
        if cpuacct := self.paths.get("cpuacct"):
            write(cpuacct, "cpuacct.usage", 0)
        if memory := self.paths.get("memory"):
            write(memory, "memory.max_usage_in_bytes", 0)

    def move_to(self, place: Cgroup) -> None:
        for old, new in zip(self.directories, place.directories, strict=True):
            os.rename(old, new)

    def _kill_or_hold(self) -> bool:
        with contextlib.suppress(OSError):
            self.limit_processes(0)  # Unlike freezing, this cannot hang a process that is in OOM.
        return False


def _huge_faults() -> int:
    """Return the whole machine's count of huge page faults, since v1 has none for a cgroup."""
    count = read("/proc", "vmstat").partition("\nthp_fault_alloc ")[2].partition("\n")[0]
    return int(count or 0)
