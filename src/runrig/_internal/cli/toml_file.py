"""A TOML file whose mistakes are reported with their line."""

import re
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from runrig._internal.base.spelling import in_a_row, suggestion
from runrig._internal.base.text_files import read_user_text, undecodable_line
from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.output import printable

Key = tuple[str, ...]

MAX_FILE_BYTES = 2 * 2**20  # About a second's parsing.

# Strings and comments, which may hold anything, and then what decides where a statement ends.
_TOKEN = r"""(?s)"{3}(?:\\.|[^\\])*?"{3,5}|'{3}.*?'{3,5}|"(?:\\.|[^\\"])*"|'.*?'|#[^\n]*|[][\n]"""


class TomlFile:
    """A parsed TOML file. Every problem with it becomes a CommandError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._text = read_user_text(path, MAX_FILE_BYTES + 1, "surrogateescape")
        except OSError as error:
            raise CommandError(f"cannot read {path}: {error.strerror}") from None
        if line := undecodable_line(self._text):
            raise CommandError(f"{path}, line {line}: not UTF-8; save the file as UTF-8")
        if len(self._text.encode()) > MAX_FILE_BYTES:
            raise CommandError(f"{path} is too large; the limit is {MAX_FILE_BYTES >> 20} MiB")
        try:
            self._document = tomllib.loads(self._text)
        except (ValueError, RecursionError) as error:
            raise CommandError(printable(f"{path} is not valid TOML: {error}")) from None

    def table(self, key: Key, *, known: Collection[str] | None = None) -> dict[str, Any]:
        """Return the table at `key`, or an empty one. With `known`, refuse any other key in it."""
        found = _lookup(self._document, key)
        if not isinstance(found, dict | None):
            raise self.mistake(key, "must be a table")
        for name in found or ():
            if known is not None and name not in known:
                hint = suggestion(name, known, "", f"the keys are {in_a_row(list(known))}")
                raise self.mistake((*key, name), f"unknown key; {hint}")
        return found or {}

    def mistake(self, key: Key, problem: str) -> CommandError:
        """Return the error to raise about `key`, which names its line."""
        where = f"{self._path}, line {self._line_of(key)}"
        return CommandError(printable(f"{where}: {'.'.join(key)}: {problem}"))

    def _line_of(self, key: Key) -> int:
        """Return the line that defines `key`.

        tomllib keeps no positions, so this parses each statement alone, under its table's header.
        """
        line, header = 1, ""
        for statement in _statements(self._text):
            if statement.lstrip().startswith("["):
                header = alone = statement
            else:
                alone = header + statement
            if _lookup(tomllib.loads(alone), key) is not None:
                break
            line += statement.count("\n")
        return line


def _statements(text: str) -> Iterator[str]:
    """Split valid TOML into lines, but keep together those of one string or array."""
    start = depth = 0
    for token in re.finditer(_TOKEN, text):
        depth += (token[0] == "[") - (token[0] == "]")
        if token[0] == "\n" and not depth:
            yield text[start : token.end()]
            start = token.end()
    yield text[start:]


def _lookup(document: Any, key: Key) -> Any:
    for name in key:
        document = document.get(name) if isinstance(document, dict) else None
    return document
