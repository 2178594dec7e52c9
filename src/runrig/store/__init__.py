"""Durable records, behind one small interface."""

from runrig.store.committer import Committer
from runrig.store.interface import Store, StoreError, Writes
from runrig.store.sqlite import SqliteStore

__all__ = ["Committer", "SqliteStore", "Store", "StoreError", "Writes"]
