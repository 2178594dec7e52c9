"""Choosing a subcommand. This imports little, so that every subcommand starts quickly."""

import errno
import importlib
import io
import os
import sys

from runrig import __version__
from runrig._internal.base.errors import StartupError
from runrig._internal.base.spelling import suggestion
from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.commands import COMMANDS, bulk_import
from runrig._internal.cli.output import printable

_BROKEN_PIPE = 141
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def dispatch() -> int:
    """Run the subcommand that the command line names, and return the exit code."""
    if "_ARGCOMPLETE" in os.environ:
        importlib.import_module("runrig._internal.cli.completion").complete()
    name, *arguments = _command_first(sys.argv[1:]) or [""]
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a letter of some name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        exit_code = _run(name, arguments) if name in COMMANDS else _without_command(name)
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:
        _discard_stdout()
        return _BROKEN_PIPE
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        _discard_stdout()
        print(f"runrig {name}: cannot write ({error.strerror})", file=sys.stderr)
        return 2
    return exit_code


def _discard_stdout() -> None:
    """Point stdout at /dev/null, or Python's flush at exit would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _command_first(words: list[str]) -> list[str]:
    """Return the words with the command's name first.

    `help` may come before the name, and so may `--master`, as in a shell alias.
    """
    if len(words) > 1 and words[0] == "help":
        return [*words[1:], "--help"]
    if not words or words[0].partition("=")[0] != "--master":
        return words
    name_at = 1 if "=" in words[0] else 2
    return [*words[name_at : name_at + 1], *words[:name_at], *words[name_at + 1 :]]


def _run(name: str, arguments: list[str]) -> int:
    command = COMMANDS[name]
    with bulk_import():
        main = command.load()
    try:
        exit_code = main(arguments)
    except (CommandError, StartupError) as error:
        print(printable(f"runrig {name}: {error}"), file=sys.stderr)
        chosen = error.exit_code if isinstance(error, CommandError) else None
        return command.error_exit_code if chosen is None else chosen
    return exit_code


def _without_command(word: str) -> int:
    """Answer --help or --version, or say that there is no such command."""
    if word in ("--help", "-h", "help"):
        print(_usage())
        return 0
    if word == "--version":
        print(f"runrig {__version__}")
        return 0
    print(f"runrig: {_why_not_a_command(word)}" if word else _usage(), file=sys.stderr)
    return 2


def _why_not_a_command(word: str) -> str:
    return f"unknown command {word!r}; {suggestion(word, COMMANDS, prefix='')}"


def _usage() -> str:
    lines = [f"  {name:<12}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(
        [
            "usage: runrig COMMAND [--help] ...",
            "       runrig --version",
            "",
            "A fair-share cluster manager that runs Apache Mesos frameworks unchanged.",
            "",
            *lines,
        ]
    )
