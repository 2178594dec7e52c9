"""Telling agents to delete the output of removed jobs, again and again until they have."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NoReturn

import msgspec

from runrig._internal.queue.core import ticks
from runrig._internal.queue.core.model.history_rows import HistoryRow
from runrig._internal.queue.core.model.state import QueueState
from runrig.client import ClientError

Post = Callable[[str, bytes], bytes]  # Takes an agent's id and a body. It blocks.

_ORDERS_AT_ONCE = 1000
_AGENTS_AT_ONCE = 4
_PAUSE_SECONDS = 2.0
_PAUSE_SECONDS_PER_AGENT = 0.02  # So that many absent agents cost the master little.
_LONGEST_WAIT_SECONDS = 10.0


class _Answer(msgspec.Struct):
    pending: list[str]


class Remover:
    def __init__(self, enter: Callable[[], QueueState], post: Post) -> None:
        self._enter, self._post = enter, post
        self._has_news = asyncio.Event()
        self._round_began_at = 0.0  # Of the last round that has ended.
        self._limit = asyncio.Semaphore(_AGENTS_AT_ONCE)

    def wake(self) -> None:
        self._has_news.set()

    async def catch_up(self) -> None:
        """Wait a while for the agents that are there to delete what has been removed so far."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                while self._enter().removed:
                    await asyncio.sleep(0.01)
                since = time.monotonic()
                self.wake()
                while self._round_began_at < since:
                    await asyncio.sleep(0.01)

    async def run(self) -> NoReturn:
        while True:
            self._has_news.clear()
            began_at, agents = time.monotonic(), self._enter().history.agents_with_orders()
            await asyncio.gather(*map(self._tell, agents))
            self._round_began_at = began_at
            # Orders also come from other masters' histories, so it never waits for good.
            pause = _PAUSE_SECONDS + _PAUSE_SECONDS_PER_AGENT * len(agents)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause if agents else 10 * pause):
                    await self._has_news.wait()

    async def _tell(self, agent_id: str) -> None:
        async with self._limit:
            rows = self._enter().history.orders(agent_id, _ORDERS_AT_ONCE)
            orders: dict[HistoryRow, dict[str, object]] = {
                row: msgspec.msgpack.decode(row.value) for row in rows if row.value
            }
            body = msgspec.json.encode({"jobs": list(orders.values())})
            try:
                answer = await asyncio.to_thread(self._post, agent_id, body)
                pending = set(msgspec.json.decode(answer, type=_Answer).pending)
            except (ClientError, ValueError):  # It is away, or has not been upgraded yet.
                return
        done = [row for row, order in orders.items() if order["key"] not in pending]
        ticks.output_deleted(self._enter(), done)
