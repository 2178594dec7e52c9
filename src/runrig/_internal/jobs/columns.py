"""The columns of a sample sheet, as the queue and its clients both understand them.

A job with `columns` has the header's names, and each of its items is one row as a line of plain
CSV. So it is a list like any other, in whatever way the sheet was saved.
"""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

# `{{TEXT}}` or `{TEXT}`. A column's name may hold nearly anything, unlike a grid's key.
BRACED = re.compile(r"\{\{(?P<escaped>[^{}\n]{1,200})\}\}|(?<!\$)\{(?P<name>[^{}\n]{1,200})\}")


def key(name: str) -> str:
    """Return what all spellings of a name share: `Sample ID` and `sample_id` are one column."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).casefold())


def keys_in(command: str | Sequence[str]) -> set[str]:
    """Return the key of everything in a command that may be a column's placeholder."""
    words = [command] if isinstance(command, str) else command
    return {key(each["name"]) for word in words for each in BRACED.finditer(word) if each["name"]}


def item_of(cells: Iterable[str]) -> str:
    """Return a row as a task's item."""
    return ",".join(map(_quoted, cells))


def rows_of(items: Iterable[str]) -> Iterator[list[str]]:
    """Return the cells of each item. A malformed one raises `csv.Error`."""
    return csv.reader(items, strict=True)


def _quoted(cell: str) -> str:
    if "," in cell or '"' in cell or "\n" in cell:
        return '"{}"'.format(cell.replace('"', '""'))
    return cell
