"""The operator API."""

import asyncio
from collections.abc import Awaitable, Generator, Iterator

from runrig._internal.auth.acls import Caller
from runrig._internal.base.errors import ErrorCode, Refusal, required
from runrig._internal.master.api import explain, permissions, reads
from runrig._internal.master.authorized_view import AuthorizedCluster
from runrig._internal.master.core import operator_calls
from runrig._internal.master.core.frameworks import HEARTBEAT_SECONDS
from runrig._internal.master.runtime import Runtime, Subscriber
from runrig._internal.server import common
from runrig._internal.server.calls import answer_type, event_chunk, read_call
from runrig._internal.server.documents import v1_reply, v1_slices
from runrig._internal.server.messages import ACCEPTED, OK, Reply, Request, Streaming
from runrig._internal.server.streams import Stream
from runrig.wire.codec import MediaType
from runrig.wire.master import Call, Event, Response


class OperatorApi:
    def __init__(self, runtime: Runtime, shared: common.CommonEndpoints) -> None:
        self._runtime = runtime
        self._shared = shared
        # A change is checked against the state that it will be applied to.
        self._registry_turn = asyncio.Lock()

    def __call__(self, request: Request) -> Reply | Awaitable[Reply]:
        call, media_type = read_call(request, Call), answer_type(request)
        if call.type is None or call.type == "UNKNOWN":
            raise Refusal(
                "The call needs a known type",
                ErrorCode.UNSUPPORTED if call.type else ErrorCode.INVALID,
            )
        caller = request.caller
        if call.type in common.CALLS:
            return self._shared.answer(caller, call, media_type)
        if call.type == "SUBSCRIBE":
            return Streaming(lambda stream: self._watch(caller, stream, media_type), media_type)
        if read := reads.BY_CALL.get(call.type):
            document = {"type": call.type, call.type.lower(): read(self._sight(caller))}
            return v1_reply(Response, document, media_type)
        if call.type == "EXPLAIN":
            return self._explain(caller, required(call.explain, "explain"), media_type)
        return self.change(caller, call)

    def _sight(self, caller: Caller) -> AuthorizedCluster:
        return AuthorizedCluster(self._runtime.enter(), caller)

    async def _explain(self, caller: Caller, call: Call.Explain, media_type: MediaType) -> Reply:
        answer = await explain.explain(self._sight(caller), call)
        return v1_reply(Response, {"type": "EXPLAIN", "explain": answer}, media_type)

    async def change(self, caller: Caller, call: Call) -> Reply:
        permissions.check_change(self._runtime.enter(), caller, call)
        if call.type in operator_calls.ON_AN_AGENT:
            await self._runtime.outcome(
                lambda cluster, answer: operator_calls.change_agent(cluster, call, answer)
            )
            return ACCEPTED
        async with self._registry_turn:
            await self._runtime.outcome(
                lambda cluster, answer: operator_calls.change_registry(cluster, call, answer)
            )
        return OK

    def _watch(self, caller: Caller, stream: Stream, media_type: MediaType) -> None:
        runtime, watcher = self._runtime, Subscriber(stream, media_type)
        watcher.caller = caller
        cluster = runtime.enter()
        runtime.flush()  # Earlier events are in the snapshot already.
        subscribed = {
            "get_state": reads.state(self._sight(caller)),
            "heartbeat_interval_seconds": HEARTBEAT_SECONDS,
        }
        slices = v1_slices(Event, {"type": "SUBSCRIBED", "subscribed": subscribed}, media_type)
        stream.send_lazily(_as_one_record(slices))
        stream.send(heartbeat := event_chunk(Event(type="HEARTBEAT"), media_type))
        watcher.beat(heartbeat)
        runtime.watchers[watcher] = None
        cluster.watched = True

        def closed() -> None:
            watcher.stop_beating()
            runtime.watchers.pop(watcher, None)
            cluster.watched = bool(runtime.watchers)

        stream.on_close = closed
        if len(runtime.watchers) > cluster.config.max_operator_event_stream_subscribers:
            oldest = next(iter(runtime.watchers))
            del runtime.watchers[oldest]
            oldest.stream.end()


def _as_one_record(slices: Iterator[bytes]) -> Generator[bytes, None, None]:
    """One chunk with one record, whose length is known only once all of it is encoded."""
    parts = []
    for part in slices:
        parts.append(part)
        yield b""
    size = sum(map(len, parts))
    header = b"%d\n" % size
    yield b"%x\r\n%b" % (len(header) + size, header)
    parts.reverse()
    while parts:
        yield parts.pop()
    yield b"\r\n"
