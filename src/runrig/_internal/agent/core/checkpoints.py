"""Keeping the store in step with the tasks and containers that are to survive a restart.

Each commit holds all that has changed since the last, so the store is always a picture of one
moment. Only one is under way at a time, and whatever happens meanwhile shares the next.
"""

from collections.abc import Callable, Hashable
from typing import Protocol

import msgspec

from runrig._internal.agent.core.timers import Action, Timers
from runrig._internal.base.group_commit import CommitGroup, GroupCommit
from runrig._internal.base.logs import Logger
from runrig._internal.store.interface import Writes

Records = dict[str, object]  # Immutable values. Bytes are stored as they are.
OnDone = Callable[[str | None], None]  # Takes the cause of a failure, or None.

_LAZY_SECONDS = 0.1  # For changes that nothing waits for.
_RETRY_SECONDS = 1.0
_encode = msgspec.msgpack.Encoder().encode
_log = Logger(__name__)


class Checkpointed(Protocol):
    """Whatever has records in the store: a framework, a container, a task or the lease."""

    def records(self) -> Records:
        """Return all that the store is to hold of it now."""


_Batch = CommitGroup[Checkpointed, Records, str]


class Checkpoints:
    """Writes the records of whatever has changed, as a difference from what the store has.

    A commit begins at once if anything waits for it, and otherwise a little later.
    """

    def __init__(self, timers: Timers, commit: Callable[[Writes, OnDone], None]) -> None:
        self._timers = timers
        self._commit = commit
        self._stored: dict[Checkpointed, Records] = {}
        self._groups: GroupCommit[Checkpointed, Records, str] = GroupCommit()
        self._failure: str | None = None
        self._is_due = False

    @property
    def settled(self) -> bool:
        """Whether everything is written, or has just been tried in vain."""
        return not self._groups.in_flight and not (
            self._groups.next.changes and self._failure is None
        )

    def note_restored(self, owner: Checkpointed, *keys: str) -> None:
        """Note that the store already has an owner's records.

        It also has `keys`, which the owner may no longer need.
        """
        self._stored[owner] = dict.fromkeys(keys) | owner.records()

    def note_change(self, owner: Checkpointed) -> None:
        """Have an owner's records written with the next commit."""
        if not self._groups.next.changes:
            self._timers.after(_LAZY_SECONDS, self.hurry)
        self._groups.next.changes[owner] = {}

    def hurry(self) -> None:
        """Begin the next commit as soon as can be."""
        self._is_due = True

    def after_attempt(self, on_done: OnDone) -> None:
        """Call back once the changes so far are durable, or have failed to become so, in order."""
        if batch := self._groups.latest():
            batch.on_attempt.append(on_done)
        else:
            on_done(None)

    def when_durable(self, key: Hashable, action: Action) -> None:
        """Run an action once the changes so far are durable, however long that takes.

        It replaces an action of the same key that still waits.
        """
        if batch := self._groups.latest():
            batch.on_durable[key] = action
        else:
            action()

    def flush(self) -> None:
        """Begin a commit, if one is due and none is in flight."""
        while (
            (batch := self._groups.next).changes
            and not self._groups.in_flight
            and self._is_wanted(batch)
        ):
            self._groups.begin()
            self._is_due = False
            self._timers.cancel(self.hurry)
            batch.changes = {owner: owner.records() for owner in batch.changes}
            if writes := self._writes_for(batch):
                self._commit(writes, self._finish)
            else:
                self._finish(None)

    def _is_wanted(self, batch: _Batch) -> bool:
        return bool(self._is_due or batch.on_attempt or (batch.on_durable and not self._failure))

    def _writes_for(self, batch: _Batch) -> dict[str, bytes | None]:
        gone: dict[str, bytes | None] = {}
        new: dict[str, bytes | None] = {}
        for owner, records in batch.changes.items():
            before = self._stored.get(owner, {})
            gone |= {key: None for key in before if key not in records}
            for key, value in records.items():
                if before.get(key) != value:
                    new[key] = value if isinstance(value, bytes) else _encode(value)
        return gone | new  # A key may have passed to another owner.

    def _finish(self, failure: str | None) -> None:
        batch = self._groups.finish(retry=bool(failure))
        if failure and failure != self._failure:
            _log.error("{}. Checkpointed tasks wait to report until this is mended", failure)
        self._failure = failure
        if failure:
            self._timers.after(_RETRY_SECONDS, self.hurry)
        else:
            self._note_stored(batch)
        for on_done in batch.on_attempt:
            on_done(failure)
        for action in batch.on_durable.values():
            action()

    def _note_stored(self, batch: _Batch) -> None:
        for owner, records in batch.changes.items():
            if records:
                self._stored[owner] = records
            else:
                self._stored.pop(owner, None)
