"""A store whose commits take time, may fail, and may be cut short by a crash."""

import functools
from collections.abc import Callable

from runrig._internal.simulation.faults.clock import Action, Life
from runrig._internal.store.interface import Writes

Done = Callable[[str | None], None]  # Takes the cause of a failure.


class Disk:
    def __init__(self) -> None:
        self.records: dict[str, bytes] = {}
        self.full_until = self.slow_until = 0.0
        self.owner: Life | None = None  # Any other writer is fenced off.
        self.on_next_write: Action | None = None

    def write(self, writer: Life, writes: Writes) -> str | None:
        if writes and (ambush := self.on_next_write):
            self.on_next_write = None
            writer.clock.after(writer.clock.random.choice((0, 0.02, 0.06)), ambush)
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


class Writer:
    """Commits in groups and in order, as the real `Committer` does."""

    def __init__(self, disk: Disk, life: Life) -> None:
        disk.owner = self._life = life
        self._disk = disk
        self._writes: dict[str, bytes | None] = {}
        self._waiting: list[Done] = []
        self._is_busy = False

    def submit(self, writes: Writes, done: Done) -> None:
        self._writes.update(writes)
        self._waiting.append(done)
        self._begin()

    def _begin(self) -> None:
        if self._waiting and not self._is_busy:
            write = functools.partial(self._write, self._writes, self._waiting)
            self._writes, self._waiting, self._is_busy = {}, [], True
            self._life.after(self._delay(), write)

    def _write(self, writes: Writes, waiting: list[Done]) -> None:
        failure = self._disk.write(self._life, writes)
        self._life.after(self._delay(), functools.partial(self._report, waiting, failure))

    def _report(self, waiting: list[Done], failure: str | None) -> None:
        self._is_busy = False
        for done in waiting:
            if self._life.is_alive:
                done(failure)
        self._begin()

    def _delay(self) -> float:
        clock = self._life.clock
        return clock.random.uniform(0.001, 1.5 if clock.now < self._disk.slow_until else 0.03)
