"""A CSV file with a header, and a job in each row."""

import csv
import itertools
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial

from runrig._internal.base.units import parse_size
from runrig._internal.simulation.traces.jobs import (
    UNKNOWN,
    UNKNOWN_USER,
    Trace,
    TraceError,
    TraceJob,
    parse_number,
    parse_role,
    parse_time_limit,
    parse_whole_number,
)

_REQUIRED = ("submit_time", "run_time", "cpus", "user")
_OPTIONAL = ("role", "mem", "priority", "time_limit")
_DELIMITERS = ",;\t|"


def read_csv(lines: Iterator[str], *, with_memory: bool, role: str | None = None) -> Trace:
    """Return the jobs. One that names no role is in `role`, or else in its user's."""
    rows = _rows(lines)
    header = _header(*next(rows, (1, [])))
    trace = Trace(ignored_columns=[n for n in header if n and n not in _REQUIRED + _OPTIONAL])
    for line, cells in rows:
        trace.add(line, partial(_job, line, header, cells, with_memory, role))
    return trace


def _rows(lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not blank, each with the number of the line on which it begins."""
    ahead, lines = itertools.tee(lines)
    delimiter = max(_DELIMITERS, key=next(filter(str.strip, ahead), "").count)
    del ahead  # Or it would keep every line.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise TraceError(f"line {line}: not valid CSV ({error}); check its quotes") from None


def _header(line: int, cells: list[str]) -> list[str]:
    """Return the columns' names in their usual spelling, or raise if one is missing or repeated."""
    names = [cell.lower().replace(" ", "_").replace("-", "_") for cell in cells]
    if missing := [name for name in _REQUIRED if name not in names]:
        raise TraceError(
            f"line {line}: the header lacks {', '.join(missing)}; "
            f"the first row must be like {','.join(_REQUIRED)}"
        )
    if repeated := [name for name in _REQUIRED + _OPTIONAL if names.count(name) > 1]:
        raise TraceError(f"line {line}: the header has {repeated[0]} twice")
    return names


def _job(
    line: int, header: list[str], cells: list[str], with_memory: bool, role: str | None
) -> TraceJob:
    row = dict(zip(header, cells, strict=False))
    if any(cells[len(header) :]) or not all(name in row for name in _REQUIRED):
        raise ValueError(f"it has {len(cells)} cells, but the header has {len(header)}")
    submit_time = _submit_time(row["submit_time"] or str(UNKNOWN))
    run_time = parse_number(row["run_time"] or str(UNKNOWN), "run_time")
    processors = parse_whole_number(row["cpus"] or str(UNKNOWN), "cpus")
    user = row["user"] or UNKNOWN_USER
    if row.get("role"):
        role = parse_role(row["role"], "role")
    role = role or parse_role(user, "user")
    memory = _megabytes(row.get("mem", "")) / max(processors, 1) if with_memory else 0
    priority = parse_whole_number(row.get("priority") or "0", "priority")
    limit = parse_time_limit(row.get("time_limit") or str(UNKNOWN), "time_limit")
    return TraceJob(line, user, role, submit_time, run_time, processors, memory, priority, limit)


def _submit_time(text: str) -> float:
    if "-" not in text[1:] and ":" not in text:
        return parse_number(text, "submit_time")
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"submit_time is {text[:40]!r}; write seconds, or a time like 2025-01-31T09:30:00"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _megabytes(text: str) -> float:
    try:
        return 0 if text in ("", "0", str(UNKNOWN)) else parse_size(text) / 2**20
    except ValueError as error:
        raise ValueError(f"mem is {text[:40]!r}; {error}") from None
