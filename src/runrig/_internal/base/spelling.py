"""Words for messages: what to say about a mistyped name, and how to list several."""

from collections.abc import Iterable

_NEAR_MISS = 0.75


def suggestion(
    name: str, known: Iterable[str], prefix: str = "--", otherwise: str = "see --help"
) -> str:
    """Return a hint that names the nearest known name, or `otherwise` if none is near."""
    import difflib  # Only a mistake pays for it.

    nearest = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f"did you mean {prefix}{nearest[0]}?" if nearest else otherwise


def nearest(name: str, known: Iterable[str]) -> str:
    """Return the known name that is most like this one, however little. There must be one."""
    return max(sorted(known), key=lambda each: _likeness(name.lower(), each.lower()))


def is_near_miss(name: str, known: str) -> bool:
    """Return whether `name` is probably a slip for `known`, which is enough to refuse it.

    Short names that merely differ, as `ml` and `dl` do, are not.
    """
    name, known = name.lower(), known.lower()
    if len(name) == len(known):
        differing = [pair for pair in zip(name, known, strict=True) if pair[0] != pair[1]]
        is_swap = len(differing) == 2 and differing[0] == differing[1][::-1]
        if is_swap or (len(differing) == 1 and len(name) > 2):
            return True
    return _likeness(name, known) >= _NEAR_MISS


def in_a_row(words: list[str]) -> str:
    """Return one or more words as a sentence has them: `a, b and c`."""
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]


def _likeness(one: str, other: str) -> float:
    import difflib

    return difflib.SequenceMatcher(None, one, other).ratio()
