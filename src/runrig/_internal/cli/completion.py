"""`runrig completion`, and the answers to the shell's questions."""

import argparse
import contextlib
import io
import os
import re
from typing import Any

import argcomplete

from runrig._internal.cli.arguments import ArgumentParser
from runrig._internal.cli.commands import COMMANDS

_SHELLS = ("bash", "zsh", "fish")
_MOST_JOBS = 200


def main(arguments: list[str]) -> int:
    parser = ArgumentParser(
        prog="runrig completion",
        description="Print the script with which a shell completes commands, options and jobs.",
        examples=[
            "bash >> ~/.bashrc",
            "zsh >> ~/.zshrc",
            "fish > ~/.config/fish/completions/runrig.fish",
        ],
    )
    parser.add_argument("shell", choices=_SHELLS)
    print(argcomplete.shellcode(["runrig"], shell=parser.parse_args(arguments).shell))
    return 0


def complete() -> None:
    """Print the completions of the line that the shell put in the environment, and exit."""
    line = os.environ["COMP_LINE"][: int(os.environ["COMP_POINT"])]
    chosen = re.match(r"\s*\S+\s+(?:--master[= ]\s*\S+\s+)?([a-z]\S*)\s", line)
    parser = argparse.ArgumentParser(prog="runrig")
    parser.add_argument("--version", action="store_true")
    parser.add_argument("--master")
    subparsers = parser.add_subparsers()
    for name, command in COMMANDS.items():
        parents = [_parser_of(name)] if chosen and chosen[1] == name else []
        subparsers.add_parser(name, help=command.summary, parents=parents, add_help=not parents)
    argcomplete.autocomplete(parser, always_complete_options=False)


def _parser_of(name: str) -> argparse.ArgumentParser:
    """Return a parser with the command's options.

    They are found by asking the command for help, which can change nothing.
    """
    main = COMMANDS[name].load()
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main(["--help"])
    if parser := ArgumentParser.last_shown:
        for action in parser._actions:
            if action.metavar == "JOB":
                action.completer = _jobs  # type: ignore[attr-defined]
        return parser
    flags = argparse.ArgumentParser()  # The servers read their flags as Mesos does.
    for flag in dict.fromkeys(re.findall(r"^ +--(?:\[no-\])?(\w+)", text.getvalue(), re.MULTILINE)):
        with contextlib.suppress(argparse.ArgumentError):
            flags.add_argument(f"--{flag}", nargs="?")
    return flags


def _jobs(parsed_args: argparse.Namespace, **_: Any) -> list[str]:
    """Return the ids and names of recent jobs, or nothing if the master does not answer."""
    from runrig._internal.jobs.client.queue import QueueClient
    from runrig._internal.net.errors import ClientError

    try:
        with contextlib.closing(QueueClient(getattr(parsed_args, "master", None))) as queue:
            jobs = queue.read("", limit=_MOST_JOBS, timeout=0)["jobs"]
    except (ClientError, ValueError):
        return []
    names = [job["name"] for job in jobs if not job.get("outline")]  # Others' jobs go by id.
    return [job["id"] for job in jobs] + [name for name in names if name.isprintable()]
