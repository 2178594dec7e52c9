"""Arrays, lists and grids: which tasks they make, and what each task is given."""

import math
import re
from collections.abc import Sequence

from runrig._internal.jobs import placeholders
from runrig._internal.jobs.options.checks import MAX_INDEX, MAX_WORD_BYTES, MAX_WORDS_BYTES
from runrig._internal.queue.core.model.records import JobSpec

_WHOLE_NUMBER = re.compile(r"[-+]?[0-9]+")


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
