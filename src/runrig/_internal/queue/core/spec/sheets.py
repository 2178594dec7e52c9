"""The `{COLUMN}` placeholders of a job that has a sample sheet.

A column's name may be spelled in several ways, and hold what no key of `placeholders.py` can. So
each placeholder is first rewritten to a key made of its column's position, such as `{column.2}`.
From there on it is filled, and kept from the shell, just as `{item}` is.
"""

import csv
import functools
import re

from runrig._internal.base.spelling import is_near_miss, suggestion
from runrig._internal.jobs import columns, placeholders
from runrig._internal.queue.core.model.records import JobSpec

_PREFIX = "column."
_WORDS = re.compile(r"\w[\w .-]*")
_AWK_ACTIONS = ("print", "next", "exit")
_MOST_LISTED = 20

_Command = tuple[str, ...] | str


def template(spec: JobSpec) -> _Command:
    """Return the command with a key for each column. Raise ValueError if one is mistyped."""
    return _template(spec.command, spec.columns, spec.script is not None)


def row(spec: JobSpec, index: int) -> list[str]:
    return next(columns.rows_of([spec.items[index - 1]]))


def values_for(spec: JobSpec, index: int) -> dict[str, str]:
    """Return a task's value for each key that `template` may have."""
    return {f"{_PREFIX}{position}": cell for position, cell in enumerate(row(spec, index))}


def name_of(spec: JobSpec, key: str) -> str:
    """Return the name of the column that a key stands for. Any other key is its own name."""
    is_column = spec.columns and key.startswith(_PREFIX)
    return spec.columns[int(key.removeprefix(_PREFIX))] if is_column else key


def used_columns(spec: JobSpec) -> dict[str, list[str]]:
    """Return all values of the columns that the command uses, by key.

    Raises ValueError unless each item is one row, with a cell for each column.
    """
    if not spec.items:
        raise ValueError("it has columns, so give their rows as each")
    keys = columns.keys_in(spec.command)
    used: dict[int, list[str]] = {
        position: [] for position, name in enumerate(spec.columns) if columns.key(name) in keys
    }
    count = 0
    try:
        for cells in columns.rows_of(spec.items):
            if len(cells) != len(spec.columns):
                break
            count += 1
            for position, values in used.items():
                values.append(cells[position])
    except csv.Error:
        pass
    if count != len(spec.items):
        raise ValueError(f"item {count + 1} is not a line of CSV with {len(spec.columns)} cells")
    return {f"{_PREFIX}{position}": values for position, values in used.items()}


@functools.lru_cache(256)
def _template(command: _Command, names: tuple[str, ...], has_script: bool) -> _Command:
    positions = {columns.key(name): position for position, name in enumerate(names)}

    def rewritten(found: re.Match[str]) -> str:
        text = found["name"] or found["escaped"]
        key = columns.key(text)
        if text in placeholders.ALWAYS_ESCAPED:
            if found["name"] and key in positions:
                raise ValueError(
                    f"{found[0]} is both a column and the task's own {text};"
                    f" rename the column, or write ${{RUNRIG_{text.upper()}}} in a shell"
                )
            return found[0]
        if key not in positions and not _looks_like_a_column(text, names):
            return found[0]
        if found["escaped"] and not text.startswith(_PREFIX):
            return found[0][1:-1]
        if key not in positions:
            raise ValueError(_no_such_column(text, names))
        return f"{{{_PREFIX}{positions[key]}}}"

    if isinstance(command, str):
        return columns.BRACED.sub(rewritten, command)
    as_given = int(has_script)  # A stored script's name.
    return *command[:as_given], *(columns.BRACED.sub(rewritten, w) for w in command[as_given:])


def _looks_like_a_column(text: str, names: tuple[str, ...]) -> bool:
    """Return whether text in braces is meant as a placeholder, and not as some program's syntax."""
    if not _WORDS.fullmatch(text) or text.isdigit() or ".." in text or text in _AWK_ACTIONS:
        return False
    return " " not in text or any(is_near_miss(text, name) for name in names if " " in name)


def _no_such_column(text: str, names: tuple[str, ...]) -> str:
    listed = ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
    hint = suggestion(text, map(str.lower, names), "", f"it has {listed}.")
    return f"the sheet has no column {{{text}}}; {hint} To keep the braces, write {{{{{text}}}}}"
