"""Write docs/reference.md from the commands' own options: `make reference`."""

from collections.abc import Iterator
from pathlib import Path

from tools.command_lines import CommandLine, DocumentedOption, command_lines
from tools.markdown import row, sentence

DESTINATION = Path(__file__).parents[1] / "docs/reference.md"

HEADER = """\
# Reference

Every command, option and flag. [Commands](commands.md) and [Flags](flags.md) say how they are
written. `make reference` generates this page, so change the source instead.
"""
# The options that these share are listed once.
BORROWERS = {"local": ("master", "agent"), "run": ("submit",)}


def render() -> str:
    lines = command_lines()
    contents = ", ".join(_link(name) for name in lines if " " not in name)
    sections = ("\n".join(_section(line)) for line in lines.values())
    return "\n".join([HEADER, f"{contents}\n", *sections])


def _link(name: str) -> str:
    return f"[{name}](#runrig-{name})"


def _section(line: CommandLine) -> Iterator[str]:
    yield f"{'###' if ' ' in line.name else '##'} runrig {line.name}\n"
    yield f"{sentence(line.description)}\n"
    options = line.options()
    if lenders := BORROWERS.get(line.name):
        shared = {option for name in lenders for option in command_lines()[name].options()}
        options = [option for option in options if option not in shared]
        yield f"These differ from {' and '.join(map(_link, lenders))}:\n"
    if options:
        yield from _table(options)
        yield ""


def _table(options: list[DocumentedOption]) -> Iterator[str]:
    width = 3 if any(option.default for option in options) else 2
    yield row(["Option", "Meaning", "Default"][:width])
    yield "|---" * width + "|"
    for option in options:
        default = option.default and f"`{option.default}`"
        yield row([f"`{option.form}`", sentence(option.help), default][:width])


if __name__ == "__main__":
    DESTINATION.write_text(render())
