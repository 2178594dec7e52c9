"""What to run, as the command line says it."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

from runrig.cli.arguments import ArgumentParser, CommandError, checked
from runrig.flags import parsers
from runrig.flags.resources import ROLE

_UNSUPPORTED = """
    tty master gpus on array each grid parallel after after-any retries priority notice nodes
    service port check image mount volume send force json
"""


@dataclass(frozen=True)
class Job:
    command: list[str]
    name: str
    role: str
    cpus: float | None
    mem_bytes: int | None
    seconds: float | None
    directory: Path
    variables: dict[str, str]  # Those of --env.


def job_from(arguments: list[str]) -> Job:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    command = arguments[split + 1 :]
    options = _parser().parse_args(arguments[:split])
    if options.misplaced or not command:
        raise CommandError("put the command after --, as in: runrig run --local -- echo hello")
    if not command[0]:
        raise CommandError("the program's name, after --, is empty")
    if not options.local:
        raise CommandError("without --local this needs a job queue, which this release lacks")
    return Job(
        command=command,
        name=options.name,
        role=options.role,
        cpus=options.cpus,
        mem_bytes=options.mem,
        seconds=options.time,
        directory=_directory(options.cwd),
        variables=dict(options.env),
    )


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="runrig run",
        usage="runrig run --local [OPTIONS] -- CMD [ARG]...",
        description="Run CMD as a task on a throwaway master and agent, and exit as it does.",
    )
    add = parser.add_argument
    add("--local", action="store_true", help="use a throwaway cluster (required in this release)")
    add("--cpus", type=checked(parsers.number(0.001, 1e6).parse), metavar="N", help="default: 1")
    add("--mem", type=checked(_memory), metavar="SIZE", help="such as 1.5G; default: 1G per CPU")
    add("--time", type=checked(parsers.POSITIVE_DURATION.parse), help="a limit, such as 1h30m")
    add(
        "--env",
        type=checked(_variable),
        action="append",
        default=[],
        metavar="K[=V]",
        help="set a variable",
    )
    add("--cwd", default=".", metavar="DIR", help="where to run; default: here")
    add("--name", type=checked(parsers.TEXT.parse), default="run", help="the task's name")
    add(
        "--role",
        type=checked(ROLE.parse),
        default=os.environ.get("RUNRIG_ROLE") or "default",
        help="default: $RUNRIG_ROLE, else 'default'",
    )
    add("misplaced", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)  # The -h of `df -h` too.
    for name in _UNSUPPORTED.split():
        add(f"--{name}", action=_Unsupported, nargs="?", help=argparse.SUPPRESS)
    return parser


class _Unsupported(argparse.Action):
    def __call__(self, *_: object, **__: object) -> None:
        raise CommandError(f"{self.option_strings[0]} is not supported in this release")


def _memory(text: str) -> int:
    if (size := parsers.BYTES.parse(text)) < 2**20:
        raise ValueError("write at least 1M")
    return size


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not (equals or name in os.environ):
        raise ValueError("write NAME=VALUE, or the NAME of a variable that is set")
    return name, value if equals else os.environ[name]


def _directory(text: str) -> Path:
    try:
        directory = Path(os.path.expanduser(text)).resolve()
        os.stat(os.path.join(directory, "."))
    except (OSError, RuntimeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise CommandError(f"cannot run in {text!r} ({cause}); change --cwd") from None
    return directory
