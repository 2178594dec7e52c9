"""From what a container asks for to what its cgroup is given."""

import math

from runrig._internal.agent.container_types import Limitation
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.base.text_files import read_kernel_text
from runrig.wire import mesos

MEGABYTE = 2**20
# Mesos adds this to a command task for its executor, and frameworks have come to count on it.
_COMMAND_ALLOWANCE = 32 * MEGABYTE
_MIN_MEMORY = 64 * MEGABYTE  # Room for an interpreter, or for runc.
_UNLIMITED_FROM = 2**40  # Of CPUs or megabytes; a higher limit is none.


def has_limits(launch: Launch) -> bool:
    """Whether a container has limits of its own. Otherwise it shares its parent's."""
    return launch.parent is None or launch.linux.share_cgroups is False


def cpu_limits(launch: Launch, cap_at_request: bool) -> tuple[float, float | None]:
    """Return a container's weight and its cap, in CPUs."""
    share = launch.resources.scalars.get("cpus", 0) / 1000 or 0.1
    cap = launch.limits.get("cpus", share if cap_at_request else math.inf)
    return share, cap if cap < 2**16 else None


def memory_limits(launch: Launch) -> tuple[int, int | None]:
    """Return a container's soft and hard limit, in bytes."""
    allowance = _COMMAND_ALLOWANCE if launch.kind == "task" else 0
    request = launch.resources.scalars.get("mem", 0) / 1000
    soft, limit = int(request * MEGABYTE) + allowance, launch.limits.get("mem", request)
    return soft, max(
        int(limit * MEGABYTE) + allowance, _MIN_MEMORY
    ) if limit < _UNLIMITED_FROM else None


def memory_limitation(limit: int, used: int) -> Limitation:
    """Return the report of a container that has used too much memory. Both are in bytes."""
    return Limitation(
        "REASON_CONTAINER_LIMITATION_MEMORY",
        f"Memory limit exceeded: Requested: {limit // MEGABYTE}MB "
        f"Maximum Used: {used // MEGABYTE}MB; ask for more mem",
        (mesos.Resource("mem", "SCALAR", scalar=mesos.Value.Scalar(used // MEGABYTE)),),
    )


def default_process_limit() -> int:
    """Return a quarter of the processes that the machine can have."""
    names = ("pid_max", "threads-max")
    return min(int(read_kernel_text(f"/proc/sys/kernel/{name}")) for name in names) // 4
