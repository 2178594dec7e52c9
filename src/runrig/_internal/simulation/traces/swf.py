"""The Standard Workload Format of the Parallel Workloads Archive."""

from collections.abc import Iterable
from functools import partial

from runrig._internal.simulation.traces.jobs import (
    UNKNOWN,
    UNKNOWN_USER,
    Trace,
    TraceJob,
    parse_number,
    parse_role,
    parse_time_limit,
    parse_whole_number,
)

MEMORY_UNITS = ("kb_per_cpu", "bytes_per_job")  # The first is the standard's.
_COLUMNS = 18


def read_swf(lines: Iterable[str], memory_unit: str | None, role: str | None = None) -> Trace:
    """Return the jobs, each in `role` or else its user's. Without a unit, memory is not read."""
    trace = Trace()
    for number, line in enumerate(lines, 1):
        if fields := line.partition(";")[0].split():
            trace.add(number, partial(_job, number, fields, memory_unit, role))
    return trace


def _job(line: int, fields: list[str], memory_unit: str | None, role: str | None) -> TraceJob:
    if len(fields) < _COLUMNS:
        raise ValueError(f"it has {len(fields)} of SWF's {_COLUMNS} columns")
    column = dict(enumerate(fields, 1))
    submit_time = parse_number(column[2], "the submit time (column 2)")
    run_time = parse_number(column[4], "the run time (column 4)")
    if (processors := parse_whole_number(column[5], "the processor count (column 5)")) < 1:
        processors = parse_whole_number(column[8], "the processor count (column 8)")
    user = UNKNOWN_USER if column[12] == str(UNKNOWN) else column[12]
    role = role or parse_role(user, "the user (column 12)")
    memory = _mem_per_processor(column, processors, memory_unit) if memory_unit else 0
    limit = parse_time_limit(column[9], "the requested time (column 9)")
    return TraceJob(line, user, role, submit_time, run_time, processors, memory, time_limit=limit)


def _mem_per_processor(column: dict[int, str], processors: int, unit: str) -> float:
    """Return the MB that the job asked for, or else used, for each processor."""
    if (asked := parse_number(column[10], "the memory (column 10)", 2**60)) > 0:
        return asked / 2**10 if unit == "kb_per_cpu" else asked / 2**20 / max(processors, 1)
    return max(parse_number(column[7], "the memory (column 7)", 2**60), 0) / 2**10
