"""Words for messages: what to say about a mistyped name, and how to list several."""

import os
from collections.abc import Iterable

_NEAR_MISS = 0.75
_MOST_LISTED = 10
_FEWEST_LETTERS, _LETTERS_FOR_TWO_SLIPS = 3, 7


def suggestion(
    name: str, known: Iterable[str], prefix: str = "--", otherwise: str = "see --help"
) -> str:
    """Return a hint that names the nearest known name, or `otherwise` if none is close."""
    meant = nearest(name, known)
    return otherwise if meant is None else f"did you mean {prefix}{meant}?"


def nearest_clause(name: str, known: Iterable[str]) -> str:
    """Return `; the nearest is 'x'` to end a sentence with, or nothing if no name is close."""
    meant = nearest(name, known)
    return "" if meant is None else f"; the nearest is {meant!r}"


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that is most like this one, if any is close."""
    name = name.lower()
    close = sorted(each for each in known if _is_close(name, each.lower()))
    return max(close, key=lambda each: _likeness(name, each.lower()), default=None)


def _is_close(name: str, known: str) -> bool:
    """Return whether one is a slip or two from the other, its start, or its last part.

    Sharing many letters is not enough: `export` is no way to write `port`.
    """
    name, known = name.replace("-", "_"), known.replace("-", "_")
    short, long = sorted((name, known), key=len)
    if len(long) < _FEWEST_LETTERS:
        return name in (known, known[::-1])
    is_start = len(short) >= _FEWEST_LETTERS and long.startswith(short)
    slips = 2 if len(short) >= _LETTERS_FOR_TWO_SLIPS else 1
    return is_start or known.endswith(f"/{name}") or _is_within(slips, name, known)


def _is_within(slips: int, one: str, other: str) -> bool:
    """Return whether so many wrong, missing, extra or swapped letters make one of the other."""
    if abs(len(one) - len(other)) > slips:
        return False
    same = len(os.path.commonprefix([one, other]))  # noqa: RUF071 (letters are meant)
    one, other = one[same:], other[same:]
    if not slips or one == other:
        return one == other
    rests = [(one[1:], other[1:]), (one[1:], other), (one, other[1:])]
    if one[:2] == other[1::-1]:
        rests.append((one[2:], other[2:]))
    return any(_is_within(slips - 1, *rest) for rest in rests)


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


def listed(names: list[str]) -> str:
    """Return the first few names as a sentence has them: `'a', 'b' and 'c'`."""
    words = [repr(name) for name in names[:_MOST_LISTED]]
    if more := len(names) - len(words):
        words.append(f"{more} more")
    return in_a_row(words)


def _likeness(one: str, other: str) -> float:
    import difflib  # Only a mistake pays for it.

    return difflib.SequenceMatcher(None, one, other).ratio()
