"""What the commands that use the operator API share."""

import argparse
import contextlib
from collections.abc import Iterator

from runrig._internal.cli.calling import client_errors, master_of, opened
from runrig.client import Operator


@contextlib.contextmanager
def connected(options: argparse.Namespace) -> Iterator[Operator]:
    """An operator, whose failures end the command with the right exit code."""
    with opened(Operator, master_of(options)) as operator, client_errors():
        yield operator
