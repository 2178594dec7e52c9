"""The text of a server's `--help`."""

import textwrap
from collections.abc import Mapping

from runrig._internal.flags.fields import Flag
from runrig._internal.flags.parsers import BOOLEAN

_WIDTH = 80
_INDENT = " " * 6


def usage(program: str, description: str, flags: Mapping[str, Flag]) -> str:
    entries = [_entry(name, flag) for name, flag in flags.items()]
    heading = f"usage: {program} [--FLAG=VALUE]..."
    return "\n".join([heading, "", textwrap.fill(description, _WIDTH), "", *entries])


def _entry(name: str, flag: Flag) -> str:
    form = f"--[no-]{name}" if flag.parser is BOOLEAN else f"--{name}={flag.parser.placeholder}"
    text = flag.help
    if flag.required:
        text += " Required."
    elif flag.default is not None and (default := flag.parser.show(flag.default)):
        text += f" Default: {default}"
    body = textwrap.fill(text, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT)
    return f"  {form}\n{body}"
