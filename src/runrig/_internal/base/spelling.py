"""What to say about a mistyped name."""

from collections.abc import Iterable


def suggestion(
    name: str, known: Iterable[str], prefix: str = "--", otherwise: str = "see --help"
) -> str:
    """Return a hint that names the nearest known name, or `otherwise` if none is near."""
    import difflib  # Only a mistake pays for it.

    nearest = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f"did you mean {prefix}{nearest[0]}?" if nearest else otherwise
