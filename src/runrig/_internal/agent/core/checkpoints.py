"""Keeping the store in step with the tasks and containers that are to survive a restart.

Each commit holds all that has changed since the last, so the store is always a picture of one
moment. Only one is under way at a time, and whatever happens meanwhile shares the next.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from runrig._internal.agent.core.effects import Commit, Effect
from runrig._internal.agent.core.events import Then
from runrig._internal.agent.core.timers import Action, Timers
from runrig._internal.base.logs import Logger

Records = dict[str, object]  # Immutable values. Bytes are stored as they are.

_LAZY_SECONDS = 0.1  # For changes that nothing waits for.
_RETRY_SECONDS = 1.0
_encode = msgspec.msgpack.Encoder().encode
_log = Logger(__name__)


class Owner(Protocol):
    def records(self) -> Records:
        """All that the store is to hold of it now."""


@dataclass(slots=True)
class _Batch:
    owners: dict[Owner, Records] = field(default_factory=dict)
    attempts: list[Then] = field(default_factory=list)
    actions: dict[Hashable, Action] = field(default_factory=dict)


class Checkpoints:
    def __init__(self, timers: Timers, emit: Callable[[Effect], None]) -> None:
        self._timers = timers
        self._emit = emit
        self._stored: dict[Owner, Records] = {}
        self._next = _Batch()
        self._under_way: _Batch | None = None
        self._failure: str | None = None
        self._is_due = False

    @property
    def settled(self) -> bool:
        """Whether everything is written, or has just been tried in vain."""
        return not self._under_way and not (self._next.owners and self._failure is None)

    def note_restored(self, owner: Owner, *keys: str) -> None:
        """The store has its records, and these keys even if it needs them no longer."""
        self._stored[owner] = dict.fromkeys(keys) | owner.records()

    def note_change(self, owner: Owner) -> None:
        if not self._next.owners:
            self._timers.after(_LAZY_SECONDS, self.hurry)
        self._next.owners[owner] = {}

    def hurry(self) -> None:
        self._is_due = True

    def after_attempt(self, then: Then) -> None:
        """Once the changes so far are durable, or have failed to become so. Calls keep order."""
        if batch := self._latest():
            batch.attempts.append(then)
        else:
            then(None)

    def when_durable(self, key: Hashable, action: Action) -> None:
        """However long that takes. It replaces an action of the same key that still waits."""
        if batch := self._latest():
            batch.actions[key] = action
        else:
            action()

    def flush(self) -> None:
        while (batch := self._next).owners and not self._under_way and self._is_wanted(batch):
            self._next, self._under_way, self._is_due = _Batch(), batch, False
            self._timers.cancel(self.hurry)
            batch.owners = {owner: owner.records() for owner in batch.owners}
            if writes := self._writes_for(batch):
                self._emit(Commit(writes, self._finish))
            else:
                self._finish(None)

    def _latest(self) -> _Batch | None:
        return self._next if self._next.owners else self._under_way

    def _is_wanted(self, batch: _Batch) -> bool:
        return bool(self._is_due or batch.attempts or (batch.actions and not self._failure))

    def _writes_for(self, batch: _Batch) -> dict[str, bytes | None]:
        gone: dict[str, bytes | None] = {}
        new: dict[str, bytes | None] = {}
        for owner, records in batch.owners.items():
            before = self._stored.get(owner, {})
            gone |= {key: None for key in before if key not in records}
            for key, value in records.items():
                if before.get(key) != value:
                    new[key] = value if isinstance(value, bytes) else _encode(value)
        return gone | new  # A key may have passed to another owner.

    def _finish(self, failure: str | None) -> None:
        batch = self._under_way
        assert batch
        if failure and failure != self._failure:
            _log.error("{}. Checkpointed tasks wait to report until this is mended", failure)
        self._failure = failure
        if failure:
            self._next.owners = batch.owners | self._next.owners
            self._next.actions, batch.actions = batch.actions | self._next.actions, {}
            # What was begun since may depend on what is now given up.
            batch.attempts, self._next.attempts = batch.attempts + self._next.attempts, []
            self._timers.after(_RETRY_SECONDS, self.hurry)
        else:
            self._note_stored(batch)
        self._under_way = None
        for then in batch.attempts:
            then(failure)
        for action in batch.actions.values():
            action()

    def _note_stored(self, batch: _Batch) -> None:
        for owner, records in batch.owners.items():
            if records:
                self._stored[owner] = records
            else:
                self._stored.pop(owner, None)
