"""Sets of task indexes, kept as ranges."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain, islice

_BELOW_ALL, _ABOVE_ALL = -1, 2**64


class IndexSet:
    """A mutable set of integers, which costs by its runs and not by its size.

    `edges` alternates between a run's first index and the one after its last.
    """

    __slots__ = ("_count", "edges")

    def __init__(self, edges: Iterable[int] = ()) -> None:
        self.edges = list(edges)
        self._count = _count(self.edges)

    def __len__(self) -> int:
        return self._count

    def __contains__(self, index: int) -> bool:
        return bisect_right(self.edges, index) % 2 == 1

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.spans())

    def __and__(self, other: "IndexSet") -> "IndexSet":
        return _common(self.edges, other.edges)

    def __sub__(self, other: "IndexSet") -> "IndexSet":
        return _common(self.edges, [_BELOW_ALL, *other.edges, _ABOVE_ALL])

    def spans(self) -> Iterator[range]:
        edges = iter(self.edges)
        return map(range, edges, edges)

    def add(self, start: int, stop: int) -> None:
        self._count += stop - start - self.count_in(start, stop)
        self._set(start, stop, inside=True)

    def remove(self, start: int, stop: int) -> None:
        self._count -= self.count_in(start, stop)
        self._set(start, stop, inside=False)

    def count_in(self, start: int, stop: int) -> int:
        """Return how many members are at least `start` and below `stop`."""
        low, high = bisect_right(self.edges, start), bisect_left(self.edges, stop)
        return _count([start] * (low % 2) + self.edges[low:high] + [stop] * (high % 2))

    def page(self, offset: int, limit: int) -> list[int]:
        """Return up to `limit` members, in order, after the first `offset`."""
        found: list[int] = []
        for span in self.spans():
            found += islice(span[offset:], limit - len(found))
            offset = max(0, offset - len(span))
            if len(found) == limit:
                break
        return found

    def _set(self, start: int, stop: int, *, inside: bool) -> None:
        low, high = bisect_left(self.edges, start), bisect_right(self.edges, stop)
        self.edges[low:high] = [start] * (low % 2 != inside) + [stop] * (high % 2 != inside)


def union(spans: Iterable[range]) -> IndexSet:
    """Return the set of all that are in any of the ranges."""
    edges: list[int] = []
    for span in sorted(spans, key=lambda span: span.start):
        if edges and span.start <= edges[-1]:
            edges[-1] = max(edges[-1], span.stop)
        else:
            edges += (span.start, span.stop)
    return IndexSet(edges)


def _common(first: list[int], second: list[int]) -> IndexSet:
    """Return what is in the runs of both lists of edges, in a step for each run of the shorter."""
    few, many = sorted((first, second), key=len)
    edges: list[int] = []
    for start, stop in zip(few[::2], few[1::2], strict=True):
        low, high = bisect_right(many, start), bisect_left(many, stop)
        edges += [start] * (low % 2) + many[low:high] + [stop] * (high % 2)
    return IndexSet(edges)


def _count(edges: list[int]) -> int:
    return sum(edges[1::2]) - sum(edges[::2])
