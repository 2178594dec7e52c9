"""Naming the master, and turning a client's failures into exit codes.

It imports little, so that `submit` starts quickly.
"""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from runrig._internal.cli.arguments import CommandError
from runrig._internal.net.errors import Refused, Unreachable

REFUSED, UNREACHABLE = 2, 3

T = TypeVar("T")


def add_master_option(*parsers: argparse.ArgumentParser) -> None:
    for parser in parsers:
        parser.add_argument(
            "--master",
            metavar="HOST:PORT",
            default=argparse.SUPPRESS,  # A subcommand's default would undo the command's option.
            help="the master, a list of them, or zk://...; default: $RUNRIG_MASTER, else that of"
            " `runrig login`, else 127.0.0.1:5050",
        )


def master_of(options: argparse.Namespace) -> str | None:
    """Return --master, or None if it was not given."""
    return getattr(options, "master", None)


def open_client(client: Callable[[str | None], T], master: str | None) -> T:
    """Return `client(master)`, or end the command if the address is malformed."""
    try:
        return client(master)
    except ValueError as error:
        raise CommandError(f"--master or RUNRIG_MASTER: {error}") from None
    except Refused as error:  # The user's config.toml is wrong.
        raise CommandError(str(error)) from None


@contextlib.contextmanager
def client_errors() -> Iterator[None]:
    """End the command with the right exit code if a client call in the block fails."""
    try:
        yield
    except Refused as error:
        raise CommandError(_with_notes(error)) from None
    except Unreachable as error:
        if not (error.outcome_unknown or error.status):
            error.add_note("start one with `runrig local`, or name it with --master")
        raise CommandError(_with_notes(error), exit_code=UNREACHABLE) from None


def _with_notes(error: Exception) -> str:
    return "; ".join([str(error), *getattr(error, "__notes__", ())])
