"""How the commands show what tasks really use. What was not measured is left blank."""

from collections.abc import Mapping

from runrig._internal.cli.amounts import amount_text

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
