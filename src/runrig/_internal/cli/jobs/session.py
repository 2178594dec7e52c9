"""How each of the queue's commands begins: a parser that takes JOB, and a client for the queue."""

import contextlib
from collections.abc import Iterator
from typing import Any

from runrig._internal.cli.arguments import ArgumentParser, CommandError
from runrig._internal.cli.connection import add_master_option, client_errors, open_client
from runrig._internal.cli.output import warn
from runrig._internal.jobs.client.queue import QueueClient
from runrig._internal.jobs.client.specs import OptionError
from runrig._internal.jobs.options.table import flag_of


@contextlib.contextmanager
def queue_at(master: str | None) -> Iterator[QueueClient]:
    """Open a client for the queue, whose failures end the command with the right exit code."""
    with contextlib.closing(open_client(QueueClient, master)) as queue, client_errors():
        queue.transport.on_trouble = lambda error: warn(f"{error}; trying again")
        queue.warn = warn
        try:
            yield queue
        except OptionError as error:
            raise CommandError(f"{flag_of(error.option)}: {error.problem}") from None


def job_parser(
    command: str,
    description: str,
    examples: list[str],
    nargs: str | None = None,
    *,
    takes_tasks: bool = True,
) -> ArgumentParser:
    """Return the parser of a command that acts on the job, or jobs, in `options.job`."""
    parser = ArgumentParser(prog=f"runrig {command}", description=description, examples=examples)
    settings: dict[str, Any] = {"nargs": nargs} if nargs else {}
    tasks = "; JOB.7 is one task" if takes_tasks else ""
    parser.add_argument("job", metavar="JOB", help=f"a job's id or name{tasks}", **settings)
    add_master_option(parser)
    return parser
