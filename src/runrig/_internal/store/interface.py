"""The interface of a store, and its errors. It does no I/O, so cores may import it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

Writes = Mapping[str, bytes | None]  # None deletes the record.

PAGE_BYTES = 2**20
PAGE_RECORDS = 2000


class StoreError(Exception):
    """A store failed. The text names the store and the cause."""


class Deposed(StoreError):
    """The store takes no more from this writer. The last commit may or may not have been made."""


class Store(Protocol):
    """A durable map from keys to bytes. Every method blocks."""

    def page(self, prefix: str = "", after: str = "") -> dict[str, bytes]:
        """Return the first records, in the order of keys, that have `prefix` and follow `after`.

        It stops at `PAGE_RECORDS`, or once it has `PAGE_BYTES`, and is empty only at the end.
        """

    def commit(self, writes: Writes) -> None:
        """Make all the writes durable, or raise StoreError having made none, or raise Deposed."""

    def close(self) -> None: ...

    def scan(self, prefix: str = "") -> Iterator[tuple[str, bytes]]:
        after = ""
        while page := self.page(prefix, after):
            yield from page.items()
            after = next(reversed(page))

    def load(self, prefix: str = "") -> dict[str, bytes]:
        return dict(self.scan(prefix))


def first_page(rows: Iterable[tuple[str, bytes]], prefix: str, after: str) -> dict[str, bytes]:
    """Implement `Store.page` on sorted rows that begin at the later of `prefix` and `after`."""
    records, size = {}, 0
    for key, value in rows:
        if not key.startswith(prefix):
            break
        if key != after:
            records[key] = value
            size += len(value)
        if size >= PAGE_BYTES or len(records) == PAGE_RECORDS:
            break
    return records


def check_format(what: str, found: int, known: int) -> None:
    """Raise StoreError if the format that was found is newer than this release knows."""
    if found > known:
        raise StoreError(
            f"{what} has format {found}, from a newer release; this one reads format {known}"
        )
