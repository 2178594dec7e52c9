"""What every store does."""

from collections.abc import Mapping
from typing import Protocol

Writes = Mapping[str, bytes | None]  # None deletes the record.


class StoreError(Exception):
    """The text names the store and the cause."""


class Store(Protocol):
    def load(self) -> dict[str, bytes]:
        """Every record."""

    def commit(self, writes: Writes) -> None:
        """Make all the writes durable, or raise StoreError having made none."""

    def close(self) -> None: ...
