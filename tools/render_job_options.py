"""Write what is generated from the table of job options: `make reference`.

That is the structs that type checkers need, and the table in docs/jobs.md.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from runrig._internal.jobs.options import table
from runrig._internal.jobs.options.table import OPTIONS, Option
from tools.markdown import row, sentence

STRUCTS = Path(table.__file__).with_name("structs.py")
GUIDE = Path(__file__).parents[1] / "docs/jobs.md"

_STRUCTS = '''\
"""The fields that job options have in requests, in the stored spec and in a job's view.

`make reference` generates this module from `table.py`, so change the table instead.
"""

from typing import Annotated

from msgspec import Meta, Struct

TerminalCells = Annotated[int, Meta(ge=0, le=65535)]


class Options(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The options that a retry can change. Values are written as on the command line."""

{changeable}


class UpdateOptions(Options, frozen=True, kw_only=True):
    """The options that an update can change."""

{updatable}


class Spec(UpdateOptions, frozen=True, kw_only=True):
    """One job of a submission, with all of its options."""

{fixed}


class StoredOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The plain options of a `JobSpec`, once they are checked."""

{stored}


class ShownOptions(Struct, frozen=True, kw_only=True):
    """The plain options of an `api.Job`."""

{shown}
'''
_GUIDE_TABLE = re.compile(r"^\| Option \| Meaning \|.*\n(?:\|.*\n)+", re.MULTILINE)


def render() -> dict[Path, str]:
    """Return the content that each generated file should have."""
    guide = _GUIDE_TABLE.sub(lambda _: _guide_table(), GUIDE.read_text(), count=1)
    return {STRUCTS: _structs(), GUIDE: guide}


def _structs() -> str:
    sent = [option for option in OPTIONS.values() if option.type.accepted]
    changeable = [option for option in sent if option.changes != "never"]
    plain = [option for option in OPTIONS.values() if not option.custom]
    return _STRUCTS.format(
        changeable=_fields(_sent(option) for option in changeable if option.in_retry),
        updatable=_fields(_sent(option) for option in changeable if not option.in_retry),
        fixed=_fields(_sent(option) for option in sent if option.changes == "never"),
        stored=_fields(f"{o.spec_field}: {_checked_type(o)} = {_default(o)}" for o in plain),
        shown=_fields(_shown(option) for option in plain if option.view_field),
    )


def _fields(lines: Iterable[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)


def _sent(option: Option) -> str:
    field = f"{option.name}: {option.type.accepted}"
    if option.type.nullable:
        return f"{field} | None = None"
    return field if option.default is None else f"{field} = {_default(option)}"


def _shown(option: Option) -> str:
    return f"{option.view_field}: {_checked_type(option)}"


def _checked_type(option: Option) -> str:
    return option.type.checked + (" | None" if option.default is None else "")


def _default(option: Option) -> str:
    return repr(option.default).replace("'", '"')


def _guide_table() -> str:
    rows = [
        row(
            [
                f"`{option.usage}`" + ", repeatable" * option.type.repeats,
                option.details or sentence(option.help),
                "" if option.changes == "never" else "Yes" if option.in_retry else "Only `update`",
            ]
        )
        for option in table.options_of("submit")
    ]
    return "\n".join(["| Option | Meaning | In `update` and `retry` |", "|---|---|---|", *rows, ""])


if __name__ == "__main__":
    for path, content in render().items():
        path.write_text(content)
