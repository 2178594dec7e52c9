"""The pieces of Markdown that the generated pages share."""

import re


def row(cells: list[str]) -> str:
    """Return one row of a table."""
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def sentence(text: str) -> str:
    """Return a help text with a capital, and with what would be taken for markup escaped."""
    text = re.sub(r"`[^`]*`|([*<$~])", lambda m: f"\\{m[1]}" if m[1] else m[0], text)
    return re.sub(r"^[a-z](?=[a-z]*\b(?![:=_/]))", lambda m: m[0].upper(), text)
