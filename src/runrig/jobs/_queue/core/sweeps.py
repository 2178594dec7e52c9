"""Arrays, lists and grids: which tasks they make, and what each task is given."""

import math
import re
from collections.abc import Mapping, Sequence

from runrig.jobs._api import MAX_TASKS_IN_A_JOB
from runrig.jobs._queue.core.ranges import Ranges, union
from runrig.jobs._queue.core.records import Plan

MAX_INDEX = 2**31 - 1
MAX_ITEM_BYTES = 64 * 2**10
MAX_LIST_BYTES = 16 * 2**20
MAX_GRID_KEYS = 64

_PART = re.compile(r"([0-9]{1,10})(?:\s*-\s*([0-9]{1,10})(?::([0-9]{1,10}))?)?")
_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_PLACEHOLDER = re.compile(r"\{(" + _KEY.pattern + r")\}")
_UNQUOTED = r"""\$\{|\$\(|\\.|["'()]|(?<![^\s;])#[^\n]*|"""
# By what the shell is inside of: the tokens that matter there, and how to write a variable.
_QUOTINGS = {
    opening: (re.compile(tokens + _PLACEHOLDER.pattern, re.DOTALL), variable)
    for opening, tokens, variable in (
        ("", _UNQUOTED, '"${%s}"'),
        ("(", _UNQUOTED, '"${%s}"'),
        ('"', r'\$\{|\$\(|\\.|"|', "${%s}"),
        ("'", "'|", "'\"${%s}\"'"),
    )
}


def array_indexes(text: str) -> Ranges:
    parts: list[range] = []
    for part in text.split(",", MAX_TASKS_IN_A_JOB):
        if not (match := _PART.fullmatch(part.strip())):
            raise ValueError("write numbers and ranges, such as 1-500, 1,4,7-9 or 0-90:10")
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first or not step:
            raise ValueError(f"{part.strip()} is empty; count upward, as in 1-500")
        parts.append(range(first, last + 1, step))
    _check_count(sum(map(len, parts)))
    if max(part[-1] for part in parts) > MAX_INDEX:
        raise ValueError(f"an index may be at most {MAX_INDEX:,}")
    singles = (range(index, index + 1) for part in parts if part.step > 1 for index in part)
    return union([*(part for part in parts if part.step == 1), *singles])


def checked_items(items: Sequence[str]) -> tuple[str, ...]:
    if not items:
        raise ValueError("the list is empty")
    _check_count(len(items))
    if len(whole := "".join(items).encode()) > MAX_LIST_BYTES:
        raise ValueError(f"the list is over the limit of {MAX_LIST_BYTES >> 20} MiB")
    if b"\0" in whole:
        raise ValueError("an item holds a NUL character, which no command can be given")
    if any(len(item.encode()) > MAX_ITEM_BYTES for item in items if len(item) > MAX_ITEM_BYTES / 4):
        raise ValueError(f"an item is over the limit of {MAX_ITEM_BYTES >> 10} KiB")
    return tuple(items)


def checked_grid(
    grid: Mapping[str, Sequence[str | float | bool]],
) -> tuple[tuple[str, tuple[str, ...]], ...]:
    if not 0 < len(grid) <= MAX_GRID_KEYS:
        raise ValueError(f"give 1 to {MAX_GRID_KEYS} keys, as in lr=0.1,0.01")
    for key, values in grid.items():
        if not _KEY.fullmatch(key) or key in ("index", "item"):
            raise ValueError(f"{key[:100]!r} cannot be a key; use a name other than index and item")
        if not values:
            raise ValueError(f"{key} has no values")
    _check_count(math.prod(map(len, grid.values())))
    return tuple((key, checked_items([*map(_text, values)])) for key, values in grid.items())


def grid_size(plan: Plan) -> int:
    return math.prod(len(values) for _, values in plan.grid)


def item_of(plan: Plan, index: int) -> str | None:
    if plan.grid:
        return ",".join(f"{key}={value}" for key, value in _combination(plan, index).items())
    return plan.items[index - 1] if plan.items else None


def arguments_for(plan: Plan, index: int) -> tuple[tuple[str, ...], dict[str, str]]:
    """The task's command, and the variables that tell it which task it is."""
    item = item_of(plan, index)
    values = {"index": str(index), "item": str(index) if item is None else item}
    variables = {"RUNRIG_INDEX": values["index"], "RUNRIG_ITEM": values["item"]}
    values = values | _combination(plan, index) if plan.is_array or plan.shape.nodes else {}
    if isinstance(plan.command, str):
        names = {key: f"RUNRIG_VALUE_{position}" for position, key in enumerate(values)}
        script = _with_variables(plan.command, names)
        variables |= {name: values[key] for key, name in names.items() if name in script}
        return ("/bin/sh", "-c", script), variables
    words = (_PLACEHOLDER.sub(lambda m: values.get(m[1], m[0]), word) for word in plan.command)
    return tuple(words), variables


def _with_variables(script: str, names: Mapping[str, str]) -> str:
    """The shell gets values in variables, so that it never reads one as code."""
    pieces: list[str] = []
    opened, position = [""], 0
    while token := _QUOTINGS[inside := opened[-1]][0].search(script, position):
        text = token[0]
        if name := names.get(token[1]):
            text = _QUOTINGS[inside][1] % name
        elif text == inside.replace("(", ")"):
            opened.pop()
        elif text in ("'", '"', "(", "$("):
            opened.append(text[-1])
        pieces += script[position : token.start()], text
        position = token.end()
    return "".join([*pieces, script[position:]])


def _combination(plan: Plan, index: int) -> dict[str, str]:
    """The last key changes fastest."""
    chosen, rest = [], index - 1
    for key, values in reversed(plan.grid):
        rest, position = divmod(rest, len(values))
        chosen.append((key, values[position]))
    return dict(reversed(chosen))


def _text(value: str | float | bool) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _check_count(count: int) -> None:
    if count > MAX_TASKS_IN_A_JOB:
        raise ValueError(f"that makes {count:,} tasks, and the limit is {MAX_TASKS_IN_A_JOB:,}")
