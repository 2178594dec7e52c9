"""Reading a trace of past jobs. `read_trace` picks the format; `jobs` has what it returns.

Each format is a module (`swf`, `table`) that turns lines into `TraceJob`s.
"""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from runrig._internal.base.text_files import USER_ENCODING
from runrig._internal.simulation.traces.jobs import SkipReason, Trace, TraceError, TraceJob
from runrig._internal.simulation.traces.swf import MEMORY_UNITS, read_swf
from runrig._internal.simulation.traces.table import read_csv

__all__ = ["MEMORY_UNITS", "SkipReason", "Trace", "TraceError", "TraceJob", "read_trace"]

MAX_LINE_LENGTH = 1_000_000


def read_trace(
    path: Path, memory_unit: str | None = None, default_role: str | None = None
) -> Trace:
    """Return the jobs in a file: CSV if its name says so, and otherwise SWF. Raises TraceError.

    Memory is read only with a unit, which applies to SWF alone. A job that names no role is in
    `default_role`, or else in a role named after its user.
    """
    name = path.name.lower()
    is_csv = name.removesuffix(".gz").endswith(".csv")
    opener = gzip.open if name.endswith(".gz") else open
    try:
        # A stray byte in a comment, or in a column that is not used, does no harm.
        with opener(path, "rt", encoding=USER_ENCODING, errors="surrogateescape") as file:
            if is_csv:
                trace = read_csv(_lines(file), with_memory=bool(memory_unit), role=default_role)
            else:
                trace = read_swf(_lines(file), memory_unit, default_role)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise TraceError(f"not a whole gzip file ({error})") from None
    except OSError as error:
        raise TraceError(f"cannot be read ({error.strerror})") from None
    if not trace.jobs_read:
        raise TraceError("has no jobs")
    if trace.skipped[SkipReason.UNREADABLE] == trace.jobs_read:
        line, why = next(iter(trace.unreadable.items()))
        hint = "" if is_csv else ". The name of a CSV file must end in .csv"
        raise TraceError(f"line {line}: {why}; no other line can be read either{hint}")
    return trace


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise TraceError(f"line {number}: longer than {MAX_LINE_LENGTH:,} characters")
        if number == 1 and "\0" in line:
            raise TraceError("not UTF-8 text; save it as UTF-8, or if gzipped end its name in .gz")
        yield line
