"""What the store says about the files that masters keep beside it."""

from datetime import datetime

import msgspec

from runrig._internal.store.interface import StoreError

NAMESPACE = "masters"
FORMAT_VERSION = 1
KEY = "copies"
BACKUP_PREFIX = "backup/"  # Of the pieces of a small backup, until a leader has unpacked it.

Positions = dict[str, int]  # In history files, by their identities.


class PendingRestore(msgspec.Struct, frozen=True):
    """A backup whose records are in ZooKeeper, and whose files no master is known to have yet."""

    path: bytes
    made_at: datetime
    since: float | None = None  # When a leader first waited for them.


class ReplicationRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    cluster: str  # New after a restore too, since job ids are then given out again.
    written: Positions = {}  # A whole history has each of these files' rows up to there.
    masters: dict[str, float | None] = {}  # By address: when it left the election, if it has.
    restored: PendingRestore | None = None


def decode(record: bytes) -> ReplicationRecord:
    try:
        return msgspec.msgpack.decode(record, type=ReplicationRecord)
    except ValueError as error:
        raise StoreError(f"the record {NAMESPACE}/{KEY} is damaged: {error}") from None


def lacking(held: Positions, wanted: Positions) -> Positions:
    return {name: position for name, position in wanted.items() if held.get(name, 0) < position}


def furthest(one: Positions, other: Positions) -> Positions:
    return one | lacking(one, other)
