"""A store whose commits take time, may fail, and may be cut short by a crash."""

import functools
from collections.abc import Callable

from runrig._internal.base.group_commit import GroupCommit
from runrig._internal.simulation.faults.clock import Action, Incarnation
from runrig._internal.store.interface import Writes

Done = Callable[[str | None], None]  # Takes the cause of a failure.


class SimulatedDisk:
    """A store's durable records, which outlive the processes that write them."""

    def __init__(self) -> None:
        self.records: dict[str, bytes] = {}
        self.full_until = self.slow_until = 0.0
        self.owner: Incarnation | None = None  # Any other writer is fenced off.
        self.on_next_write: Action | None = None  # A fault that is to follow that write closely.

    def write(self, writer: Incarnation, writes: Writes) -> str | None:
        """Apply the writes, all or none. Return the cause of a failure."""
        if writes and (fault := self.on_next_write):
            self.on_next_write = None
            writer.clock.after(writer.clock.random.choice((0, 0.02, 0.06)), fault)
        if writer is not self.owner:
            return "another has taken over"
        if writes and writer.clock.now < self.full_until:
            return "the disk is full"
        for key, value in writes.items():
            if value is None:
                self.records.pop(key, None)
            else:
                self.records[key] = value
        return None


class DiskWriter:
    """One process's access to a disk, which fences off any earlier one.

    It commits in groups and in order, as the real `Committer` does. Both the write and its report
    take time, so a crash can fall between them.
    """

    def __init__(self, disk: SimulatedDisk, incarnation: Incarnation) -> None:
        disk.owner = self._incarnation = incarnation
        self._disk = disk
        self._commits: GroupCommit[str, bytes | None, str] = GroupCommit()

    def submit(self, writes: Writes, done: Done) -> None:
        self._commits.next.changes.update(writes)
        self._commits.next.on_attempt.append(done)
        self._begin()

    def _begin(self) -> None:
        if self._commits.next.on_attempt and not self._commits.in_flight:
            write = functools.partial(self._write, self._commits.begin().changes)
            self._incarnation.after(self._delay(), write)

    def _write(self, writes: Writes) -> None:
        failure = self._disk.write(self._incarnation, writes)
        self._incarnation.after(self._delay(), functools.partial(self._report, failure))

    def _report(self, failure: str | None) -> None:
        for done in self._commits.finish().on_attempt:
            if self._incarnation.is_alive:
                done(failure)
        self._begin()

    def _delay(self) -> float:
        clock = self._incarnation.clock
        return clock.random.uniform(0.001, 1.5 if clock.now < self._disk.slow_until else 0.03)
