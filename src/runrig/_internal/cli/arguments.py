"""Parsing a subcommand's options, and ending it with a one-line error."""

import argparse
import os
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

from runrig._internal.base.spelling import suggestion

T = TypeVar("T")


class CommandError(Exception):
    """An error that ends the command with one line on stderr.

    Without `exit_code`, the command's usual code for an error is used.
    """

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class _Formatter(argparse.HelpFormatter):
    """A help formatter that finds the terminal's width cheaply.

    Every option makes a formatter, and argparse's own would import all of `shutil` for that.
    """

    def __init__(self, prog: str) -> None:
        columns = os.get_terminal_size(1).columns if os.isatty(1) else 0
        super().__init__(prog, width=(columns or 100) - 2)


class ArgumentParser(argparse.ArgumentParser):
    """A parser for which `-` equals `_` in option names, and whose mistakes raise CommandError."""

    last_shown: "ArgumentParser | None" = None  # How shell completion finds a command's options.

    def __init__(self, examples: Iterable[str] = (), **settings: Any) -> None:
        """Each of the `examples` is what follows the command's name."""
        super().__init__(allow_abbrev=False, formatter_class=_Formatter, **settings)
        self._examples = [f"  {self.prog} {example}".rstrip() + "\n" for example in examples]

    def format_help(self) -> str:
        ArgumentParser.last_shown = self
        heading = "\nexamples:\n" if self._examples else ""
        return "".join([super().format_help(), heading, *self._examples])

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        known = {option.replace("_", "-"): option for option in self._option_string_actions}
        namespace, unknown = super().parse_known_args(_respelled(args, known), namespace)
        if options := [word.partition("=")[0] for word in unknown if word.startswith("--")]:
            names = [option[2:] for option in known.values() if option.startswith("--")]
            self.error(f"unknown option {options[0]!r}; {suggestion(options[0][2:], names)}")
        if short := [word for word in unknown if word[:1] == "-" and word[1:2].isalpha()]:
            self.error(f"unknown option {short[0][:2]!r}; see --help")
        return namespace, unknown

    def error(self, message: str) -> NoReturn:
        raise CommandError(message)


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wrap `parse` as an argparse `type` that shows the text of its ValueError."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} is invalid: {error}") from None

    return convert


def _respelled(words: Iterable[str], known: dict[str, str]) -> list[str]:
    """Return the words with each option spelled as it was declared, up to any `--`."""
    result: list[str] = []
    for word in (rest := iter(words)):
        if word == "--":
            return [*result, word, *rest]
        name, equals, value = word.partition("=")
        result.append(known.get(name.replace("_", "-"), name) + equals + value)
    return result
