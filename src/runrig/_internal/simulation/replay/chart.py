"""A picture of a replay: CPUs in use, and waits."""

from collections import Counter
from pathlib import Path

import matplotlib
import numpy
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from runrig._internal.simulation.replay.report import JobRecord, ReplayResult

_NAMED_ROLES = 8
_STEPS = 600
_COLOURS = ["C0", "C1", "C2", "C3", "C4", "C5", "C6", "C9", "silver"]
_TIME_UNITS = {"days": 86400, "hours": 3600, "minutes": 60}
_WAIT_TICKS = {0: "0", 10: "10 s", 60: "1 min", 600: "10 min", 3600: "1 h", 86400: "1 day"}
_WAIT_TICKS |= {10 * 86400: "10 days", 100 * 86400: "100 days"}

Groups = dict[str, list[JobRecord]]


def write_chart(result: ReplayResult, title: str, path: Path) -> None:
    """Draw the chart into `path`, in the format that its suffix names."""
    span = result.span or 1
    unit = next((each for each in _TIME_UNITS.items() if span >= 3 * each[1]), ("seconds", 1))
    groups = _groups(result.finished)
    # A name is not a formula, and the same replay gives the same file.
    with matplotlib.rc_context({"text.parse_math": False, "svg.hashsalt": "runrig"}):
        figure = Figure(figsize=(12, 7), layout="constrained")
        use, waits = figure.subplots(2, sharex=True)
        figure.suptitle(title)
        _draw_use(use, groups, result.cpus, numpy.linspace(0, span, _STEPS + 1), unit[1])
        _draw_waits(waits, groups, unit[1])
        waits.set(xlabel=f"{unit[0].title()} since the first submission", xlim=(0, span / unit[1]))
        if groups:
            figure.legend(use.collections, groups, title="Role", loc="outside right upper")
        undated = "CreationDate" if path.suffix.lower() == ".pdf" else "Date"
        figure.savefig(path, dpi=120, metadata={undated: None})


def _groups(records: list[JobRecord]) -> Groups:
    """Return the jobs of each of the busiest roles, and then all others together."""
    used: Counter[str] = Counter()
    for record in records:
        used[record.job.role] += round(record.job.processors * record.job.run_time)
    groups: Groups = {role: [] for role, _ in used.most_common(_NAMED_ROLES)}
    for record in records:
        name = record.job.role if record.job.role in groups else "all others"
        groups.setdefault(name, []).append(record)
    return groups


def _draw_use(
    axes: Axes, groups: Groups, cpus: float, edges: NDArray[numpy.float64], unit: int
) -> None:
    if groups:
        layers = [mean_use(records, edges) for records in groups.values()]
        steps = [numpy.append(layer, layer[-1]) for layer in layers]
        axes.stackplot(edges / unit, steps, colors=_COLOURS, step="post", linewidth=0)
    axes.axhline(cpus, color="black", linestyle="--", linewidth=0.8)
    axes.set(ylabel=f"CPUs in use, of {cpus:,.15g}", ylim=(0, 1.04 * cpus))


def mean_use(records: list[JobRecord], edges: NDArray[numpy.float64]) -> NDArray[numpy.float64]:
    """Return the mean number of CPUs in use between each edge and the next."""
    changes = sorted(
        change
        for record in records
        for run in record.runs
        for change in ((run.start, record.job.processors), (run.end, -record.job.processors))
    )
    times, deltas = numpy.array(changes, dtype=float).T
    cpu_seconds = numpy.append(0, numpy.cumsum(numpy.cumsum(deltas)[:-1] * numpy.diff(times)))
    at_edges: NDArray[numpy.float64] = numpy.interp(edges, times, cpu_seconds)
    return numpy.diff(at_edges) / numpy.diff(edges)


def _draw_waits(axes: Axes, groups: Groups, unit: int) -> None:
    longest = 10.0
    for rank, (records, colour) in enumerate(zip(groups.values(), _COLOURS, strict=False)):
        times, waits = [each.submitted / unit for each in records], [each.wait for each in records]
        axes.scatter(times, waits, s=9, color=colour, linewidths=0, rasterized=True, zorder=-rank)
        longest = max(longest, *waits)
    axes.set_yscale("symlog", linthresh=10)
    axes.set_yticks(list(_WAIT_TICKS), list(_WAIT_TICKS.values()))
    axes.set(ylabel="Each job's wait, by when it was submitted", ylim=(-1, 2 * longest))
    axes.minorticks_off()
    axes.grid(axis="y", alpha=0.3)
