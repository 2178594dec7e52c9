"""Durable records, behind one small interface."""

from runrig._internal.store.committer import Committer
from runrig._internal.store.interface import Store, StoreError, Writes
from runrig._internal.store.namespace import Namespace
from runrig._internal.store.sqlite import SqliteStore

__all__ = ["Committer", "Namespace", "SqliteStore", "Store", "StoreError", "Writes"]
