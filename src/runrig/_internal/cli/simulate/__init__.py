"""`runrig simulate`: replay a trace, and print the result.

`options` reads the command line. With --faults, `faults` runs the fault simulator instead.
"""

import logging
import os
import sys
import time
from pathlib import Path
from typing import Any

from runrig._internal.base.errors import Refusal
from runrig._internal.base.units import decimal_duration_text
from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.output import print_json, printable, table, warn
from runrig._internal.cli.simulate.options import (
    parse_options,
    scenario_of,
    warn_of_idle_roles,
    with_groups_members,
)
from runrig._internal.simulation.replay.driver import replay
from runrig._internal.simulation.replay.report import ReplayResult, report
from runrig._internal.simulation.traces import SkipReason, Trace, TraceError, read_trace

_CHART_SUFFIXES = (".png", ".svg", ".pdf")


def main(arguments: list[str]) -> int:
    if any(word.partition("=")[0] == "--faults" for word in arguments):
        from runrig._internal.cli.simulate import faults

        return faults.main(arguments)
    path, options = parse_options(arguments)
    if options.plot:
        _check_plot(options.plot)
    scenario = scenario_of(options)
    memory_unit = options.swf_memory if "mem" in options.resources.names else None
    trace = _read(path, memory_unit, options.default_role)
    warn_of_idle_roles(scenario, trace)
    scenario = with_groups_members(scenario, trace)
    logging.disable()  # The cores would report every job.
    try:
        result = replay(trace.jobs, scenario, _ProgressLine())
    except Refusal as refusal:
        raise CommandError(f"--roles: {refusal}") from None
    finally:
        logging.disable(logging.NOTSET)
    if result.first_refusal:
        count = result.skipped[SkipReason.REFUSED]
        warn(f"the queue refused {count:,} of the jobs; the first, on {result.first_refusal}")
    if result.skipped[SkipReason.TOO_MUCH_MEMORY] > len(result.finished):
        warn("most jobs' memory fits nowhere; --resources takes mem in MB, and see --swf_memory")
    document = report(trace, result)
    if options.json:
        print_json(document)
    else:
        print(_report_text(document))
    if options.plot:
        title = f"{path.name}: load {options.load:g}, preemption {options.preemption}"
        _plot(result, printable(title), options.plot)
    return 0


def _read(path: Path, memory_unit: str | None, default_role: str | None) -> Trace:
    """Return the trace, after warning of the lines and columns that are not used."""
    try:
        trace = read_trace(path, memory_unit, default_role)
    except TraceError as error:
        raise CommandError(printable(f"{path}: {error}")) from None
    if trace.ignored_columns:
        warn(f"{path}: these columns are not used: {', '.join(trace.ignored_columns)}")
    for line, why in trace.unreadable.items():
        warn(f"{path}: line {line} is skipped: {why}")
    if more := trace.skipped[SkipReason.UNREADABLE] - len(trace.unreadable):
        warn(f"{path}: {more:,} more lines cannot be read")
    return trace


def _check_plot(path: Path) -> None:
    """Refuse a chart that could not be written, before a replay that may be long."""
    if path.suffix.lower() not in _CHART_SUFFIXES:
        raise CommandError(f"--plot needs a name that ends in {' or '.join(_CHART_SUFFIXES)}")
    if not os.access(path.parent, os.W_OK):
        raise CommandError(f"--plot: {path.parent} is not a directory that you can write to")


def _plot(result: ReplayResult, title: str, path: Path) -> None:
    from runrig._internal.simulation.replay.chart import write_chart

    try:
        write_chart(result, title, path)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None


_HEADER = ["JOBS", "CPU HOURS", "USE", "WAIT P50", "WAIT P99", "PREEMPTED", "WORK LOST"]


class _ProgressLine:
    """Reports progress on stderr: in one line on a terminal, and else a line for each tenth."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._began = time.monotonic()
        self._shown = -1

    def __call__(self, done: int, total: int) -> None:
        step = (100 if self._on_terminal else 10) * done // total
        if step != self._shown:
            self._shown = step
            seconds = time.monotonic() - self._began
            text = f"Replayed {done:,} of {total:,} jobs ({100 * done // total}%) in {seconds:.0f}s"
            end = "\r" if self._on_terminal and done < total else "\n"
            print(text, end=end, file=sys.stderr, flush=True)


def _report_text(report: dict[str, Any]) -> str:
    groups = dict(report["roles"])
    if report["guaranteed"]["jobs_finished"]:
        groups["(guaranteed work)"] = report["guaranteed"]
    groups["(all work)"] = report
    skipped, early = report["jobs_skipped"], report["utilisation_during_arrivals"]
    tables = [_table("ROLE", groups)]
    if report["users"] != report["roles"]:  # Otherwise each user is a role.
        tables.append(_table("USER", report["users"]))
    ended = report["jobs_ended_by_role_time"]
    return "\n".join(
        [
            "\n\n".join(tables),
            "",
            f"Utilisation: {report['utilisation']:.1%} of {report['cpus']:,.15g} CPUs"
            f" over {_time_text(report['span_s'])}"
            + ("" if early is None else f", and {early:.1%} until the last submission"),
            f"Jobs: {report['jobs_read']:,} read, {report['jobs_finished']:,} finished,"
            f" {sum(skipped.values()):,} skipped",
            *(f"  {reason}: {count:,}" for reason, count in skipped.items()),
            *([f"Ended early by their roles' time limits: {ended:,}"] if ended else []),
        ]
    )


def _table(title: str, groups: dict[str, Any]) -> str:
    return table([title, *_HEADER], [_row(name, figures) for name, figures in groups.items()])


def _row(name: str, figures: dict[str, Any]) -> list[str]:
    return [
        name,
        f"{figures['jobs_finished']:,}",
        f"{figures['cpu_seconds'] / 3600:,.1f}",
        f"{figures['utilisation']:.1%}",
        _time_text(figures["wait_p50_s"]),
        _time_text(figures["wait_p99_s"]),
        f"{figures['preemptions']:,}",
        f"{figures['work_lost']:.1%}",
    ]


def _time_text(seconds: float | None) -> str:
    return "" if seconds is None else decimal_duration_text(seconds)
