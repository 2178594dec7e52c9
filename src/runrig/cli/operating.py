"""What the commands that talk to a master share."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator

from runrig.cli.arguments import CommandError
from runrig.cli.tables import printable
from runrig.client import Operator, Refused, Unreachable

UNREACHABLE = 3


def add_master_option(*parsers: argparse.ArgumentParser) -> None:
    for parser in parsers:
        parser.add_argument(
            "--master",
            metavar="HOST:PORT",
            default=argparse.SUPPRESS,  # A subcommand's default would undo the command's option.
            help="the master; by default RUNRIG_MASTER, else 127.0.0.1:5050",
        )


def add_json_option(*parsers: argparse.ArgumentParser) -> None:
    for parser in parsers:
        parser.add_argument("--json", action="store_true", help="print one JSON document")


@contextlib.contextmanager
def connected(options: argparse.Namespace) -> Iterator[Operator]:
    """An operator, whose failures end the command with the right exit code."""
    try:
        operator = Operator(getattr(options, "master", None))
    except ValueError as error:
        raise CommandError(f"--master or RUNRIG_MASTER: {error}") from None
    with operator:
        try:
            yield operator
        except Refused as error:
            raise CommandError(_with_notes(error)) from None
        except Unreachable as error:
            if not (error.outcome_unknown or error.status):
                error.add_note("start one with `runrig local`, or name it with --master")
            raise CommandError(_with_notes(error), exit_code=UNREACHABLE) from None


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def say(text: str) -> None:
    """A result, which may hold names that others chose."""
    print(printable(text))


def warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)


def _with_notes(error: Exception) -> str:
    return printable("; ".join([str(error), *getattr(error, "__notes__", ())]))
