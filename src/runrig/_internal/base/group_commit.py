"""Group commit: one commit is in flight at a time, and all that changes meanwhile shares the next.

This is the bookkeeping alone, with no clock and no I/O. The agent's checkpoints and the queue's
journal use it inside their cores, and `store.committer` uses it around the thread that writes.
Each decides for itself when to begin a commit, and calls back those who waited for it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_Failure = TypeVar("_Failure")


@dataclass(slots=True)
class CommitGroup(Generic[_Key, _Value, _Failure]):
    """The changes that share one commit, and those who wait for it, in order."""

    changes: dict[_Key, _Value] = field(default_factory=dict)
    # Called after one attempt, with its failure or with None.
    on_attempt: list[Callable[[_Failure | None], None]] = field(default_factory=list)
    # Called once the changes are durable, however many attempts that takes.
    on_durable: dict[Hashable, Callable[[], None]] = field(default_factory=dict)


class GroupCommit(Generic[_Key, _Value, _Failure]):
    """The group that is being written, if any, and the `next`, which takes all new changes."""

    def __init__(self) -> None:
        self.next: CommitGroup[_Key, _Value, _Failure] = CommitGroup()
        self.in_flight: CommitGroup[_Key, _Value, _Failure] | None = None

    def latest(self) -> CommitGroup[_Key, _Value, _Failure] | None:
        """Return the group that holds the latest change, or None if all have been written."""
        return self.next if self.next.changes else self.in_flight

    def begin(self) -> CommitGroup[_Key, _Value, _Failure]:
        """Close the next group and return it, to be written. `finish` must follow."""
        assert self.in_flight is None
        self.in_flight, self.next = self.next, CommitGroup()
        return self.in_flight

    def finish(self, *, retry: bool = False) -> CommitGroup[_Key, _Value, _Failure]:
        """End the commit in flight, and return a group of those who are now to be called back.

        With `retry`, it failed: its changes, and those who wait for them to be durable, go back
        into the next group. Later changes may build on the failed ones, so all who wait for an
        attempt, even for the next, are to be told of this failure.
        """
        ended, following, self.in_flight = self.in_flight, self.next, None
        assert ended
        if not retry:
            return ended
        following.changes = ended.changes | following.changes
        following.on_durable = ended.on_durable | following.on_durable
        to_tell, following.on_attempt = ended.on_attempt + following.on_attempt, []
        return CommitGroup(on_attempt=to_tell)
