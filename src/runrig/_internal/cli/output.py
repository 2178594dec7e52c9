"""Tables for people. A row is one line however wide, so that grep can read it too."""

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
    """A result, which may hold names that others chose."""
    print(printable(text))


def note(text: str) -> None:
    if sys.stderr:  # Or `print` would fall back on stdout.
        print(printable(text), file=sys.stderr)


def warn(text: str) -> None:
    note(f"warning: {text}")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [[printable(cell) or "-" for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)
        ).rstrip()
        for line in lines
    )


def printable(text: str) -> str:
    """With escapes spelled out, so that a name cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(each) in "WF" else not unicodedata.combining(each)
        for each in text
    )
