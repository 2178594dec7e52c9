"""Reading a sample sheet, however a spreadsheet saved it, into a job's `each` and `columns`.

Nothing in such a file says which delimiter it has, or whether a title stands above its header. The
job's command helps with both, since the header is the row that has the columns which it uses.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from runrig._internal.jobs import columns
from runrig._internal.jobs.client.specs import OptionError, Spec, Warn
from runrig._internal.jobs.options import checks
from runrig._internal.jobs.options.readers import Lines

_DELIMITERS = ",\t;|"
_EXCELS_HINT = re.compile(r'"?sep=(.)"?[,;\t]*$', re.IGNORECASE | re.MULTILINE)
_TOTAL = re.compile(r"(grand )?(totals?|sum):?,", re.IGNORECASE)
_MOST_ROWS_TO_HEADER = 50


class _Row(NamedTuple):
    """A row that is not empty, and the line on which it begins."""

    line: int
    cells: list[str]

    @property
    def is_wide(self) -> bool:
        """Whether it has several values, which a title has not."""
        return len(self.cells) - self.cells.count("") > 1


class _Layout(NamedTuple):
    """One way to read a sheet. Of two, that with the greater `fit` is the likelier."""

    fit: tuple[int, ...]  # It begins with how many of the command's columns the header has.
    delimiter: str
    rows_above_header: int


class _Mistake(Exception):
    """Something in a sheet that cannot be read in one sure way."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def sheet_options(spec: Spec, warn: Warn) -> Spec:
    """Return a job's `each` and `columns` as the queue takes them, or raise OptionError."""
    if (lines := spec.get("each")) is None:
        raise OptionError("columns", "it needs a sheet, as in --each samples.csv --columns")
    if not isinstance(lines, Lines):
        lines = Lines("the list", "\n".join(lines))
    text, delimiters = lines.content, _DELIMITERS
    if hint := _EXCELS_HINT.match(text):
        text, delimiters = text[hint.end() :], hint[1]
    elif lines.path.lower().endswith((".tsv", ".tab")):
        delimiters = f"\t{delimiters}"
    used = columns.keys_in(spec["command"])
    layouts = (_layout(text, delimiter, used) for delimiter in delimiters)
    layout = max(layouts, key=lambda each: each.fit)
    try:
        rows = islice(_rows(text, layout.delimiter), layout.rows_above_header, None)
        if (header := next(rows, None)) is None:
            raise _Mistake(1, "it has no header")
        names = _names(header)
        items = _items(rows, header, names, is_sure=bool(layout.fit[0]))
    except _Mistake as mistake:
        raise OptionError("each", f"{lines.path}, {mistake}") from None
    if layout.rows_above_header:
        warn(f"{lines.path}: line {header.line} is the header, and what is above it is left out")
    return {"each": items, "columns": list(names.values())}


def _rows(text: str, delimiter: str, *, strict: bool = True) -> Iterator[_Row]:
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise _Mistake(line, f"not valid CSV ({error}); check its quotes") from None


def _layout(text: str, delimiter: str, used: set[str]) -> _Layout:
    """Find the header, supposing this delimiter, and say how well the rows then fit.

    It is the first row that has the most of the `used` columns. Where that does not decide, a row
    of one value is a title if most rows have several.
    """
    if not (rows := list(islice(_rows(text, delimiter, strict=False), _MOST_ROWS_TO_HEADER))):
        return _Layout((), delimiter, 0)
    is_table = 2 * sum(row.is_wide for row in rows) >= len(rows)

    def likeness(row: _Row) -> tuple[int, bool]:
        return len(used.intersection(map(columns.key, row.cells))), is_table and row.is_wide

    header = max(rows, key=likeness)
    above, width = rows.index(header), len(header.cells)
    even_rows = sum(len(row.cells) == width for row in rows[above:]) if width > 1 else 0
    return _Layout((*likeness(header), even_rows, -above), delimiter, above)


def _names(header: _Row) -> dict[int, str]:
    """Return the names of the columns that have one, by position."""
    names = {position: " ".join(cell.split()) for position, cell in enumerate(header.cells) if cell}
    try:
        checks.column_names(list(names.values()))
    except ValueError as error:
        raise _Mistake(header.line, str(error)) from None
    return names


def _items(rows: Iterator[_Row], header: _Row, names: dict[int, str], is_sure: bool) -> list[str]:
    """Return an item for each row. `is_sure` says that the header has a column of the command's."""
    if (last := next(rows, None)) is None:
        raise _Mistake(header.line, "no row follows this header")
    # A table that a program wrote may begin with the rows' numbers, under no name.
    if not is_sure and any(cell and at and at not in names for at, cell in enumerate(last.cells)):
        problem = f"it has values for which line {header.line} has no name; is that the header?"
        raise _Mistake(last.line, problem)
    items = [_item(last, header, names)]
    for last in rows:
        items.append(_item(last, header, names))
    if _TOTAL.match(items[-1]) and not all(last.cells[at] for at in names):
        raise _Mistake(last.line, "it looks like a row of totals; delete it, or else move it up")
    return items


def _item(row: _Row, header: _Row, names: dict[int, str]) -> str:
    cells, width = row.cells, len(header.cells)
    if len(cells) <= next(reversed(names)) or any(cells[width:]):
        advice = "; put quotes around a value that holds the delimiter" * (len(cells) > width)
        problem = f"it has {_count(cells)}, but the header in line {header.line} has {width}"
        raise _Mistake(row.line, problem + advice)
    if cells == header.cells:
        raise _Mistake(row.line, "it repeats the header; delete it")
    values = [cells[position] for position in names]
    if not any(values):
        raise _Mistake(row.line, "its only values are in columns that have no name")
    if "\0" in (item := columns.item_of(values)):
        raise _Mistake(row.line, "it holds a NUL character, which no command can be given")
    if len(item.encode()) > checks.MAX_ITEM_BYTES:
        raise _Mistake(row.line, f"it is over the limit of {checks.MAX_ITEM_BYTES >> 10} KiB")
    return item


def _count(cells: Sequence[str]) -> str:
    return "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
