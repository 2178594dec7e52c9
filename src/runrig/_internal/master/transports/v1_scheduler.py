"""Mesos's v1 scheduler API: calls by POST, and events on the response to SUBSCRIBE."""

import uuid
from collections.abc import Awaitable, Iterator, Sequence

from runrig._internal.base.errors import Refusal
from runrig._internal.master.core.effects import Answer, Batch, WrongSession
from runrig._internal.master.core.master import Master
from runrig._internal.master.core.state.records import owner_of
from runrig._internal.master.runtime import Runtime
from runrig._internal.master.transports.event_stream import EventStream
from runrig._internal.net.http_server.messages import ACCEPTED, OK, HttpRequest, Reply, Streaming
from runrig._internal.net.http_server.streams import Stream
from runrig._internal.server.api.calls import answer_type, event_chunk, read_call
from runrig.wire.scheduler import Call, Event

_EVENTS_PER_SLICE = 200
_TYPICAL_EVENT_BYTES = 400
_ANSWERED_WITH_OK = frozenset({"UNSUPPRESS", "CLEAR_FILTER", "UPDATE_FRAMEWORK"})


class HttpSchedulerSession(EventStream):
    """A `SchedulerSession` on a streamed HTTP response."""

    def send(self, events: Sequence[Event | Batch]) -> None:
        """Write the events at once, but a large batch only as fast as it is read."""
        chunks: list[bytes] = []
        for event in events:
            if not isinstance(event, Batch):
                chunks.append(event_chunk(event, self.media_type))
            elif len(event.items) <= _EVENTS_PER_SLICE:
                chunks += self._slices(event)
            else:
                self.stream.send(b"".join(chunks))
                chunks.clear()
                self.stream.send_lazily(
                    self._slices(event), len(event.items) * _TYPICAL_EVENT_BYTES
                )
        self.stream.send(b"".join(chunks))

    def _slices(self, batch: Batch) -> Iterator[bytes]:
        for start in range(0, len(batch.items), _EVENTS_PER_SLICE):
            events = map(batch.render, batch.items[start : start + _EVENTS_PER_SLICE])
            yield b"".join([event_chunk(event, self.media_type) for event in events])


class SchedulerApi:
    """The handler of /api/v1/scheduler. A call names its session in `Mesos-Stream-Id`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._sessions: dict[str, HttpSchedulerSession] = {}  # By stream id.

    def __call__(self, request: HttpRequest) -> Reply | Awaitable[Reply]:
        call = read_call(request, Call)
        if self._runtime.group_watch.groups and (body := call.subscribe or call.update_framework):
            owner = owner_of(body.framework_info, request.caller.principal)
            return self._answer_after_look_up(request, call, owner)
        return self._answer(request, call)

    async def _answer_after_look_up(self, request: HttpRequest, call: Call, owner: str) -> Reply:
        """Answer a call that takes roles, by the groups that the owner is in now."""
        await self._runtime.group_watch.look_up([owner])
        reply = self._answer(request, call)
        return await reply if isinstance(reply, Awaitable) else reply

    def _answer(self, request: HttpRequest, call: Call) -> Reply | Awaitable[Reply]:
        if call.type == "SUBSCRIBE":
            return self._subscribe(request, call)
        session = self._sessions.get(request.headers.get(b"mesos-stream-id", b"").decode("latin-1"))

        def start(core: Master, answer: Answer) -> None:
            core.scheduler_call(
                session, request.caller, call, lambda why: answer(_in_http_terms(why))
            )

        return self._runtime.call(start, OK if call.type in _ANSWERED_WITH_OK else ACCEPTED)

    def _subscribe(self, request: HttpRequest, call: Call) -> Reply:
        runtime = self._runtime
        runtime.enter().check_subscribe(request.caller, call)  # While a status can still tell.
        if b"mesos-stream-id" in request.headers:
            raise Refusal("SUBSCRIBE must not have the header Mesos-Stream-Id")
        media_type, stream_id = answer_type(request), str(uuid.uuid4())

        def opened(stream: Stream) -> None:
            session = self._sessions[stream_id] = HttpSchedulerSession(stream, media_type)
            session.start_heartbeats(event_chunk(Event(type="HEARTBEAT"), media_type))
            stream.on_close = closed
            runtime.enter().subscribe(session, request.caller, call)

        def closed() -> None:
            session = self._sessions.pop(stream_id)
            session.stop_heartbeats()
            runtime.enter().session_closed(session)

        return Streaming(opened, media_type, {"Mesos-Stream-Id": stream_id})


def _in_http_terms(refusal: Refusal | None) -> Refusal | None:
    if isinstance(refusal, WrongSession):
        return Refusal("The header Mesos-Stream-Id must be that of the latest SUBSCRIBE's answer")
    return refusal
