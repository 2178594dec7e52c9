"""What commands print: results, notes, JSON and tables.

Text may hold names that others chose, so all of it goes through `printable`.
"""

import argparse
import json
import sys
import unicodedata
from collections.abc import Iterable, Sequence


def add_json_option(*parsers: argparse.ArgumentParser) -> None:
    for parser in parsers:
        parser.add_argument("--json", action="store_true", help="print one JSON document")


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def say(text: str) -> None:
    """Print a result on stdout."""
    print(printable(text))


def note(text: str) -> None:
    """Print a remark on stderr."""
    if sys.stderr:  # Or `print` would fall back on stdout.
        print(printable(text), file=sys.stderr)


def warn(text: str) -> None:
    note(f"warning: {text}")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return aligned columns. A row is one line however wide, so that grep can read it too."""
    lines = [[printable(cell) or "-" for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)
        ).rstrip()
        for line in lines
    )


def table_of(rows: Sequence[dict[str, str]], width: int | None = None) -> str:
    """Return a table of cells by heading, less its empty columns. With `width`, cut its lines."""
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    text = table(header, [[row[name] for name in header] for row in rows])
    return text if width is None else "\n".join(clipped(line, width) for line in text.split("\n"))


def clipped(text: str, width: int) -> str:
    """Return the text as it is printed, cut to this many of a terminal's cells."""
    if _width(text := printable(text)) <= width:
        return text
    text = text[: width - 3]
    while _width(text) > width - 3:
        text = text[:-1]
    return f"{text}..."


def printable(text: str) -> str:
    """Return the text with control characters escaped, so that it cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _width(text: str) -> int:
    """Return how many of a terminal's cells the text takes."""
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(each) in "WF" else not unicodedata.combining(each)
        for each in text
    )
