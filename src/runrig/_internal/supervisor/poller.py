"""The supervisor's way of waiting on descriptors, since asyncio is too large to fork."""

from __future__ import annotations

import select

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class Poller:
    """Calls a handler for each descriptor that is ready."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], object]] = {}

    def watch(
        self, descriptor: int, handler: Callable[[], object], events: int = select.POLLIN
    ) -> None:
        """Begin to watch a descriptor, or change its handler and events."""
        self._handlers[descriptor] = handler
        self._poll.register(descriptor, events)

    def unwatch(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def run_once(self, seconds: float | None) -> None:
        """Wait for up to `seconds`, or without a limit, and call the handlers that are due."""
        ready = self._poll.poll(None if seconds is None else 1000 * seconds)
        for descriptor, handler in [(number, self._handlers[number]) for number, _ in ready]:
            if self._handlers.get(descriptor) is handler:  # Its number may have been reused.
                handler()
