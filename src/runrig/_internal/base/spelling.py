"""What to say about a mistyped name."""

from collections.abc import Iterable


def suggestion(name: str, known: Iterable[str], prefix: str = "--") -> str:
    import difflib  # Only a mistake pays for it.

    nearest = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f"did you mean {prefix}{nearest[0]}?" if nearest else "see --help"
