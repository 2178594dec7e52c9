"""Virtual time, and the processes that live in it."""

import functools
import heapq
import itertools
import math
from collections.abc import Callable
from random import Random

Action = Callable[[], object]
EPOCH = 1_000_000.0


class Clock:
    """The event queue of a run. It also holds the run's one random source, and its log."""

    def __init__(self, seed: int, narrate: Callable[[str], None] | None = None) -> None:
        self.random = Random(seed)
        self.now = EPOCH
        self._narrate = narrate
        self._events: list[tuple[float, int, Action]] = []
        self._serials = itertools.count()

    def serial(self) -> int:
        """Return a number that is unique in this run."""
        return next(self._serials)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def log(self, who: str, *what: object) -> None:
        """Add a line to the log that --story prints."""
        if self._narrate:
            self._narrate(f"{self.now - EPOCH:8.3f} {who}: {' '.join(map(str, what))}")

    def at(self, when: float, action: Action) -> None:
        heapq.heappush(self._events, (max(when, self.now), self.serial(), action))

    def after(self, seconds: float, action: Action) -> None:
        self.at(self.now + seconds, action)

    def advance(self, seconds: float) -> None:
        """Run all that falls due in the next `seconds`, in order."""
        assert seconds >= 0, "the clock cannot go back"
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action = heapq.heappop(self._events)
            action()
        self.now = end


class Incarnation:
    """One run of a program on a host, from its start to its crash.

    What it has scheduled is dropped when it dies, and is delayed while it is paused.
    """

    def __init__(self, clock: Clock, host: str) -> None:
        self.clock = clock
        self.host = host
        self.is_alive = True
        self._held: list[Action] | None = None
        self._woke_at = clock.now

    @property
    def awake_since(self) -> float:
        """When it started or last resumed. Infinite while it is paused, and once it has ended."""
        return self._woke_at if self.is_alive and self._held is None else math.inf

    def at(self, when: float, action: Action) -> None:
        self.clock.at(when, functools.partial(self._run, action))

    def after(self, seconds: float, action: Action) -> None:
        self.at(self.clock.now + seconds, action)

    def pause(self, seconds: float) -> None:
        """Stop it for a while, as SIGSTOP or a long swap would."""
        if self._held is None:
            self._held = []
            self.clock.after(seconds, self._resume)

    def _resume(self) -> None:
        held, self._held, self._woke_at = self._held or [], None, self.clock.now
        for action in held:
            self._run(action)

    def _run(self, action: Action) -> None:
        if self._held is not None:
            self._held.append(action)
        elif self.is_alive:
            action()


class VirtualAlarm:
    """Calls `ring` at the earliest time that it was set for, as `base.alarm` does in real time."""

    def __init__(self, incarnation: Incarnation, ring: Action) -> None:
        self._incarnation = incarnation
        self._ring = ring
        self._due = math.inf

    def ring_by(self, when: float) -> None:
        if when < self._due:
            self._due = when
            self._incarnation.at(when, functools.partial(self._check, when))

    def _check(self, when: float) -> None:
        if when == self._due:
            self._due = math.inf
            self._ring()
