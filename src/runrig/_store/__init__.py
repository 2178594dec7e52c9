"""Durable records, behind one small interface."""

from runrig._store.committer import Committer
from runrig._store.interface import Store, StoreError, Writes
from runrig._store.namespace import Namespace
from runrig._store.sqlite import SqliteStore

__all__ = ["Committer", "Namespace", "SqliteStore", "Store", "StoreError", "Writes"]
