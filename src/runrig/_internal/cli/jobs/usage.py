"""`runrig usage`"""

from runrig._internal.cli.arguments import ArgumentParser
from runrig._internal.cli.connection import add_master_option, master_of
from runrig._internal.cli.jobs.phrases import size_text
from runrig._internal.cli.jobs.session import queue_at
from runrig._internal.cli.output import add_json_option, print_json, table

_COLUMNS = {"CPU-HOURS": "cpu_hours", "MEM-GB-HOURS": "mem_gb_hours", "GPU-HOURS": "gpu_hours"}


def main(arguments: list[str]) -> int:
    parser = ArgumentParser(
        prog="runrig usage",
        description="Show the CPU, memory and GPU hours that jobs were allocated, and the"
        " jobs, logs and results that are kept now.",
        examples=["", "--since 7d --by user"],
    )
    parser.add_argument("--since", default="30d", metavar="TIME", help="how far back; default: 30d")
    parser.add_argument("--by", choices=["role", "user"], default="role", help="default: role")
    add_master_option(parser)
    add_json_option(parser)
    options = parser.parse_args(arguments)
    with queue_at(master_of(options)) as queue:
        usage = queue.read("/usage", since=options.since, by=options.by)
    if options.json:
        print_json(usage)
    else:
        others = sorted({name for row in usage["rows"] for name in row.get("resource_hours", ())})
        rows = [
            [
                row["name"],
                *(_hours_text(row[field]) for field in _COLUMNS.values()),
                *(_hours_text(row["resource_hours"].get(name, 0)) for name in others),
                str(row["kept_jobs"]),
                size_text(row["kept_mb"]),
            ]
            for row in usage["rows"]
        ]
        hours = [*_COLUMNS, *(f"{name.upper()}-HOURS" for name in others)]
        print(table([options.by.upper(), *hours, "KEPT-JOBS", "KEPT"], rows))
    return 0


def _hours_text(hours: float) -> str:
    """A second's use does not show as none."""
    if hours >= 0.1:
        return f"{hours:.2f}"
    return f"{hours:.6f}".rstrip("0").rstrip(".")
