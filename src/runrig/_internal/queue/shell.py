"""Runs the core on the event loop: gives it the time, and carries out its effects."""

import asyncio
import contextlib
import functools
import secrets
import time
import urllib.parse
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from runrig._internal.auth.login import find, parse_credential
from runrig._internal.base.alarm import Alarm
from runrig._internal.base.errors import ErrorCode, Refusal, StartupError
from runrig._internal.net.discovery.masters import Masters
from runrig._internal.queue import channel
from runrig._internal.queue.core import recovery, ticks
from runrig._internal.queue.core.execution import image_digests
from runrig._internal.queue.core.model.history_rows import REMOVED, HistoryRow
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.state import QueueSettings, QueueState
from runrig._internal.queue.history_store import HistoryError, HistoryStore
from runrig._internal.queue.inquirer import Inquirer
from runrig._internal.queue.remover import Remover
from runrig._internal.queue.resolver import Resolver
from runrig._internal.queue.subscription import PATIENCE_SECONDS, Subscription
from runrig.client import ClientError, Operator

_AGENT_SECONDS = 60.0


class QueueShell:
    def __init__(
        self,
        start: channel.Start,
        records: Mapping[str, bytes],
        commit: Callable[[channel.Commit], None],
        replicate: Callable[[], Awaitable[str | None]],
    ) -> None:
        """`replicate` returns once the standbys have this master's files, or with why not."""
        self.replicate = replicate
        self._loop = asyncio.get_running_loop()
        self._epoch = time.time() - time.monotonic()  # Setting the clock must move no deadline.
        self._master, self._credential = start.master, parse_credential(start.credential)
        self._commit = commit
        self.operator = Operator(
            start.master, credential=self._credential, timeout=PATIENCE_SECONDS
        )
        self._subscription: Subscription | None = None
        self._turn: asyncio.Handle | None = None
        self._alarm = Alarm(self.enter, slack=0.002)
        self._closed = False
        self._refreshing: asyncio.Task[None] | None = None
        self._waiters: dict[Job, dict[asyncio.Event, Callable[[], bool]]] = {}
        self._writing: asyncio.Task[None] | None = None
        path = Path(start.history_path) if start.history_path else None
        settings = QueueSettings(
            secrets.randbits(32) | 1,
            self._credential.principal,
            lease_seconds=start.lease_seconds,
        )
        try:
            self._reader = HistoryStore(path)
            # A thread writes through a connection of its own, so that reads never wait for it.
            self._writer = HistoryStore(path) if path else self._reader
        except HistoryError as error:
            raise StartupError(str(error)) from None
        now = self._epoch + time.monotonic()
        self._queue = recovery.recover(settings, records, now, self._reader)
        self._resolver = Resolver(self.enter, self._post_to_agent)
        self._inquirer = Inquirer(self.enter, self._post_to_agent)
        self.remover = Remover(self.enter, self._order_deletion)
        self._removing = self._loop.create_task(self.remover.run())
        self._removing.add_done_callback(_raise_failure)
        self.enter()

    def enter(self) -> QueueState:
        """The core, ready for an event or a read."""
        self._queue.now = self._epoch + time.monotonic()
        if self._turn is None and not self._closed:
            self._turn = self._loop.call_soon(self._tick)
        return self._queue

    def close(self) -> None:
        self._closed = True
        for handle in (self._turn, self._alarm, self._refreshing, self._writing, self._removing):
            if handle:
                handle.cancel()
        if self._subscription:
            self._subscription.close()
        self._resolver.close()
        self._inquirer.close()
        self.operator.close()

    async def take_inventory(self, *, agents_older_than: float = 0) -> None:
        """The roles' limits are few, and are always asked for."""
        stale = self.enter().now - self._queue.inventory.taken_at >= agents_older_than

        ask, operator = functools.partial(self._loop.run_in_executor, None), self.operator
        try:
            agents = await ask(operator.agents) if stale else None
            lost = await ask(operator.lost_agents) if stale else ()
            roles = await ask(operator.accounts)
        except ClientError as error:
            raise Refusal(
                f"the queue cannot ask the master about its agents: {error}", ErrorCode.UNAVAILABLE
            ) from None
        if agents is not None:
            ticks.lost_agents_listed(self.enter(), lost)
        ticks.inventory_taken(self.enter(), agents, roles.values())

    async def until(self, job: Job, condition: Callable[[], bool], seconds: float) -> None:
        """Wait for a change to the job to be stored that makes this true."""
        if condition() or not seconds:
            return
        waiters, met = self._waiters.setdefault(job, {}), asyncio.Event()
        waiters[met] = condition
        timeout = self._loop.call_later(seconds, met.set)
        try:
            await met.wait()
        finally:
            timeout.cancel()
            del waiters[met]
            if not waiters:
                del self._waiters[job]

    def _tick(self) -> None:
        queue = self.enter()
        self._turn = None
        effects = ticks.tick(queue)
        if effects.writes:
            self._commit(channel.Commit(effects.writes))
        if effects.history_rows:
            self._writing = self._loop.create_task(self._write_history(effects.history_rows))
            self._writing.add_done_callback(_raise_failure)
        if effects.subscribe:
            if self._subscription:
                self._subscription.close()
            self._subscription = Subscription(
                effects.subscribe, self._master, self._credential, self.enter
            )
        if effects.calls and self._subscription:
            self._subscription.send(effects.calls)
        if effects.take_inventory and (self._refreshing is None or self._refreshing.done()):
            self._refreshing = self._loop.create_task(self._refresh())
        for job in effects.changed:
            for met, condition in self._waiters.get(job, {}).items():
                if condition():
                    met.set()
        for inquiry in effects.inquiries:
            self._inquirer.ask(inquiry).add_done_callback(_raise_failure)
        for question in image_digests.questions(queue):
            self._resolver.ask(question).add_done_callback(_raise_failure)
        self._set_alarm(ticks.next_deadline(queue))

    async def _write_history(self, rows: list[HistoryRow]) -> None:
        try:
            if self._writer is self._reader:
                self._writer.write(rows)
            else:
                await asyncio.to_thread(self._writer.write, rows)
            failure = await self.replicate()
        except HistoryError as error:
            failure = str(error)
        ticks.history_written(self.enter(), failure)
        if any(row.kind == REMOVED for row in rows):
            self.remover.wake()

    def _order_deletion(self, agent_id: str, body: bytes) -> bytes:
        status, answer = self._post_to_agent(agent_id, "/internal/outputs/remove", body)
        if status != 200:
            raise ClientError(answer.decode(errors="replace"))
        return answer

    def _post_to_agent(self, agent_id: str, route: str, body: bytes) -> tuple[int, bytes]:
        masters = Masters(self._master, functools.partial(find, credential=self._credential))
        assert masters.only
        try:
            connection = masters.connect(masters.only, _AGENT_SECONDS)
        except OSError as error:
            raise ClientError(f"cannot connect to {masters}: {error}") from None
        with contextlib.closing(connection):
            path = f"/agents/{urllib.parse.quote(agent_id, safe='')}{route}"
            connection.send(
                "POST", path, {"Content-Type": "application/json"}, _AGENT_SECONDS, body
            )
            return connection.read_head().status, b"".join(connection.read_body())

    async def _refresh(self) -> None:
        with contextlib.suppress(Refusal):  # The core asks again.
            await self.take_inventory()

    def _set_alarm(self, due: float) -> None:
        if due <= self._queue.now:
            self.enter()
        else:
            self._alarm.ring_by(due - self._epoch)


def _raise_failure(task: asyncio.Task[Any]) -> None:
    """To the loop's handler, so that the queue does not go on without that task."""
    if not task.cancelled():
        task.result()
