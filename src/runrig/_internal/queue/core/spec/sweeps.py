"""Arrays, lists and grids: which tasks they make, and what each task is given."""

import math
import re
from collections.abc import Mapping, Sequence

from runrig._internal.jobs.api import MAX_TASKS_IN_A_JOB
from runrig._internal.queue.core.model.index_set import IndexSet, union
from runrig._internal.queue.core.model.records import JobSpec
from runrig._internal.queue.core.spec import placeholders
from runrig._internal.queue.core.spec.values import MAX_WORD_BYTES, MAX_WORDS_BYTES

MAX_INDEX = 2**31 - 1
MAX_ITEM_BYTES = 64 * 2**10
MAX_LIST_BYTES = 16 * 2**20
MAX_GRID_KEYS = 64

_PART = re.compile(r"([0-9]{1,10})(?:\s*-\s*([0-9]{1,10})(?::([0-9]{1,10}))?)?")
_WHOLE_NUMBER = re.compile(r"[-+]?[0-9]+")


def array_indexes(text: str) -> IndexSet:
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
        if not placeholders.KEY.fullmatch(key) or key in ("index", "item"):
            raise ValueError(f"{key[:100]!r} cannot be a key; use a name other than index and item")
        if not values:
            raise ValueError(f"{key} has no values")
    _check_count(math.prod(map(len, grid.values())))
    return tuple((key, checked_items([*map(_text, values)])) for key, values in grid.items())


def grid_size(plan: JobSpec) -> int:
    return math.prod(len(values) for _, values in plan.grid)


def item_of(plan: JobSpec, index: int) -> str | None:
    if plan.grid:
        return ",".join(f"{key}={value}" for key, value in combination(plan, index).items())
    return plan.items[index - 1] if plan.items else None


def arguments_for(plan: JobSpec, index: int) -> tuple[tuple[str, ...], dict[str, str]]:
    """The task's command, and the variables that tell it which task it is."""
    item = item_of(plan, index)
    values = {"index": str(index), "item": str(index) if item is None else item}
    variables = {"RUNRIG_INDEX": values["index"], "RUNRIG_ITEM": values["item"]}
    values = values | combination(plan, index) if plan.is_array or plan.shape.nodes else {}
    if isinstance(plan.command, str):
        command = placeholders.shell_command(plan.command, tuple(values))
        variables |= {name: values[key] for key, name in command.variables.items()}
        return ("/bin/sh", "-c", command.text), variables
    as_given = 1 if plan.script is not None else 0  # A stored script's name.
    words = (placeholders.fill_word(word, values) for word in plan.command[as_given:])
    return (*plan.command[:as_given], *words), variables


def check_command(plan: JobSpec) -> None:
    """Raise ValueError unless each task's command can be made, and is within the limits."""
    values: dict[str, Sequence[str]] = {}
    if plan.is_array or plan.shape.nodes:
        index = [str(MAX_INDEX)]
        longest = [f"{key}={max(each, key=_size)}" for key, each in plan.grid]
        items = [",".join(longest)] if plan.grid else plan.items or index
        values = {"index": index, "item": items, **dict(plan.grid)}
    sizes = {key: max(map(_size, each)) for key, each in values.items()}
    if isinstance(plan.command, str):
        command = placeholders.shell_command(plan.command, tuple(values))
        for key in command.in_arithmetic:
            if not all(map(_WHOLE_NUMBER.fullmatch, values[key])):
                raise ValueError(f"{{{key}}} is inside $(( )), so its values must be whole numbers")
        words = [_size(command.text), *(sizes[key] for key in command.variables)]
    else:
        words = [
            _size(word) + sum(sizes.get(key, 0) for key in placeholders.keys_in(word))
            for word in plan.command
        ]
    if max(*words, sizes.get("item", 0)) > MAX_WORD_BYTES or sum(words) > MAX_WORDS_BYTES:
        raise ValueError(
            "it is too long with its placeholders filled;"
            " the limits are 128 KiB for each argument and 1 MiB for all"
        )


def _size(text: str) -> int:
    return len(text.encode())


def combination(plan: JobSpec, index: int) -> dict[str, str]:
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
