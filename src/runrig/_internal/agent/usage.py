"""What a container's processes use."""

import contextlib
import time

from runrig._internal.agent.storage.volumes import bytes_of
from runrig._internal.resources import Resources
from runrig._internal.supervisor.tree import family
from runrig.wire import mesos


def measure(pid: int, allocated: Resources) -> mesos.ResourceStatistics:
    """Reads /proc, so it is for a thread."""
    import psutil  # Slow to import, and many agents are never asked.

    user = system = 0.0
    resident = processes = threads = 0
    for member in family(pid):
        with contextlib.suppress(psutil.Error), (process := psutil.Process(member)).oneshot():
            times = process.cpu_times()
            user += times.user + times.children_user
            system += times.system + times.children_system
            resident += process.memory_info().rss
            threads += process.num_threads()
            processes += 1
    memory = bytes_of(allocated.scalars.get("mem", 0))
    return mesos.ResourceStatistics(
        time.time(),
        processes=processes,
        threads=threads,
        cpus_user_time_secs=user,
        cpus_system_time_secs=system,
        cpus_soft_limit=allocated.scalars.get("cpus", 0) / 1000,
        mem_limit_bytes=memory,
        mem_soft_limit_bytes=memory,
        mem_rss_bytes=resident,
    )
