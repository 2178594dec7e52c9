"""A job's peak memory under cgroups v2, from the files as a kernel would fill them."""

import mmap

import pytest

from runrig._internal.agent.isolators.cgroups.peak import PeakMemory
from runrig._internal.agent.isolators.cgroups.v2 import CgroupV2

MB = 2**20


def show(directory, peak=0, anon=0, shmem=0, cache=0, mapped=0, faulted=0):
    sizes = {"anon": anon, "shmem": shmem, "file": cache + shmem, "file_mapped": mapped}
    lines = [f"{name} {size * MB}" for name, size in sizes.items()]
    (directory / "memory.stat").write_text(
        "\n".join([*lines, f"pgfault {faulted * MB // mmap.PAGESIZE}"])
    )
    (directory / "memory.current").write_text(str((anon + shmem + cache) * MB))
    (directory / "memory.peak").write_text(str(peak * MB))


@pytest.mark.parametrize(
    ("samples", "largest_process", "expected"),
    [
        ([{"peak": 302, "cache": 300, "faulted": 2}], 2, 2),
        ([{"peak": 302, "faulted": 2}], 2, 2),
        ([{"peak": 250, "cache": 10, "faulted": 240}], 60, 240),
        ([{"peak": 90, "anon": 10, "shmem": 80, "faulted": 10}], 10, 90),
        ([{"peak": 305, "anon": 5, "cache": 300, "mapped": 300, "faulted": 305}], 305, 5),
        ([{"peak": 302, "faulted": 2}, {"peak": 302, "faulted": 102}], 100, 100),
    ],
    ids=["cache", "deleted", "spike of several", "shared", "mapped", "under an earlier peak"],
)
def test_the_page_cache_is_left_out(tmp_path, samples, largest_process, expected):
    show(tmp_path)
    peak = PeakMemory(CgroupV2({"memory": str(tmp_path)}))
    for sample in samples:
        show(tmp_path, **sample)
        peak.sample()
    assert peak.finish(largest_process * MB) == expected * MB
