"""How the commands show what tasks really use. What was not measured is left blank."""

import time
from collections.abc import Mapping

from runrig._internal.base.units import short_duration_text
from runrig._internal.cli.amounts import amount_text
from runrig._internal.jobs.client.queue import Document

COLUMNS = ("CPUS-USED", "MEM-USED", "GPU-UTIL", "GPU-MEM")


def use_cells(use: Mapping[str, float | None] | None) -> dict[str, str]:
    """Return a cell for each of `COLUMNS`, from the `use` of a job or an attempt."""
    cpus, mem, utilization, gpu_mem = (
        use[field] if use else None for field in ("cpus", "mem_mb", "gpu_utilization", "gpu_mem_mb")
    )
    cells = (
        "" if cpus is None else f"{cpus:.2f}",
        "" if mem is None else amount_text("mem", round(mem, 1)),
        "" if utilization is None else _percent_text(utilization),
        "" if gpu_mem is None else amount_text("mem", round(gpu_mem, 1)),
    )
    return dict(zip(COLUMNS, cells, strict=True))


def _percent_text(percent: float) -> str:
    return "<1%" if 0 < percent < 1 else f"{percent:.0f}%"


def idle_text(flag: Document | None, *, counts_tasks: bool = False) -> str:
    """Say for how long a job or an attempt has left its GPUs unused, and when that ends it."""
    if not flag:
        return ""
    now, count = time.time(), flag["tasks"]
    where = f" in {count} task{'s' * (count > 1)}" if counts_tasks else ""
    text = f"idle GPUs{where}: unused for {short_duration_text(now - flag['since'])}"
    if flag["ends_at"] is None:
        return text
    left = flag["ends_at"] - now
    when = f"in {short_duration_text(left)}" if left >= 1 else "now"
    return f"warning: {text}; to be ended {when} by the role's --idle-gpu-limit"


def job_idle_text(job: Document) -> str:
    return idle_text(job.get("idle_gpus"), counts_tasks=job["tasks"] > 1)
