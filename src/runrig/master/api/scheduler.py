"""The scheduler API."""

import uuid
from collections.abc import Awaitable

from runrig.errors import Refusal, required
from runrig.master.core import frameworks, scheduler_calls
from runrig.master.core.records import Framework
from runrig.master.runtime import Runtime, Subscriber
from runrig.server.calls import answer_type, event_chunk, read_call
from runrig.server.messages import ACCEPTED, OK, Reply, Request, Streaming
from runrig.server.streams import Stream
from runrig.wire.scheduler import Call, Event


class SchedulerApi:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def __call__(self, request: Request) -> Reply | Awaitable[Reply]:
        call = read_call(request, Call)
        if call.type == "SUBSCRIBE":
            return self._subscribe(request, call)
        if call.type is None:
            raise Refusal("The call needs a known type")
        cluster = self._runtime.enter()
        stream = request.headers.get(b"mesos-stream-id", b"").decode("latin-1")
        framework = scheduler_calls.caller(cluster, call, stream)
        if call.type == "TEARDOWN":
            return self._teardown(framework)
        if call.type == "UPDATE_FRAMEWORK":
            return self._update(framework, required(call.update_framework, "update_framework"))
        scheduler_calls.perform(cluster, framework, call)
        return OK if call.type in ("UNSUPPRESS", "CLEAR_FILTER") else ACCEPTED

    async def _teardown(self, framework: Framework) -> Reply:
        await self._runtime.outcome(
            lambda cluster, answer: frameworks.remove(cluster, framework, answer)
        )
        return ACCEPTED

    async def _update(self, framework: Framework, update: Call.UpdateFramework) -> Reply:
        await self._runtime.outcome(
            lambda cluster, answer: frameworks.update(cluster, framework, update, answer)
        )
        return OK

    def _subscribe(self, request: Request, call: Call) -> Reply:
        subscribe, runtime = required(call.subscribe, "subscribe"), self._runtime
        ids = (call.framework_id, subscribe.framework_info.id)
        if len({given.value if given else "" for given in ids}) > 1:
            raise Refusal("framework_id and subscribe.framework_info.id must be the same")
        if b"mesos-stream-id" in request.headers:
            raise Refusal("SUBSCRIBE must not have the header Mesos-Stream-Id")
        media_type, stream_id = answer_type(request), str(uuid.uuid4())

        def opened(stream: Stream) -> None:
            subscriber = runtime.frameworks[stream_id] = Subscriber(stream, media_type)
            subscriber.beat(event_chunk(Event(type="HEARTBEAT"), media_type))
            stream.on_close = closed
            frameworks.subscribe(runtime.enter(), stream_id, subscribe)

        def closed() -> None:
            runtime.frameworks.pop(stream_id).stop_beating()
            frameworks.stream_closed(runtime.enter(), stream_id)

        return Streaming(opened, media_type, {"Mesos-Stream-Id": stream_id})
