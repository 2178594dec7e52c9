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


def write_chart(outcome: ReplayResult, title: str, path: Path) -> None:
    span = outcome.span or 1
    unit = next((each for each in _TIME_UNITS.items() if span >= 3 * each[1]), ("seconds", 1))
    groups = _groups(outcome.finished)
    # A name is not a formula, and the same replay gives the same file.
    with matplotlib.rc_context({"text.parse_math": False, "svg.hashsalt": "runrig"}):
        figure = Figure(figsize=(12, 7), layout="constrained")
        use, waits = figure.subplots(2, sharex=True)
        figure.suptitle(title)
        _draw_use(use, groups, outcome.cpus, numpy.linspace(0, span, _STEPS + 1), unit[1])
        _draw_waits(waits, groups, unit[1])
        waits.set(xlabel=f"{unit[0].title()} since the first submission", xlim=(0, span / unit[1]))
        if groups:
            figure.legend(use.collections, groups, title="Role", loc="outside right upper")
        undated = "CreationDate" if path.suffix.lower() == ".pdf" else "Date"
        figure.savefig(path, dpi=120, metadata={undated: None})


def _groups(histories: list[JobRecord]) -> Groups:
    """Each of the busiest roles, and then all others together."""
    used: Counter[str] = Counter()
    for history in histories:
        used[history.job.role] += round(history.job.processors * history.job.run_time)
    groups: Groups = {role: [] for role, _ in used.most_common(_NAMED_ROLES)}
    for history in histories:
        name = history.job.role if history.job.role in groups else "all others"
        groups.setdefault(name, []).append(history)
    return groups


def _draw_use(
    axes: Axes, groups: Groups, cpus: float, edges: NDArray[numpy.float64], unit: int
) -> None:
    if groups:
        layers = [mean_use(histories, edges) for histories in groups.values()]
        steps = [numpy.append(layer, layer[-1]) for layer in layers]
        axes.stackplot(edges / unit, steps, colors=_COLOURS, step="post", linewidth=0)
    axes.axhline(cpus, color="black", linestyle="--", linewidth=0.8)
    axes.set(ylabel=f"CPUs in use, of {cpus:,.15g}", ylim=(0, 1.04 * cpus))


def mean_use(histories: list[JobRecord], edges: NDArray[numpy.float64]) -> NDArray[numpy.float64]:
    """The mean number of CPUs in use between each edge and the next."""
    changes = sorted(
        change
        for history in histories
        for run in history.runs
        for change in ((run.start, history.job.processors), (run.end, -history.job.processors))
    )
    times, deltas = numpy.array(changes, dtype=float).T
    cpu_seconds = numpy.append(0, numpy.cumsum(numpy.cumsum(deltas)[:-1] * numpy.diff(times)))
    at_edges: NDArray[numpy.float64] = numpy.interp(edges, times, cpu_seconds)
    return numpy.diff(at_edges) / numpy.diff(edges)


def _draw_waits(axes: Axes, groups: Groups, unit: int) -> None:
    longest = 10.0
    for rank, (histories, colour) in enumerate(zip(groups.values(), _COLOURS, strict=False)):
        times, waits = [each.submitted / unit for each in histories], [h.wait for h in histories]
        axes.scatter(times, waits, s=9, color=colour, linewidths=0, rasterized=True, zorder=-rank)
        longest = max(longest, *waits)
    axes.set_yscale("symlog", linthresh=10)
    axes.set_yticks(list(_WAIT_TICKS), list(_WAIT_TICKS.values()))
    axes.set(ylabel="Each job's wait, by when it was submitted", ylim=(-1, 2 * longest))
    axes.minorticks_off()
    axes.grid(axis="y", alpha=0.3)
