"""`/api/v1/executor`, and the event streams of executors that have subscribed."""

import functools
from collections.abc import Callable

from runrig._agent.core import events
from runrig._errors import Refusal
from runrig._server.calls import answer_type, event_chunk, read_call
from runrig._server.messages import ACCEPTED, Reply, Request, Streaming
from runrig._server.streams import Stream
from runrig.wire.codec import MediaType
from runrig.wire.executor import Call, Event


class ExecutorApi:
    def __init__(self, admit: Callable[[Call], str], feed: Callable[[events.Event], None]) -> None:
        self._admit = admit
        self._feed = feed
        self._streams: dict[str, tuple[Stream, MediaType]] = {}

    def __call__(self, request: Request) -> Reply:
        call = read_call(request, Call)
        called = events.ExecutorCalled(self._admit(call), call)
        if request.caller.container not in (None, called.container_id):
            raise Refusal("The token belongs to another executor", 403)
        if call.type != "SUBSCRIBE":
            self._feed(called)
            return ACCEPTED
        media_type = answer_type(request)
        return Streaming(functools.partial(self._open, called, media_type), media_type)

    def send(self, container_id: str, event: Event) -> None:
        if container_id in self._streams:
            stream, media_type = self._streams[container_id]
            stream.send(event_chunk(event, media_type))

    def close(self, container_id: str) -> None:
        if container_id in self._streams:
            stream, _ = self._streams.pop(container_id)
            stream.on_close = lambda: None
            stream.end()

    def _open(self, called: events.ExecutorCalled, media_type: MediaType, stream: Stream) -> None:
        self.close(called.container_id)
        self._streams[called.container_id] = (stream, media_type)
        stream.on_close = functools.partial(self._lose, called.container_id)
        self._feed(called)

    def _lose(self, container_id: str) -> None:
        del self._streams[container_id]
        self._feed(events.ExecutorDisconnected(container_id))
