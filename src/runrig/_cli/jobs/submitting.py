"""From a command line's job options to what the queue takes."""

import argparse
from collections.abc import Iterable

from runrig._cli.arguments import ArgumentParser, CommandError
from runrig._cli.calling import warn
from runrig._cli.jobs.progress import progress
from runrig._cli.jobs.session import flag_of
from runrig.jobs._client.options import OPTIONS, OptionError, Spec, spec_of
from runrig.jobs._client.queue import Queue


def add_job_options(parser: ArgumentParser, names: Iterable[str] = OPTIONS) -> None:
    group = parser.add_argument_group("job options")
    for name in names:
        option, flag = OPTIONS[name], flag_of(name)
        if option.placeholder:
            action = "append" if option.repeats else "store"
            group.add_argument(flag, action=action, metavar=option.placeholder, help=option.help)
        else:
            group.add_argument(flag, action="store_const", const=True, help=option.help)


def parse_with_command(parser: ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """`command` is what follows `--`, or None."""
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser.add_argument("misplaced", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)  # `df -h`
    options = parser.parse_args(arguments[:split])
    options.command = arguments[split + 1 :] or None
    if options.misplaced or not (options.command or getattr(options, "file", None)):
        raise CommandError(f"put the command after --, as in: {parser.prog} -- echo hello")
    return options


def given_spec(options: argparse.Namespace, *, runs_elsewhere: bool = False) -> Spec:
    given = {name: getattr(options, name) for name in ("command", *OPTIONS) if name in options}
    try:
        return spec_of(given, runs_elsewhere=runs_elsewhere)
    except OptionError as error:
        flag = "the command" if error.option == "command" else flag_of(error.option)
        raise CommandError(f"{flag}: {error.problem}") from None


def upload(queue: Queue, directory: str) -> str:
    """The id to give as a job's `send`."""
    from runrig.jobs._client.snapshot import Snapshot

    snapshot = Snapshot(directory)
    for problem in snapshot.left_out:
        warn(problem)
    with progress("packing", snapshot.size, "B") as bar:
        archive = snapshot.pack(bar.advance)
    with progress("sending", len(archive), "B") as bar:
        return queue.upload(archive, bar.advance)


def uploaded(queue: Queue, spec: Spec) -> Spec:
    return spec | {"send": upload(queue, spec["send"])} if "send" in spec else spec
