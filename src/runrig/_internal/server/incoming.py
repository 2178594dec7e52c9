"""A request's body that is handed over as it arrives."""

import asyncio
from collections.abc import Callable

from runrig._internal.base.errors import Refusal

_HIGH_WATER_BYTES = 256 * 2**10


class Incoming:
    """Yields bytes until the body's end, and raises `Refusal` if the client leaves before it."""

    def __init__(self, on_drained: Callable[[], None]) -> None:
        self.ended = False
        self._on_drained = on_drained
        self._buffer = bytearray()
        self._changed = asyncio.Event()
        self._broken = False

    @property
    def is_full(self) -> bool:
        return len(self._buffer) > _HIGH_WATER_BYTES

    def feed(self, data: bytes) -> None:
        self._buffer += data
        self._changed.set()

    def end(self, *, broken: bool = False) -> None:
        if not self.ended:
            self.ended, self._broken = True, broken
            self._changed.set()

    def __aiter__(self) -> "Incoming":
        return self

    async def __anext__(self) -> bytes:
        while not self._buffer:
            if self._broken:
                raise Refusal("The request's body broke off")
            if self.ended:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        data = bytes(self._buffer)
        self._buffer.clear()
        self._on_drained()
        return data
