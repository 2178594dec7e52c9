"""The master's end of the channel to one life of the job queue.

It stores the queue's records, puts its questions to agents, and drives its `QueueSession`.

Commits' outcomes, pings and most replies are small, and are sent at once. All else is pulled from
the session, a few messages in each iteration of the event loop, and only while the socket is not
backed up. So a slow queue holds up nobody else, and one that stops reading is replaced when its
pings go unanswered. What the queue sends is bounded by its own work: one commit at a time, and
calls for the offers and the tasks that it has.
"""

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec

from runrig._internal.auth.acls import Caller
from runrig._internal.base.alarm import Alarm
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.jobs import agent_api
from runrig._internal.master.api import explain, usage
from runrig._internal.master.core.state.agent_registry import AgentState
from runrig._internal.master.replication.leader import ReplicationLeader
from runrig._internal.master.replication.replica import REPLICA_ERRORS
from runrig._internal.master.runtime import Runtime
from runrig._internal.master.transports import tunnel
from runrig._internal.master.transports.queue_session import QUEUE_CALLER, QueueSession
from runrig._internal.queue import channel
from runrig._internal.queue.core.model.messages import AgentAnswer, AgentQuestion, Committed
from runrig._internal.store.interface import StoreError, Writes
from runrig._internal.store.namespace import Namespace
from runrig.wire import master, mesos

# Users' requests that await the queue's answer, by number, each with its sender.
PendingRequests = dict[int, tuple[Caller, asyncio.Future[channel.UserResponse]]]

# For each field of `AgentQuestion`: the agent's endpoint, and the type of its answer.
_AGENT_ENDPOINTS: dict[str, tuple[str, type]] = {
    "start_check": (agent_api.START_CHECK_PATH, bool),
    "resolve_image": (agent_api.RESOLVE_IMAGE_PATH, agent_api.ImageResolution),
    "remove_output": (agent_api.REMOVE_OUTPUT_PATH, agent_api.OutputRemoval),
    "volume": (agent_api.VOLUME_PATH, agent_api.VolumeAccess),
}
_QUESTIONS_AT_ONCE = 32  # Of each kind, so that a slow registry holds up no other question.
_MESSAGES_PER_STEP = 4


class QueueConnection:
    """Serves one queue, from `start` until `close`."""

    def __init__(
        self,
        runtime: Runtime,
        records: Namespace,
        replication: ReplicationLeader | None,
        requests: PendingRequests,
        on_pong: Callable[[], None],
    ) -> None:
        self.channel = channel.Channel[channel.ToMaster, channel.ToQueue](
            channel.ToMaster, self._receive, self._plan_step
        )
        self._runtime, self._records, self._replication = runtime, records, replication
        self._requests, self._on_pong = requests, on_pong
        self._session: QueueSession | None = None
        self._next_step: asyncio.Handle | None = None
        self._alarm = Alarm(self._plan_step)
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots = {kind: asyncio.Semaphore(_QUESTIONS_AT_ONCE) for kind in _AGENT_ENDPOINTS}

    def start(self, start: channel.Start) -> None:
        """Start the queue, which has been sent its records, and begin to tell it of the cluster."""
        self.channel.send(start)
        self.channel.send(channel.Ping())
        self._session = QueueSession(self._runtime.enter(), self._plan_step)
        self._plan_step()

    def post(self, message: channel.ToQueue) -> None:
        """Send a message once the queue knows of the cluster's changes so far."""
        if self._session:
            self._session.post(message)

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            self._runtime.enter()
            session.close()
        self.channel.abort("the master has closed it")
        for pending in (self._next_step, self._alarm, *self._tasks):
            if pending:
                pending.cancel()

    # Driving the session

    def _plan_step(self) -> None:
        if self._next_step is None and self._session:
            self._next_step = asyncio.get_running_loop().call_soon(self._step)

    def _step(self) -> None:
        self._next_step = None
        if (session := self._session) is None:
            return
        if session.has_calls_to_make:
            self._runtime.enter()
            session.make_calls()
        for _ in range(_MESSAGES_PER_STEP):
            if self.channel.is_backed_up:
                return
            if (message := session.poll(time.monotonic())) is None:
                self._alarm.ring_by(session.next_deadline())
                return
            self.channel.send(message)
        self._plan_step()

    # What the queue sends

    def _receive(self, message: channel.ToMaster) -> None:
        match message:
            case channel.SchedulerCallBatch(calls) if self._session:
                self._runtime.enter()
                self._session.call(calls)
            case channel.Commit(writes):
                self._runtime.store_usage()
                self._records.submit(writes, functools.partial(self._committed, writes))
            case channel.UserResponse(number) if number in self._requests:
                if not (future := self._requests.pop(number)[1]).done():
                    future.set_result(message)
            case channel.Authorize(number, request, permissions) if request in self._requests:
                caller = self._requests[request][0]
                refusals = [self._refusal(caller, each) for each in permissions]
                self.channel.send(channel.Authorized(number, refusals))
            case channel.Subscribe(info) if self._session:
                self._runtime.enter()
                self._session.subscribe(info)
            case AgentQuestion():
                self._begin(self._ask_agent(message))
            case channel.Explain():
                self._begin(self._explain(message))
            case channel.ReadUsage(_, request) if request in self._requests:
                self._begin(self._read_usage(message, self._requests[request][0]))
            case channel.Replicate(number):
                self._begin(self._replicate(number))
            case channel.Pong():
                self._on_pong()
            case channel.Log(level, logger, text, fields):
                Logger(logger).log(level, "{}", text, **fields)

    def _begin(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _committed(self, writes: Writes, failure: StoreError | None) -> None:
        if self._replication and not failure:
            self._replication.committed(writes)
        self.channel.send(Committed(str(failure) if failure else None))

    def _refusal(
        self, caller: Caller, permission: channel.Permission
    ) -> tuple[ErrorCode, str] | None:
        try:
            self._runtime.enter().authorize(caller, *permission)
        except Refusal as refusal:
            return refusal.code, str(refusal)
        return None

    async def _replicate(self, number: int) -> None:
        failure = None
        try:
            if self._replication:
                await self._replication.replicate()
        except REPLICA_ERRORS as error:
            failure = str(error)
        self.channel.send(channel.Replicated(number, failure))

    async def _explain(self, message: channel.Explain) -> None:
        call = master.Call.Explain(mesos.FrameworkID(message.framework_id), message.request)
        reasons: Any
        try:
            answer = await explain.explain(self._runtime.enter().view(QUEUE_CALLER), call)
            reasons = answer["reasons"]
        except Refusal:
            reasons = []
        if self._session:
            self._session.hurry_allocations()
        self.post(channel.Explained(message.number, reasons))

    async def _read_usage(self, message: channel.ReadUsage, caller: Caller) -> None:
        view = self._runtime.enter().view(caller)
        try:
            report = await usage.report(view, message.query, message.hidden)
        except Refusal as refusal:
            self.channel.send(channel.UsageRead(message.number, None, (refusal.code, str(refusal))))
        else:
            self.channel.send(channel.UsageRead(message.number, report))

    async def _ask_agent(self, question: AgentQuestion) -> None:
        """Post a question to its agent, over the agent's link, and send the queue the answer."""
        kind = next(kind for kind in _AGENT_ENDPOINTS if getattr(question, kind))
        try:
            async with asyncio.timeout(question.timeout), self._slots[kind]:
                answer = await self._answer_to(question, kind)
        except TimeoutError:
            return  # The queue has given up by itself.
        self.channel.send(answer)

    async def _answer_to(self, question: AgentQuestion, kind: str) -> AgentAnswer:
        number, (path, answer_type) = question.number, _AGENT_ENDPOINTS[kind]
        body = msgspec.json.encode(getattr(question, kind))
        try:
            response = await tunnel.post(self._runtime, question.agent_id, QUEUE_CALLER, path, body)
        except Refusal as refusal:
            # The queue asks an absent agent again only once it connects. So one that has merely
            # hung up on this request must not count as absent.
            cluster = self._runtime.enter().view(QUEUE_CALLER).cluster
            is_connected = cluster.agent_state(question.agent_id) is AgentState.CONNECTED
            is_unreached = refusal.code in (ErrorCode.UNAVAILABLE, ErrorCode.NOT_FOUND)
            is_absent = is_unreached and not is_connected
            return AgentAnswer(
                number, failure="disconnected" if is_absent else "failed", cause=str(refusal)
            )
        if response.status != 200:
            cause = response.body.decode(errors="replace").strip()
            return AgentAnswer(
                number, failure="forbidden" if response.status == 403 else "failed", cause=cause
            )
        try:
            answer: Any = msgspec.json.decode(response.body, type=answer_type)
        except ValueError as error:
            return AgentAnswer(number, failure="failed", cause=str(error))
        return AgentAnswer(number, **{kind: answer})
