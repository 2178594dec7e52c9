"""cgroups v2: one directory, whose processes are in a leaf so that it can have other children."""

import contextlib
import mmap
import os
from collections.abc import Sequence
from typing import Any

from runrig._internal.agent.isolators.cgroups import device_filter
from runrig._internal.agent.isolators.cgroups.cgroup import (
    HUGE_PAGE_BYTES,
    PERIOD_MICROSECONDS,
    Cgroup,
    MemoryStat,
    number,
    read,
    read_all,
    table,
    write,
)
from runrig._internal.agent.isolators.cgroups.hierarchies import path_within_mount
from runrig._internal.agent.isolators.devices import DeviceRule

CONTROLLERS = ("cpu", "memory", "pids")  # Killing and the device filter need none.
_MEMORY_STATISTICS = {
    "mem_rss_bytes": "anon",
    "mem_anon_bytes": "anon",
    "mem_cache_bytes": "file",
    "mem_file_bytes": "file",
    "mem_mapped_file_bytes": "file_mapped",
    "mem_unevictable_bytes": "unevictable",
    "mem_kmem_usage_bytes": "kernel",
}


class CgroupV2(Cgroup):
    """A cgroup under v2. Every controller in `paths` has the same directory."""

    @property
    def _path(self) -> str:
        return self.directories[0]

    def delegate(self) -> None:
        if wanted := [f"+{name}" for name in CONTROLLERS if name in self.paths]:
            write(self._path, "cgroup.subtree_control", " ".join(wanted))

    def join_paths(self) -> list[str]:
        self.child("leaf").create()
        return [f"{self._path}/leaf/cgroup.procs"]

    def path_for_runc(self, name: str) -> str:
        return f"{path_within_mount(self._path).rstrip('/')}/{name}"

    def limit_cpu(self, share: float, cap: float | None) -> None:
        write(self._path, "cpu.weight", min(max(round(share * 100), 1), 10_000))
        quota = "max" if cap is None else max(round(cap * PERIOD_MICROSECONDS), 1000)
        write(self._path, "cpu.max", f"{quota} {PERIOD_MICROSECONDS}")

    def limit_memory(self, soft: int, hard: int | None, swap_too: bool) -> None:
        write(self._path, "memory.low", soft)
        write(self._path, "memory.max", "max" if hard is None else hard)
        write(self._path, "memory.oom.group", 1)
        if swap_too and self.counts_swap():
            write(self._path, "memory.swap.max", 0)

    def counts_swap(self) -> bool:
        return os.path.exists(f"{self._path}/memory.swap.max")

    def memory_limit(self) -> int | None:
        return number(self._path, "memory.max")

    def peak_memory(self) -> int | None:
        return number(self._path, "memory.peak")

    def memory(self) -> MemoryStat | None:
        sizes, charged = (
            table(read(self._path, "memory.stat")),
            number(self._path, "memory.current"),
        )
        if not sizes or charged is None:
            return None
        held = sizes["anon"] + sizes["shmem"]
        faulted = (
            sizes["pgfault"] * mmap.PAGESIZE + sizes.get("thp_fault_alloc", 0) * HUGE_PAGE_BYTES
        )
        return MemoryStat(
            held, max(charged - held, 0), max(sizes["file_mapped"] - sizes["shmem"], 0), faulted
        )

    def cpu_seconds(self) -> float | None:
        microseconds = table(read(self._path, "cpu.stat")).get("usage_usec")
        return None if microseconds is None else microseconds / 1e6

    def oom_kills(self) -> int:
        texts = read_all(self._path, "memory.events.local", nested=False)
        return sum(table(text).get("oom_kill", 0) for text in texts)

    def oom_eventfd(self) -> None:
        return None

    def restrict_devices(self, rules: Sequence[DeviceRule], allow_others: bool) -> None:
        device_filter.install(self._path, rules, allow_others)

    def statistics(self) -> dict[str, Any]:
        cpu = table(read(self._path, "cpu.stat"))
        found: dict[str, Any] = {
            f"cpus_{mode}_time_secs": cpu.get(f"{mode}_usec", 0) / 1e6
            for mode in ("user", "system")
        }
        if (quota := read(self._path, "cpu.max").partition(" ")[0]).isdecimal():
            found |= {
                "cpus_limit": int(quota) / PERIOD_MICROSECONDS,
                "cpus_nr_periods": cpu.get("nr_periods"),
                "cpus_nr_throttled": cpu.get("nr_throttled"),
                "cpus_throttled_time_secs": cpu.get("throttled_usec", 0) / 1e6,
            }
        if "memory" in self.paths:
            sizes = table(read(self._path, "memory.stat"))
            found |= {field: sizes.get(name) for field, name in _MEMORY_STATISTICS.items()}
            found["mem_total_bytes"] = number(self._path, "memory.current")
            found["mem_swap_bytes"] = number(self._path, "memory.swap.current")
        return found

    def _kill_or_hold(self) -> bool:
        with contextlib.suppress(OSError):
            write(self._path, "cgroup.kill", 1)
            return True
        with contextlib.suppress(OSError):  # Before Linux 5.14. SIGKILL ends a frozen process.
            write(self._path, "cgroup.freeze", 1)
        return False
