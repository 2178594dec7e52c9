"""The simulated network: connections and single calls.

A connection keeps order, as TCP does, but may stall or break. A call, like an HTTP request on a
connection of its own, may be lost, overtaken or repeated.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from runrig._internal.simulation.faults.clock import Action, Clock, Incarnation

_LONGEST_UNNOTICED_SECONDS = 12.0


class Network:
    """All connections, and which hosts are cut off. Calls go astray only while `is_unreliable`."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.is_unreliable = False
        self.cut_until: defaultdict[str, float] = defaultdict(float)  # By host.
        self._troubled_until: defaultdict[str, float] = defaultdict(float)  # By host.
        self._ends: dict[Endpoint, None] = {}

    def disturbed_until(self, host: str) -> float:
        """Return the latest time at which a connection of this host may have stalled or broken."""
        return max(self.cut_until[host], self._troubled_until[host])

    def note_trouble(self, host: str, until: float) -> None:
        """Record that the host's connections are disturbed, though it is not cut off itself."""
        self._troubled_until[host] = max(self._troubled_until[host], until)

    def can_reach(self, one: Incarnation, other: Incarnation) -> bool:
        return other.is_alive and self.clock.now >= self.healed_at(one, other)

    def healed_at(self, one: Incarnation, other: Incarnation) -> float:
        return max(self.cut_until[one.host], self.cut_until[other.host])

    def connect(self, client: Incarnation, server: Incarnation) -> tuple[Endpoint, Endpoint]:
        """Open a connection, and return the client's end and the server's."""
        ours, theirs = Endpoint(self, client), Endpoint(self, server)
        ours.other, theirs.other = theirs, ours
        self._ends |= {ours: None, theirs: None}
        return ours, theirs

    def latency(self) -> float:
        is_late = self.is_unreliable and self.clock.chance(0.01)
        return self.clock.random.uniform(0.001, 3 if is_late else 0.02)

    def repeats(self) -> bool:
        """Return whether the next message is to arrive twice."""
        return self.is_unreliable and self.clock.chance(0.03)

    def post(self, sender: Incarnation, receiver: Incarnation, arrive: Action) -> bool:
        """Send a call, which may be lost, overtaken or repeated. Return whether it set out."""
        if not self.can_reach(sender, receiver) or (self.is_unreliable and self.clock.chance(0.02)):
            return False
        for _ in range(1 + self.repeats()):
            receiver.after(self.latency(), arrive)
        return True

    def ends_on(self, host: str) -> list[Endpoint]:
        self._ends = {end: None for end in self._ends if end.is_open}
        return [end for end in self._ends if end.incarnation.host == host]

    def terminate(self, incarnation: Incarnation, *, silently: bool = False) -> None:
        """End a process. Its connections are closed, or `silently` severed, as if its host died."""
        incarnation.is_alive = False
        for end in self.ends_on(incarnation.host):
            if end.incarnation is incarnation and silently:
                end.sever()
            elif end.incarnation is incarnation:
                end.close()


class Endpoint:
    """One end of a connection."""

    other: Endpoint

    def __init__(self, network: Network, incarnation: Incarnation) -> None:
        self.incarnation = incarnation
        self.is_open = True
        self.on_message: Callable[[Any], None] = lambda _: None
        self.on_close: Action = lambda: None
        self._network = network
        self._is_severed = False
        self._last_arrival = 0.0

    def send(self, message: object) -> None:
        if self.is_open:
            self._queue(functools.partial(self.other._receive, message))

    def close(self) -> None:
        """Close in good order: the other end hears of it after all that was sent."""
        if self.is_open:
            self.is_open = False
            self.incarnation.after(0, self.on_close)
            self._queue(self.other._notice_close)

    def sever(self) -> None:
        """Break the connection. What is under way is lost, and each end finds out by itself."""
        random = self.incarnation.clock.random
        for end in (self, self.other):
            end._is_severed = True
            delay = random.choice((0, random.uniform(0, _LONGEST_UNNOTICED_SECONDS)))
            self._network.note_trouble(end.incarnation.host, end.incarnation.clock.now + delay)
            end.incarnation.after(delay, end._notice_close)

    def _queue(self, arrive: Action) -> None:
        if not self._is_severed:
            network = self._network
            leaves = max(
                network.clock.now, network.healed_at(self.incarnation, self.other.incarnation)
            )
            self._last_arrival = max(self._last_arrival, leaves + network.latency())
            self.other.incarnation.at(self._last_arrival, arrive)

    def _receive(self, message: object) -> None:
        if self.is_open and not self._is_severed:
            self.on_message(message)

    def _notice_close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.on_close()
