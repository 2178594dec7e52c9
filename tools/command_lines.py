"""The real program's commands, each with the parser or the flags that it reads."""

import argparse
import contextlib
import functools
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from runrig._internal.cli.arguments import ArgumentParser
from runrig._internal.cli.commands import COMMANDS
from runrig._internal.cli.servers import startup
from runrig._internal.flags.catalog import Catalog
from runrig._internal.flags.fields import Flag
from runrig._internal.flags.parsers import BOOLEAN


@dataclass(frozen=True)
class DocumentedOption:
    """An option or a flag, as the reference shows it."""

    form: str
    help: str
    default: str = ""


@dataclass(frozen=True)
class CommandLine:
    """One command, and the parser or the catalog of flags that reads its arguments."""

    name: str
    description: str
    reader: argparse.ArgumentParser | Catalog

    def options(self) -> list[DocumentedOption]:
        if isinstance(self.reader, Catalog):
            return [_flag(name, flag) for name, flag in self.reader.flags.items()]
        return [
            _option(action)
            for action in self.reader._actions
            if action.help != argparse.SUPPRESS
            and not isinstance(action, argparse._HelpAction | argparse._SubParsersAction)
        ]


@functools.cache
def command_lines() -> dict[str, CommandLine]:
    """Return every command by the words that choose it, such as `role set`."""
    names = list(COMMANDS)
    names.insert(names.index("simulate") + 1, "simulate --faults")
    return {line.name: line for name in names for line in _with_subcommands(_asked_for_help(name))}


def _asked_for_help(name: str) -> CommandLine:
    """Run a command with --help, and catch the parser or the flags that it would show."""
    command, *words = name.split()
    main = COMMANDS[command].load()
    with (
        mock.patch.object(startup, "exit_on_help_or_version", side_effect=SystemExit) as asked,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        main([*words, "--help"])
    if asked.called:
        _, description, catalog, _ = asked.call_args.args
        return CommandLine(name, description, catalog)
    parser = ArgumentParser.last_shown
    assert parser and parser.prog == f"runrig {name}"
    return CommandLine(name, parser.description or "", parser)


def _with_subcommands(line: CommandLine) -> Iterator[CommandLine]:
    yield line
    for action in getattr(line.reader, "_actions", ()):
        if isinstance(action, argparse._SubParsersAction):
            for name, parser in action.choices.items():
                yield CommandLine(f"{line.name} {name}", parser.description, parser)


def _flag(name: str, flag: Flag) -> DocumentedOption:
    form = f"--[no-]{name}" if flag.parser is BOOLEAN else f"--{name}={flag.parser.placeholder}"
    if flag.required:
        return DocumentedOption(form, f"{flag.help} Required.")
    has_none = flag.default in (None, Path(os.devnull))
    return DocumentedOption(form, flag.help, "" if has_none else flag.parser.show(flag.default))


def _option(action: argparse.Action) -> DocumentedOption:
    value = str(action.metavar or "|".join(action.choices or ()) or action.dest.upper())
    shapes: dict[object, str] = {0: "", "?": f"[{value}]", "+": f"{value}...", "*": f"[{value}]..."}
    form = f"{', '.join(action.option_strings)} {shapes.get(action.nargs, value)}".strip()
    return DocumentedOption(form, (action.help or "").replace("%%", "%"))
