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
    if spec.columns:
        values |= sheets.values_for(spec, index)
    elif spec.is_array or spec.shape.nodes:
        values |= combination(spec, index)
    else:  # A job of one task has no placeholders.
        values = {}
    template, script_at = _template(spec)
    words = []
    for position, word in enumerate(template):
        if position == script_at:
            command = placeholders.shell_command(word, tuple(values))
            variables |= {name: values[key] for key, name in command.variables.items()}
            words.append(command.text)
        elif position == 0 and spec.script is not None:  # A stored script's name.
            words.append(word)
        else:
            words.append(placeholders.fill_word(word, values))
    return tuple(words), variables


def check_command(spec: JobSpec) -> None:
    """Raise ValueError unless each task's command can be made, and is within the limits."""
    values: dict[str, Sequence[str]] = {}
    if spec.is_array or spec.shape.nodes:
        index = [str(MAX_INDEX)]
        longest = [f"{key}={max(each, key=_size)}" for key, each in spec.grid]
        items = [",".join(longest)] if spec.grid else spec.items or index
        values = {"index": index, "item": items, **dict(spec.grid)}
    template, script_at = _template(spec)
    if spec.columns:
        values |= sheets.used_columns(spec)
    sizes = {key: max(map(_size, each)) for key, each in values.items()}
    words = [
        _size(word) + sum(sizes.get(key, 0) for key in placeholders.keys_in(word))
        for position, word in enumerate(template)
        if position != script_at
    ]
    if script_at is not None:
        command = placeholders.shell_command(template[script_at], tuple(values))
        for key in command.in_arithmetic:
            if not all(map(_WHOLE_NUMBER.fullmatch, values[key])):
                name = sheets.name_of(spec, key)
                raise ValueError(
                    f"{{{name}}} is inside $(( )), so its values must be whole numbers"
                )
        words += [_size(command.text), *(sizes[key] for key in command.variables)]
    if max(*words, sizes.get("item", 0)) > MAX_WORD_BYTES or sum(words) > MAX_WORDS_BYTES:
        raise ValueError(
            "it is too long with its placeholders filled;"
            " the limits are 128 KiB for each argument and 1 MiB for all"
        )


def _template(spec: JobSpec) -> tuple[tuple[str, ...], int | None]:
    """Return the command's words, unfilled, and which one is a script that takes values as text.

    Without a sheet, only a command string is one: in a list, `sh -c` may want `{item}` as code.
    """
    template = sheets.template(spec) if spec.columns else spec.command
    if isinstance(template, str):
        return ("/bin/sh", "-c", template), 2
    if spec.columns and spec.script is None:
        return template, placeholders.script_position(template)
    return template, None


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
