"""`runrig simulate`"""

import os
from pathlib import Path

from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.output import print_json, printable, warn
from runrig._internal.cli.simulate.options import parse_options
from runrig._internal.cli.simulate.output import Progress, report_text
from runrig._internal.cli.simulate.scenario import scenario_of, warn_of_idle_roles
from runrig._internal.simulation.replay import replay
from runrig._internal.simulation.report import Outcome, report
from runrig._internal.simulation.traces import Skip, Trace, TraceError, read_trace

_CHART_SUFFIXES = (".png", ".svg", ".pdf")


def main(arguments: list[str]) -> int:
    if any(word.partition("=")[0] == "--faults" for word in arguments):
        from runrig._internal.cli.simulate import faults

        return faults.main(arguments)
    path, options = parse_options(arguments)
    if options.plot:
        _check_plot(options.plot)
    scenario = scenario_of(options)
    trace = _read(path, options.swf_memory if "mem" in options.resources.names else None)
    warn_of_idle_roles(scenario, trace)
    outcome = replay(trace.jobs, scenario, Progress())
    if outcome.skipped[Skip.TOO_MUCH_MEMORY] > len(outcome.finished):
        warn("most jobs' memory fits nowhere; --resources takes mem in MB, and see --swf_memory")
    document = report(trace, outcome)
    if options.json:
        print_json(document)
    else:
        print(report_text(document))
    if options.plot:
        title = f"{path.name}: load {options.load:g}, preemption {options.preemption}"
        _plot(outcome, printable(title), options.plot)
    return 0


def _read(path: Path, memory_unit: str | None) -> Trace:
    try:
        trace = read_trace(path, memory_unit)
    except TraceError as error:
        raise CommandError(printable(f"{path}: {error}")) from None
    if trace.ignored_columns:
        warn(f"{path}: these columns are not used: {', '.join(trace.ignored_columns)}")
    for line, why in trace.unreadable.items():
        warn(f"{path}: line {line} is skipped: {why}")
    if more := trace.skipped[Skip.UNREADABLE] - len(trace.unreadable):
        warn(f"{path}: {more:,} more lines cannot be read")
    return trace


def _check_plot(path: Path) -> None:
    """Before the replay, which may be long."""
    if path.suffix.lower() not in _CHART_SUFFIXES:
        raise CommandError(f"--plot needs a name that ends in {' or '.join(_CHART_SUFFIXES)}")
    if not os.access(path.parent, os.W_OK):
        raise CommandError(f"--plot: {path.parent} is not a directory that you can write to")


def _plot(outcome: Outcome, title: str, path: Path) -> None:
    from runrig._internal.simulation.chart import write_chart

    try:
        write_chart(outcome, title, path)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
