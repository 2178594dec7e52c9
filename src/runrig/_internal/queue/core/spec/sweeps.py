"""Arrays, lists, sheets and grids: the item, the values and the command of each task."""

import math
import re
from collections.abc import Sequence

from runrig._internal.jobs import placeholders
from runrig._internal.jobs.options.checks import MAX_INDEX, MAX_WORD_BYTES, MAX_WORDS_BYTES
from runrig._internal.queue.core.model.records import JobSpec
from runrig._internal.queue.core.spec import sheets

_WHOLE_NUMBER = re.compile(r"[-+]?[0-9]+")


def grid_size(spec: JobSpec) -> int:
    return math.prod(len(values) for _, values in spec.grid)


def item_of(spec: JobSpec, index: int) -> str | None:
    """Return a task's line of `each`, or its combination of `grid` as text."""
    if spec.grid:
        return ",".join(f"{key}={value}" for key, value in combination(spec, index).items())
    return spec.items[index - 1] if spec.items else None


def arguments_for(spec: JobSpec, index: int) -> tuple[tuple[str, ...], dict[str, str]]:
    """Return a task's command, and the variables that tell it which task it is."""
    item = item_of(spec, index)
    values = {"index": str(index), "item": str(index) if item is None else item}
    variables = {"RUNRIG_INDEX": values["index"], "RUNRIG_ITEM": values["item"]}
    template = spec.command
    if spec.columns:
        template = sheets.template(spec)
        values |= sheets.values_for(spec, index)
    elif spec.is_array or spec.shape.nodes:
        values |= combination(spec, index)
    else:  # A job of one task has no placeholders.
        values = {}
    if isinstance(template, str):
        command = placeholders.shell_command(template, tuple(values))
        variables |= {name: values[key] for key, name in command.variables.items()}
        return ("/bin/sh", "-c", command.text), variables
    as_given = 1 if spec.script is not None else 0  # A stored script's name.
    words = (placeholders.fill_word(word, values) for word in template[as_given:])
    return (*template[:as_given], *words), variables


def check_command(spec: JobSpec) -> None:
    """Raise ValueError unless each task's command can be made, and is within the limits."""
    values: dict[str, Sequence[str]] = {}
    if spec.is_array or spec.shape.nodes:
        index = [str(MAX_INDEX)]
        longest = [f"{key}={max(each, key=_size)}" for key, each in spec.grid]
        items = [",".join(longest)] if spec.grid else spec.items or index
        values = {"index": index, "item": items, **dict(spec.grid)}
    template = spec.command
    if spec.columns:
        template = sheets.template(spec)
        values |= sheets.used_columns(spec)
    sizes = {key: max(map(_size, each)) for key, each in values.items()}
    if isinstance(template, str):
        command = placeholders.shell_command(template, tuple(values))
        for key in command.in_arithmetic:
            if not all(map(_WHOLE_NUMBER.fullmatch, values[key])):
                name = sheets.name_of(spec, key)
                raise ValueError(
                    f"{{{name}}} is inside $(( )), so its values must be whole numbers"
                )
        words = [_size(command.text), *(sizes[key] for key in command.variables)]
    else:
        words = [
            _size(word) + sum(sizes.get(key, 0) for key in placeholders.keys_in(word))
            for word in template
        ]
    if max(*words, sizes.get("item", 0)) > MAX_WORD_BYTES or sum(words) > MAX_WORDS_BYTES:
        raise ValueError(
            "it is too long with its placeholders filled;"
            " the limits are 128 KiB for each argument and 1 MiB for all"
        )


def _size(text: str) -> int:
    return len(text.encode())


def combination(spec: JobSpec, index: int) -> dict[str, str]:
    """Return a task's value for each column, or each key of the grid. The last changes fastest."""
    if spec.columns:
        return dict(zip(spec.columns, sheets.row(spec, index), strict=True))
    chosen, rest = [], index - 1
    for key, values in reversed(spec.grid):
        rest, position = divmod(rest, len(values))
        chosen.append((key, values[position]))
    return dict(reversed(chosen))
