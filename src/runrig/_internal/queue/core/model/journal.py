"""The records that are yet to be stored, and what waits for them."""

import math
from collections.abc import Callable

import msgspec

from runrig._internal.base.group_commit import GroupCommit

Writes = dict[str, bytes | None]
OnStored = Callable[[str | None], None]  # It gets the store's failure, if there is one.

_RETRY_SECONDS = 1.0


class QueueJournal:
    """The queue's group commit: one is under way at a time, and later changes share the next."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self.retry_at = -math.inf
        self._groups: GroupCommit[str, Callable[[], object] | None, str] = GroupCommit()

    @property
    def busy(self) -> bool:
        return self._groups.in_flight is not None

    @property
    def pending(self) -> bool:
        """Whether anything waits for the next commit."""
        group = self._groups.next
        return bool(group.changes or group.on_durable or group.on_attempt)

    def put(self, key: str, record: Callable[[], object]) -> None:
        """Store a record. `record` is called as the commit begins, to encode many changes once."""
        self._groups.next.changes[key] = record

    def delete(self, key: str) -> None:
        self._groups.next.changes[key] = None

    def then(self, action: Callable[[], None]) -> None:
        """Call `action` once all changes so far are stored, however many tries that takes."""
        self._groups.next.on_durable[object()] = action

    def answer(self, answer: OnStored) -> None:
        """Call `answer` once all changes so far are stored, or the store has failed."""
        self._groups.next.on_attempt.append(answer)

    def begin(self, now: float) -> Writes | None:
        """Return what to commit now, if anything. `end` must then follow."""
        if self.busy or now < self.retry_at:
            return None
        if not (changes := self._groups.begin().changes):
            self.end(None, now)
            return None
        encode = msgspec.msgpack.encode
        return {key: encode(record()) if record else None for key, record in changes.items()}

    def end(self, failure: str | None, now: float) -> None:
        """Take a commit's outcome. After a failure its changes go into the next."""
        self.failure = failure
        if failure:
            self.retry_at = now + _RETRY_SECONDS
        group = self._groups.finish(retry=bool(failure))
        for action in group.on_durable.values():
            action()
        for answer in group.on_attempt:
            answer(failure)
