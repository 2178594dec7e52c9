"""The one record in the store that describes the files which masters keep beside it.

Each master writes history rows to a file with an identity of its own, in which a position only
grows. A set of positions, one for each identity, therefore says how much history someone has.
"""

from datetime import datetime

import msgspec

from runrig._internal.store.interface import StoreError

NAMESPACE = "masters"
FORMAT_VERSION = 1
KEY = "copies"
BACKUP_PREFIX = "backup/"  # Of the pieces of a small backup, until a leader has unpacked it.

Positions = dict[str, int]  # In history files, by their identities.


class PendingRestore(msgspec.Struct, frozen=True):
    """A restored backup whose files no master is known to have yet. Its records are stored."""

    path: bytes
    made_at: datetime
    since: float | None = None  # When a leader first waited for them.


class ReplicationRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """Which cluster this is, how much history it has written, and which masters it has had."""

    cluster: str  # New after a restore too, since job ids are then given out again.
    written: Positions = {}  # A whole history has each of these files' rows up to there.
    masters: dict[str, float | None] = {}  # By address: when it left the election, if it has.
    restored: PendingRestore | None = None


def decode(record: bytes) -> ReplicationRecord:
    """Return the stored record, or raise StoreError if it is damaged."""
    try:
        return msgspec.msgpack.decode(record, type=ReplicationRecord)
    except ValueError as error:
        raise StoreError(f"the record {NAMESPACE}/{KEY} is damaged: {error}") from None


def missing(held: Positions, expected: Positions) -> Positions:
    """Return the positions in `expected` that `held` has not reached."""
    return {name: position for name, position in expected.items() if held.get(name, 0) < position}


def furthest(one: Positions, other: Positions) -> Positions:
    """Return the later position for each history file."""
    return one | missing(one, other)
