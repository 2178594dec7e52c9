"""`runrig usage`: the hours that roles and users were allocated, and what is left of budgets."""

import argparse
import time
from collections.abc import Sequence

from runrig._internal.base.moments import portable_moment
from runrig._internal.cli.amounts import SIZES
from runrig._internal.cli.arguments import ArgumentParser
from runrig._internal.cli.connection import add_master_option, master_of
from runrig._internal.cli.jobs.phrases import size_text
from runrig._internal.cli.jobs.session import queue_at
from runrig._internal.cli.output import add_json_option, print_json, table
from runrig._internal.jobs.client.queue import Document

_ALLOCATED = {"CPU-HOURS": "cpu_hours", "MEM-GB-HOURS": "mem_gb_hours", "GPU-HOURS": "gpu_hours"}
_USED = {
    "CPU-USED": "cpu_hours_used",
    "MEM-USED": "mem_gb_hours_used",
    "GPU-USED": "gpu_hours_used",
    "GPU-MEM-USED": "gpu_mem_gb_hours_used",
}


def usage(arguments: list[str]) -> int:
    parser = ArgumentParser(
        prog="runrig usage",
        description="Show the CPU, memory and GPU hours that jobs and frameworks were allocated"
        " and really used, the output that is kept now, and what is left of each budget.",
        examples=["", "--since 7d --by user", "--since 2026-09 --until 2026-09 --role ml"],
    )
    parser.add_argument(
        "--since",
        metavar="TIME",
        help="how far back, or a date such as 2026-09-01; default: 30d before --until",
    )
    parser.add_argument(
        "--until", metavar="TIME", help="the same; a date counts whole; default: now"
    )
    parser.add_argument("--by", choices=["role", "user"], default="role", help="default: role")
    parser.add_argument("--role", help="only this role, with its sub-roles")
    add_master_option(parser)
    add_json_option(parser)
    options = parser.parse_args(arguments)
    since, until = (_moment(parser, options, name) for name in ("since", "until"))
    with queue_at(master_of(options)) as queue:
        answer = queue.read("/usage", since=since, until=until, by=options.by, role=options.role)
    if options.json:
        print_json(answer)
        return 0
    print(_hours_table(answer["rows"], options.by))
    if budgets := answer.get("budgets"):
        print(f"\n{_budgets_table(budgets)}")
    return 0


def _moment(parser: ArgumentParser, options: argparse.Namespace, name: str) -> str | None:
    """Return --since or --until for the master, which may be in another time zone."""
    if (text := getattr(options, name)) is None:
        return None
    try:
        return portable_moment(text, time.time(), is_end=name == "until")
    except ValueError as error:
        parser.error(f"--{name}: {error}")


def _hours_table(rows: Sequence[Document], by: str) -> str:
    """Return the table of hours. Columns of real use appear once something was measured."""
    used = {
        heading: field
        for heading, field in _USED.items()
        if any(row.get(field) is not None for row in rows)
    }
    others = sorted({name for row in rows for name in row.get("resource_hours", ())})
    cells = [
        [
            row["name"],
            *(_hours_text(row[field]) for field in _ALLOCATED.values()),
            *(_hours_text(_shown(name, row["resource_hours"].get(name, 0))) for name in others),
            *(_hours_text(row[field]) for field in used.values()),
            str(row["kept_jobs"]),
            size_text(row["kept_mb"]),
        ]
        for row in rows
    ]
    units = (f"{name}-GB" if name in SIZES else name for name in others)
    hours = [*_ALLOCATED, *(f"{unit.upper()}-HOURS" for unit in units)]
    return table([by.upper(), *hours, *used, "KEPT-JOBS", "KEPT"], cells)


def _budgets_table(budgets: Sequence[Document]) -> str:
    named = {each["role"] for each in budgets if each["user"] not in (None, "*")}

    def whose(budget: Document) -> str:
        if budget["user"] == "*":
            return "(each other)" if budget["role"] in named else "(each)"
        return budget["user"] or "(all)"

    cells = [
        [
            each["role"],
            whose(each),
            each["resource"],
            *(_budget_text(each, field) for field in ("hours", "spent_hours", "left_hours")),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each["turns_at"])),
        ]
        for each in budgets
    ]
    return table(["ROLE", "USER", "RESOURCE", "BUDGET", "SPENT", "LEFT", "TURNS"], cells)


def _budget_text(budget: Document, field: str) -> str:
    """Return a part of a budget, in the units that `role set` takes."""
    hours = _shown(budget["resource"], budget[field])
    if budget["resource"] not in SIZES and 0 < hours < 0.1:
        return f"{hours * 3600:.3g}s"
    unit = "Gh" if budget["resource"] in SIZES else "h"
    return _hours_text(hours).removesuffix(".00") + unit


def _shown(resource: str, hours: float) -> float:
    """Return hours of a resource as they are shown: of sizes, GB-hours."""
    return hours / 1024 if resource in SIZES else hours


def _hours_text(hours: float | None) -> str:
    """Return a number of hours, with enough digits that a second's use does not show as none."""
    if hours is None:
        return "-"
    if hours >= 0.1:
        return f"{hours:.2f}"
    return f"{hours:.6f}".rstrip("0").rstrip(".")
