"""`/api/v1/executor`, and the event streams of executors that have subscribed."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

from runrig._internal.agent.core import events
from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.storage import sandboxes
from runrig._internal.auth.acls import Caller
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.net.http_server.messages import ACCEPTED, HttpRequest, Reply, Streaming
from runrig._internal.net.http_server.streams import Stream
from runrig._internal.server.api.calls import answer_type, event_chunk, read_call
from runrig.wire.codec import MediaType
from runrig.wire.executor import Call, Event


class ExecutorApi:
    """Passes executors' calls to the core, and the core's events to their streams."""

    def __init__(self, core: Agent, feed: Callable[[events.Event], None]) -> None:
        self._core = core
        self._feed = feed
        self._streams: dict[str, tuple[Stream, MediaType]] = {}

    def __call__(self, request: HttpRequest) -> Reply:
        call = read_call(request, Call)
        called = events.ExecutorCalled(self._core.admit(call), call)
        if request.caller.container not in (None, called.container_id):
            raise Refusal("The token belongs to another executor", ErrorCode.FORBIDDEN)
        if request.caller.is_local and request.caller.container is None:
            self._check_user(request.caller, called.container_id)
        if call.type != "SUBSCRIBE":
            self._feed(called)
            return ACCEPTED
        media_type = answer_type(request)
        return Streaming(functools.partial(self._subscribe, called, media_type), media_type)

    def send(self, container_id: str, event: Event) -> None:
        if container_id in self._streams:
            stream, media_type = self._streams[container_id]
            stream.send(event_chunk(event, media_type))

    def close(self, container_id: str) -> None:
        if container_id in self._streams:
            stream, _ = self._streams.pop(container_id)
            stream.on_close = lambda: None
            stream.end()

    def _check_user(self, caller: Caller, container_id: str) -> None:
        """Refuse a local caller without a token, unless it is the executor's own user."""
        sandbox = self._core.containers[container_id].sandbox
        if caller.principal == sandbox.user:
            return
        with contextlib.suppress(OSError):  # Root's may run as its image's user, who is given this.
            if caller.principal == sandboxes.sandbox_owner(Path(sandbox.directory)):
                return
        raise caller.lacking_trust("speak for another user's executor")

    def _subscribe(
        self, called: events.ExecutorCalled, media_type: MediaType, stream: Stream
    ) -> None:
        self.close(called.container_id)
        self._streams[called.container_id] = (stream, media_type)
        stream.on_close = functools.partial(self._on_disconnect, called.container_id)
        self._feed(called)

    def _on_disconnect(self, container_id: str) -> None:
        del self._streams[container_id]
        self._feed(events.ExecutorDisconnected(container_id))
