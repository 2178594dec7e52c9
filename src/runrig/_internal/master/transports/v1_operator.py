"""Mesos's v1 operator API: reads, changes, and the stream of operator events."""

import asyncio
from collections.abc import Awaitable, Generator, Iterator, Sequence

from runrig._internal.auth.acls import Caller
from runrig._internal.base.errors import ErrorCode, Refusal, required
from runrig._internal.master.api import explain, reads
from runrig._internal.master.core.effects import AGENT_OPERATIONS, HEARTBEAT_SECONDS
from runrig._internal.master.core.views import AuthorizedCluster
from runrig._internal.master.runtime import Runtime
from runrig._internal.master.transports import member_names
from runrig._internal.master.transports.event_stream import EventStream
from runrig._internal.net.http_server.guard import Guard
from runrig._internal.net.http_server.messages import ACCEPTED, OK, HttpRequest, Reply, Streaming
from runrig._internal.net.http_server.streams import Stream
from runrig._internal.server.api import common
from runrig._internal.server.api.calls import answer_type, event_chunk, read_call
from runrig._internal.server.api.documents import v1_reply, v1_slices
from runrig.wire.codec import MediaType
from runrig.wire.master import Call, Event, Response


class OperatorApi:
    """The handler of /api/v1. `api.reads` answers what reads, and the core what changes."""

    def __init__(self, runtime: Runtime, shared: common.CommonEndpoints, guard: Guard) -> None:
        self._guard = guard
        self._runtime = runtime
        self._shared = shared
        self._encoder = _SharedEncoder()

    def __call__(self, request: HttpRequest) -> Reply | Awaitable[Reply]:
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
            document = {"type": call.type, call.type.lower(): read(self._view(caller))}
            return v1_reply(Response, document, media_type)
        if call.type == "EXPLAIN":
            return self._explain(caller, required(call.explain, "explain"), media_type)
        return self.change(caller, call)

    def _view(self, caller: Caller) -> AuthorizedCluster:
        return self._runtime.enter().view(caller)

    async def _explain(self, caller: Caller, call: Call.Explain, media_type: MediaType) -> Reply:
        answer = await explain.explain(self._view(caller), call)
        return v1_reply(Response, {"type": "EXPLAIN", "explain": answer}, media_type)

    def change(self, caller: Caller, call: Call) -> Reply | Awaitable[Reply]:
        """Make a call that changes something, and reply once it has taken effect."""
        update = call.update_roles or call.update_quota
        if update and not update.force and caller.is_operator:  # The core refuses anyone else.
            quotas = self._view(caller).cluster.ledger.roles.quotas
            if members := member_names.new_members(update.quota_configs, quotas):
                return self._change_members(caller, call, members)
        return self._call_core(caller, call)

    async def _change_members(self, caller: Caller, call: Call, members: list[str]) -> Reply:
        await asyncio.to_thread(member_names.check_known, members, self._guard.principals())
        reply = self._call_core(caller, call)
        return await reply if isinstance(reply, Awaitable) else reply

    def _call_core(self, caller: Caller, call: Call) -> Reply | Awaitable[Reply]:
        return self._runtime.call(
            lambda core, answer: core.operator_call(caller, call, answer),
            ACCEPTED if call.type in AGENT_OPERATIONS else OK,
        )

    def _watch(self, caller: Caller, stream: Stream, media_type: MediaType) -> None:
        """Send a snapshot of the state, and then the events that follow it."""
        session = _HttpOperatorSession(stream, media_type, self._encoder)
        subscribed = {
            "get_state": reads.state(self._view(caller)),
            "heartbeat_interval_seconds": HEARTBEAT_SECONDS,
        }
        slices = v1_slices(Event, {"type": "SUBSCRIBED", "subscribed": subscribed}, media_type)
        stream.send_lazily(_as_one_record(slices))
        stream.send(heartbeat := event_chunk(Event(type="HEARTBEAT"), media_type))
        session.start_heartbeats(heartbeat)

        def closed() -> None:
            session.stop_heartbeats()
            self._runtime.enter().unwatch(session)

        stream.on_close = closed
        self._runtime.enter().watch(session, caller)


class _SharedEncoder:
    """Encodes a list of events once for each media type, however many sessions in a row send it."""

    def __init__(self) -> None:
        self._events: Sequence[Event] = ()
        self._encoded: dict[MediaType, bytes] = {}

    def encode(self, events: Sequence[Event], media_type: MediaType) -> bytes:
        if events is not self._events:
            self._events, self._encoded = events, {}
        if media_type not in self._encoded:
            self._encoded[media_type] = b"".join([event_chunk(e, media_type) for e in events])
        return self._encoded[media_type]


class _HttpOperatorSession(EventStream):
    """An `OperatorSession` on a streamed HTTP response."""

    def __init__(self, stream: Stream, media_type: MediaType, encoder: _SharedEncoder) -> None:
        super().__init__(stream, media_type)
        self._encoder = encoder

    def send(self, events: Sequence[Event]) -> None:
        self.stream.send(self._encoder.encode(events, self.media_type))


def _as_one_record(slices: Iterator[bytes]) -> Generator[bytes, None, None]:
    """Yield the slices as one chunk with one record, whose length is known only at the end."""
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
