"""The scheduler API."""

import uuid
from collections.abc import Awaitable

from msgspec.structs import replace

from runrig._internal.auth.acls import ANYONE, QUEUE_PRINCIPAL, Caller
from runrig._internal.base.errors import Refusal, required
from runrig._internal.master.core import authorization, frameworks, scheduler_calls
from runrig._internal.master.core.records import Framework
from runrig._internal.master.runtime import Runtime, Subscriber
from runrig._internal.server.calls import answer_type, event_chunk, read_call
from runrig._internal.server.messages import ACCEPTED, OK, Reply, Request, Streaming
from runrig._internal.server.streams import Stream
from runrig.wire import mesos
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
        if local_user := _local_user(request.caller):
            authorization.check_owner(local_user, framework)
        elif (principal := request.caller.principal) and principal != framework.info.principal:
            raise Refusal(f"The framework's principal is not {principal!r}, who sent this call")
        if call.type == "TEARDOWN":
            return self._teardown(framework)
        if call.type == "UPDATE_FRAMEWORK":
            update = required(call.update_framework, "update_framework")
            update = replace(update, framework_info=_signed(request.caller, update.framework_info))
            self._authorize(request.caller, update.framework_info)
            return self._update(framework, update)
        scheduler_calls.perform(cluster, framework, call)
        return OK if call.type in ("UNSUPPRESS", "CLEAR_FILTER") else ACCEPTED

    def _authorize(self, caller: Caller, info: mesos.FrameworkInfo) -> None:
        if caller.is_local:
            ANYONE.acls.local_user(caller.principal).require("run_tasks", info.user)
        if caller.authenticated is None:  # As in Mesos, the framework is then taken at its word.
            caller = self._runtime.enter().config.acls.caller(info.principal)
        authorization.check_roles(caller, info)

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
        subscribe = replace(
            subscribe, framework_info=_signed(request.caller, subscribe.framework_info)
        )
        media_type, stream_id = answer_type(request), str(uuid.uuid4())

        def opened(stream: Stream) -> None:
            subscriber = runtime.frameworks[stream_id] = Subscriber(stream, media_type)
            subscriber.beat(event_chunk(Event(type="HEARTBEAT"), media_type))
            stream.on_close = closed
            try:
                self._authorize(request.caller, subscribe.framework_info)
            except Refusal as refusal:
                runtime.enter().outbox.reject(stream_id, str(refusal))
            else:
                frameworks.subscribe(
                    runtime.enter(), stream_id, subscribe, _local_user(request.caller)
                )

        def closed() -> None:
            runtime.frameworks.pop(stream_id).stop_beating()
            frameworks.stream_closed(runtime.enter(), stream_id)

        return Streaming(opened, media_type, {"Mesos-Stream-Id": stream_id})


def _local_user(caller: Caller) -> str:
    """Empty for one who is trusted, or has credentials."""
    return str(caller.principal) if caller.is_local else ""


def _signed(caller: Caller, info: mesos.FrameworkInfo) -> mesos.FrameworkInfo:
    if caller.authenticated is None:
        if info.principal == QUEUE_PRINCIPAL:
            raise Refusal(f"framework_info.principal: {QUEUE_PRINCIPAL} is the job queue's")
        return replace(info, user=info.user or _local_user(caller))
    if info.principal not in (None, caller.principal):
        raise Refusal(f"framework_info.principal must be the caller's own, {caller.principal!r}")
    return replace(info, principal=caller.principal)
