"""What people read: progress on stderr, and the table."""

import sys
import time
from typing import Any

from runrig._internal.base.units import decimal_duration_text
from runrig._internal.cli.output import table

_HEADER = ["ROLE", "JOBS", "CPU HOURS", "USE", "WAIT P50", "WAIT P99", "PREEMPTED", "WORK LOST"]


class Progress:
    """On a terminal it keeps to one line. In a log it takes a line for each tenth."""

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


def report_text(report: dict[str, Any]) -> str:
    groups = dict(report["roles"])
    if report["guaranteed"]["jobs_finished"]:
        groups["(guaranteed work)"] = report["guaranteed"]
    groups["(all work)"] = report
    skipped, early = report["jobs_skipped"], report["utilisation_during_arrivals"]
    return "\n".join(
        [
            table(_HEADER, [_row(name, figures) for name, figures in groups.items()]),
            "",
            f"Utilisation: {report['utilisation']:.1%} of {report['cpus']:,.15g} CPUs"
            f" over {_time_text(report['span_s'])}"
            + ("" if early is None else f", and {early:.1%} until the last submission"),
            f"Jobs: {report['jobs_read']:,} read, {report['jobs_finished']:,} finished,"
            f" {sum(skipped.values()):,} skipped",
            *(f"  {reason}: {count:,}" for reason, count in skipped.items()),
        ]
    )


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
