"""A TOML file whose mistakes are reported with their line."""

import bisect
import contextlib
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from runrig._internal.base.spelling import in_a_row, suggestion
from runrig._internal.base.text_files import read_user_text
from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.output import printable

Key = tuple[str, ...]


class TomlFile:
    """A parsed TOML file. Every problem with it becomes a CommandError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._text = read_user_text(path)
            self._document = tomllib.loads(self._text)
        except OSError as error:
            raise CommandError(f"cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise CommandError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None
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

        tomllib keeps no positions, so this looks for the shortest start of the file that has the
        key.
        """
        lines = self._text.split("\n")

        def is_begun_by(line: int) -> bool:
            for end in range(line, len(lines)):  # A value may go on for more lines.
                with contextlib.suppress(tomllib.TOMLDecodeError):
                    return _lookup(tomllib.loads("\n".join(lines[:end])), key) is not None
            return True

        return bisect.bisect_left(range(len(lines)), True, key=is_begun_by)


def _lookup(document: Any, key: Key) -> Any:
    for name in key:
        document = document.get(name) if isinstance(document, dict) else None
    return document
