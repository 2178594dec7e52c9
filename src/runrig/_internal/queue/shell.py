"""Runs the queue's core on the event loop: gives it the time, and carries out its effects.

Whatever enters the core is followed by one tick, in the next iteration of the loop, so that all
that arrived together is decided together.
"""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from runrig._internal.base.alarm import Alarm
from runrig._internal.base.errors import ErrorCode, Refusal, StartupError
from runrig._internal.base.group_watch import GroupWatch
from runrig._internal.jobs import api
from runrig._internal.jobs.usage_query import UsageQuery
from runrig._internal.queue import channel
from runrig._internal.queue.core.job_queue import JobQueue
from runrig._internal.queue.core.model.history_rows import HistoryRow
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.messages import GroupsFound, HistoryWritten, QueueEvent
from runrig._internal.queue.core.model.state import QueueSettings, QueueState
from runrig._internal.queue.history_store import HistoryError, HistoryStore
from runrig._internal.queue.receivers import Receivers
from runrig.wire import mesos
from runrig.wire.master import Response
from runrig.wire.scheduler import Call

# Nothing waits for most acknowledgements, so they share a call, after a waiter has had its answer.
_ACKNOWLEDGE_AFTER_SECONDS = 0.01
_ACKNOWLEDGEMENTS_PER_CALL = 1000
_ALARM_SLACK_SECONDS = 0.002
_Result = TypeVar("_Result")


class MasterClient:
    """Sends the queue's messages to the master, and pairs replies with what they answer."""

    def __init__(self, send: Callable[[channel.ToMaster], None]) -> None:
        self.send = send
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[Any]] = {}

    async def authorize(
        self, request: channel.UserRequest, permissions: list[channel.Permission]
    ) -> list[tuple[ErrorCode, str] | None]:
        """Return, for each permission, why the request's sender lacks it, or None."""
        message = channel.Authorize(next(self._numbers), request.number, permissions)
        reply: channel.Authorized = await self._reply_to(message)
        return reply.refusals

    async def replicate(self) -> str | None:
        """Wait until the standbys have this master's files. Return why not, if they cannot."""
        reply: channel.Replicated = await self._reply_to(channel.Replicate(next(self._numbers)))
        return reply.failure

    async def explain(
        self, framework_id: str, request: mesos.Request
    ) -> list[Response.Explain.Reason]:
        """Return why the request gets no offer. What is allocated is brought up to date first."""
        message = channel.Explain(next(self._numbers), framework_id, request)
        reply: channel.Explained = await self._reply_to(message)
        return reply.reasons

    async def usage(self, request: channel.UserRequest, query: UsageQuery) -> api.Usage:
        """Return the master's report of usage, or raise its `Refusal`."""
        message = channel.ReadUsage(next(self._numbers), request.number, query, request.hidden)
        reply: channel.UsageRead = await self._reply_to(message)
        if reply.refusal:
            raise Refusal(reply.refusal[1], reply.refusal[0])
        assert reply.report
        return reply.report

    def on_reply(self, reply: channel.Reply) -> None:
        if not (future := self._awaited.pop(reply.number)).done():
            future.set_result(reply)

    def _reply_to(
        self, message: channel.Authorize | channel.Replicate | channel.Explain | channel.ReadUsage
    ) -> asyncio.Future[Any]:
        future = self._awaited[message.number] = asyncio.get_running_loop().create_future()
        self.send(message)
        return future


class QueueShell:
    """The core, with a clock, the history's file and the master."""

    def __init__(
        self, start: channel.Start, records: Mapping[str, bytes], master: MasterClient
    ) -> None:
        """Raise StartupError if the records or the history cannot be read."""
        self._master = master
        self._loop = asyncio.get_running_loop()
        self._epoch = time.time() - time.monotonic()  # Setting the clock must move no deadline.
        self._next_tick: asyncio.Handle | None = None
        self._alarm = Alarm(self._plan_tick, _ALARM_SLACK_SECONDS)
        self._is_closed = False
        self._waiters: dict[Job, dict[asyncio.Event, Callable[[], bool]]] = {}
        self._acknowledgements: list[Call.Acknowledge] = []
        self._writing: asyncio.Task[None] | None = None
        path = Path(start.history_path) if start.history_path else None
        try:
            self._reader = HistoryStore(path)
            # A thread writes through a connection of its own, so that reads never wait for it.
            self._writer = HistoryStore(path) if path else self._reader
        except HistoryError as error:
            raise StartupError(str(error)) from None
        self._receivers = Receivers(start.notify, self.handle)
        seed = secrets.randbits(32) | 1
        settings = QueueSettings(
            seed,
            start.principal,
            lease_seconds=start.lease_seconds,
            task_key=start.task_key,
            receivers=self._receivers.names,
            cluster=start.notify.cluster,
        )
        self._core = JobQueue(settings, records, self._now(), self._reader)
        self._group_watch = GroupWatch(
            lambda: {job.spec.user for job in self._core.state.unfinished.values()},
            lambda found: self.handle(GroupsFound(found)),
        )
        self._plan_tick()

    def close(self) -> None:
        self._is_closed = True
        self._group_watch.close()
        self._receivers.close()
        for pending in (self._next_tick, self._alarm, self._writing):
            if pending:
                pending.cancel()

    def handle(self, event: QueueEvent) -> None:
        self._plan_tick()
        self._core.handle(event, self._now())
        self._group_watch.follow(self._core.state.role_rules.membership.groups)

    async def look_up_groups(self, user: str) -> None:
        """Tell the core which groups the user is in now, if any role has a group as a member."""
        await self._group_watch.look_up([user])

    def state(self) -> QueueState:
        """Return the core's state, to read it or to store records through its journal."""
        self._plan_tick()
        return self._core.state_at(self._now())

    async def call(
        self, begin: Callable[[JobQueue, Callable[[_Result | Refusal], None], float], None]
    ) -> _Result:
        """Call `begin(core, answer, now)`, and return or raise what the core answers."""
        future: asyncio.Future[_Result | Refusal] = self._loop.create_future()

        def answer(result: _Result | Refusal) -> None:
            if not future.done():
                future.set_result(result)

        self._plan_tick()
        begin(self._core, answer, self._now())
        if isinstance(result := await future, Refusal):
            raise result
        return result

    async def until(self, job: Job, condition: Callable[[], bool], seconds: float) -> None:
        """Wait, for at most `seconds`, until a stored change to the job makes `condition` true."""
        if condition() or not seconds:
            return
        waiters, met = self._waiters.setdefault(job, {}), asyncio.Event()
        waiters[met] = condition
        try:
            await _wait(met, seconds)
        finally:
            del waiters[met]
            if not waiters:
                del self._waiters[job]

    async def until_deleted(self, seconds: float) -> None:
        """Wait, for at most `seconds`, until agents have been asked to delete removed output."""
        asked = asyncio.Event()
        self._plan_tick()
        self._core.after_deletion(asked.set, self._now())
        await _wait(asked, seconds)

    def _now(self) -> float:
        return self._epoch + time.monotonic()

    def _plan_tick(self) -> None:
        if self._next_tick is None and not self._is_closed:
            self._next_tick = self._loop.call_soon(self._tick)

    def _tick(self) -> None:
        self._next_tick, now = None, self._now()
        effects = self._core.tick(now)
        if effects.subscribe:
            self._acknowledgements.clear()  # Their statuses will come again.
            self._master.send(channel.Subscribe(effects.subscribe))
        if effects.calls:
            self._send_calls(effects.calls)
        if effects.writes:
            self._master.send(channel.Commit(effects.writes))
        for question in effects.questions:
            self._master.send(question)
        for delivery in effects.deliveries:
            self._receivers.send(delivery)
        if effects.history_rows:
            self._writing = self._loop.create_task(self._write_history(effects.history_rows))
            self._writing.add_done_callback(_raise_failure)
        for job in effects.changed:
            for met, condition in self._waiters.get(job, {}).items():
                if condition():
                    met.set()
        if (due := self._core.next_deadline()) <= now:
            self._plan_tick()
        else:
            self._alarm.ring_by(due - self._epoch)

    def _send_calls(self, calls: list[Call]) -> None:
        """Send all but the acknowledgements now. No other call depends on those."""
        if urgent := [call for call in calls if not call.acknowledge]:
            self._master.send(channel.SchedulerCallBatch(urgent))
        if acknowledgements := [call.acknowledge for call in calls if call.acknowledge]:
            if not self._acknowledgements:
                self._loop.call_later(_ACKNOWLEDGE_AFTER_SECONDS, self._send_acknowledgements)
            self._acknowledgements += acknowledgements

    def _send_acknowledgements(self) -> None:
        waiting, self._acknowledgements = self._acknowledgements, []
        for start in range(0, len(waiting), _ACKNOWLEDGEMENTS_PER_CALL):
            first, *others = waiting[start : start + _ACKNOWLEDGEMENTS_PER_CALL]
            call = Call(type="ACKNOWLEDGE", acknowledge=replace(first, others=tuple(others)))
            self._master.send(channel.SchedulerCallBatch([call]))

    async def _write_history(self, rows: list[HistoryRow]) -> None:
        """Write rows, and have the standbys copy them, before the core may rely on them."""
        try:
            if self._writer is self._reader:
                self._writer.write(rows)
            else:
                await asyncio.to_thread(self._writer.write, rows)
            failure = await self._master.replicate()
        except HistoryError as error:
            failure = str(error)
        self.handle(HistoryWritten(failure))


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def _raise_failure(task: asyncio.Task[Any]) -> None:
    """Pass a task's exception to the loop's handler, so that the queue stops with it."""
    if not task.cancelled():
        task.result()
