"""The agent's operator API and v0 endpoints, all of which only read."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from runrig.agent import state, usage
from runrig.agent.core.agent import Agent
from runrig.agent.core.container import Container
from runrig.errors import Refusal
from runrig.server import common
from runrig.server.calls import answer_type, read_call
from runrig.server.documents import Document, Rows, v0_reply, v1_reply
from runrig.server.files import Locate
from runrig.server.messages import Reply, Request
from runrig.server.routes import POST, Router
from runrig.wire import MESOS_VERSION, mesos
from runrig.wire.agent import Call, Response
from runrig.wire.codec import MediaType

_READS: dict[str, Callable[[Agent], Document]] = {
    "GET_STATE": state.get_state,
    "GET_FRAMEWORKS": state.get_frameworks,
    "GET_EXECUTORS": state.get_executors,
    "GET_TASKS": state.get_tasks,
    "GET_OPERATIONS": state.get_operations,
    "GET_AGENT": state.get_agent,
    "GET_RESOURCE_PROVIDERS": lambda _: {"resource_providers": []},
}
_Measured = tuple[Container, mesos.ResourceStatistics]


class OperatorApi:
    def __init__(self, core: Agent, flags: dict[str, str], locate: Locate) -> None:
        self._core = core
        self._flags = flags
        self._start_time, self._started = time.time(), time.monotonic()
        self._common = common.CommonEndpoints(Response, flags, self._metrics, locate)

    def close(self) -> None:
        self._common.close()

    def add_routes(self, router: Router) -> None:
        self._common.add_routes(router)
        router.add("/api/v1", self._answer, POST)
        router.add("/state", self._state)
        router.add("/containers", self._containers)
        router.add("/monitor/statistics", self._statistics)

    def _answer(self, request: Request) -> Reply | Awaitable[Reply]:
        call, media_type = read_call(request, Call), answer_type(request)
        if call.type in common.CALLS:
            return self._common.answer(call, media_type)
        if call.type in _READS:
            return _reply(call.type, _READS[call.type](self._core), media_type)
        if call.type == "GET_CONTAINERS":
            return self._get_containers(media_type)
        if call.type in (None, "UNKNOWN"):
            raise Refusal("The call has no type that an agent knows; is it meant for the master?")
        raise Refusal(f"{call.type} is not supported", 501)

    def _metrics(self) -> dict[str, float]:
        return state.metrics(self._core) | {"slave/uptime_secs": time.monotonic() - self._started}

    def _state(self, request: Request) -> Reply:
        about = {"version": MESOS_VERSION, "start_time": self._start_time, "flags": self._flags}
        return v0_reply(request, about | state.v0_state(self._core))

    async def _measure(self) -> list[_Measured]:
        running = [(c, c.pid, state.allocated_to(c)) for c in self._core.running.values() if c.pid]
        return await asyncio.to_thread(
            lambda: [(container, usage.measure(pid, held)) for container, pid, held in running]
        )

    async def _get_containers(self, media_type: MediaType) -> Reply:
        rows = Rows(await self._measure(), _v1_container)
        return _reply("GET_CONTAINERS", {"containers": rows}, media_type)

    async def _containers(self, request: Request) -> Reply:
        wanted = request.query.get("container_id")
        measured = [item for item in await self._measure() if wanted in (None, item[0].id)]
        return v0_reply(request, Rows(measured, _v0_container))

    async def _statistics(self, request: Request) -> Reply:
        return v0_reply(request, Rows(await self._measure(), _v0_statistics))


def _reply(kind: str, body: Document, media_type: MediaType) -> Reply:
    return v1_reply(Response, {"type": kind, kind.lower(): body}, media_type)


def _v1_container(measured: _Measured) -> Response.GetContainers.Container:
    container, statistics = measured
    info = container.info
    return Response.GetContainers.Container(
        mesos.ContainerID(container.id),
        framework_id=mesos.FrameworkID(container.framework.id),
        executor_id=info.executor_id,
        executor_name=info.name or "",
        container_status=container.status_with(None),
        resource_statistics=statistics,
    )


def _v0_statistics(measured: _Measured) -> Document:
    container, statistics = measured
    return {
        "executor_id": container.info.executor_id.value,
        "executor_name": container.info.name or "",
        "framework_id": container.framework.id,
        "source": container.info.source or "",
        "statistics": statistics,
    }


def _v0_container(measured: _Measured) -> Document:
    container, _ = measured
    identity = {"container_id": container.id, "status": container.status_with(None)}
    return _v0_statistics(measured) | identity
