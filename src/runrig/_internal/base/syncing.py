"""Making a file, the entries of a directory, or a database's commits durable."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from runrig._internal.base.mounts import read_mounts

if TYPE_CHECKING:
    import sqlite3

# Any FUSE file system may be one, whatever follows its dot.
_NETWORK_TYPES = frozenset(
    """
    nfs nfs4 cifs smb3 lustre gpfs beegfs ceph afs panfs wekafs pvfs2 gfs2 ocfs2 9p virtiofs vboxsf
    fuse
    """.split()  # noqa: SIM905
)


def sync(path: Path) -> None:
    """Flush a file, or a directory's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_on_network(path: Path) -> bool:
    """Return whether the path is on a network file system. False if that cannot be told."""
    with contextlib.suppress(OSError):
        device = path.stat().st_dev
        for mount in read_mounts():
            if mount.device == device:
                return mount.type.partition(".")[0] in _NETWORK_TYPES
    return False


def choose_journal(database: "sqlite3.Connection", path: Path | None) -> None:
    """Set a database to use a write-ahead log, or on a network file system a rollback journal.

    The log's index is a file that its users map into memory, which SQLite supports on no network
    file system. The file keeps its mode, and converting it fails while another connection is open.
    """
    if path and is_on_network(path):
        database.execute("PRAGMA synchronous = EXTRA")  # A commit is then the journal's removal.
        database.execute("PRAGMA journal_mode = DELETE")
    else:
        database.execute("PRAGMA synchronous = FULL")
        database.execute("PRAGMA journal_mode = WAL")
