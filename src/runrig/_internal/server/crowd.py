"""What all of a server's connections together may hold: descriptors, memory and time."""

import asyncio
import itertools
import resource
import time
from typing import Protocol

from runrig._internal.base.errors import ErrorCode, Refusal

MAX_CONNECTIONS = 100_000
MAX_HANDSHAKES = 4096
MAX_BUFFERED_BYTES = 256 * 2**20
PATIENCE_SECONDS = 60.0  # For the whole of a request, plus a second for each `SLOWEST_RATE`.
SLOWEST_RATE = 16 * 2**10


class Member(Protocol):
    transport: asyncio.Transport

    @property
    def is_busy(self) -> bool: ...

    def refuse(self, refusal: Refusal) -> None: ...


class Crowd:
    """An idle connection stays until its place is needed, because some clients never retry."""

    def __init__(self) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.most_connections = min(MAX_CONNECTIONS, descriptors * 5 // 8)
        self.most_handshakes = min(MAX_HANDSHAKES, descriptors // 8)
        # All of these have the oldest first.
        self.members: dict[Member, None] = {}
        self.strangers: dict[Member, None] = {}  # No request of theirs has been let in yet.
        self._unfinished: dict[Member, tuple[float, int]] = {}  # Since when, and the bytes held.
        self._buffered = 0
        self._sweep: asyncio.TimerHandle | None = None

    def join(self, member: Member) -> None:
        if len(self.members) >= self.most_connections:
            idle = (other for other in self.members if not other.is_busy)
            victim = next(itertools.chain(self.strangers, idle), member)
            self.leave(victim)
            victim.transport.abort()
            if victim is member:
                return
        self.members[member] = self.strangers[member] = None

    def leave(self, member: Member) -> None:
        self.members.pop(member, None)
        self.strangers.pop(member, None)
        self.release(member)

    def hold(self, member: Member, size: int) -> None:
        """`member` has so many bytes of a request whose end has not come."""
        since, before = self._unfinished.get(member) or (time.monotonic(), 0)
        self._unfinished[member] = (since, size)
        self._buffered += size - before
        if self._buffered > MAX_BUFFERED_BYTES:
            self._make_room()
        if self._sweep is None:
            self._sweep_later()

    def release(self, member: Member) -> None:
        if held := self._unfinished.pop(member, None):
            self._buffered -= held[1]

    def close(self) -> None:
        if self._sweep:
            self._sweep.cancel()
        for member in list(self.members):
            member.transport.close()

    def _make_room(self) -> None:
        """Down to well below the limit, so that the sorting is rare."""
        for member in sorted(self._unfinished, key=lambda member: member not in self.strangers):
            if self._buffered <= MAX_BUFFERED_BYTES * 7 // 8:
                return
            member.refuse(
                Refusal("Too many large requests are under way; try again", ErrorCode.UNAVAILABLE)
            )

    def _sweep_later(self) -> None:
        self._sweep = asyncio.get_running_loop().call_later(PATIENCE_SECONDS / 4, self._end_slow)

    def _end_slow(self) -> None:
        self._sweep, now = None, time.monotonic()
        for member, (since, size) in list(self._unfinished.items()):
            if now - since > PATIENCE_SECONDS + size / SLOWEST_RATE and not member.is_busy:
                member.refuse(Refusal("The request took too long to arrive", ErrorCode.TOO_SLOW))
        if self._unfinished:
            self._sweep_later()
