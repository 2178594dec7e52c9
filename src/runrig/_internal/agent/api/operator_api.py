"""The agent's operator API and v0 endpoints."""

import functools
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path

from runrig._internal.agent import state
from runrig._internal.agent.api import container_api
from runrig._internal.agent.api.container_stats import ContainerStats
from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.storage import sandboxes
from runrig._internal.auth.authorized_view import AuthorizedView
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.net.http_server.guard import Access
from runrig._internal.net.http_server.messages import HttpRequest, Reply
from runrig._internal.net.http_server.routes import POST, Router
from runrig._internal.server.api import common
from runrig._internal.server.api.calls import answer_type, read_call
from runrig._internal.server.api.documents import Document, v0_reply, v1_reply
from runrig._internal.server.api.files import FileLocation, Locate
from runrig._internal.server.api.prometheus import Family, by, counter, gauge, use_families
from runrig.wire import MESOS_VERSION
from runrig.wire.agent import Call, Response
from runrig.wire.codec import MediaType

_READS: dict[str, Callable[[Agent, AuthorizedView], Document]] = {
    "GET_STATE": state.get_state,
    "GET_FRAMEWORKS": state.get_frameworks,
    "GET_EXECUTORS": state.get_executors,
    "GET_TASKS": state.get_tasks,
    "GET_OPERATIONS": state.get_operations,
    "GET_AGENT": state.get_agent,
    "GET_RESOURCE_PROVIDERS": lambda *_: {"resource_providers": []},
}


class OperatorApi:
    """Serves `/api/v1`, `/state`, and the endpoints that agents share with masters."""

    def __init__(
        self,
        core: Agent,
        flags: dict[str, str],
        locate: Locate,
        containers: container_api.ContainerApi,
        reads: ContainerStats,
    ) -> None:
        self._containers, self._reads = containers, reads
        self._core = core
        self._flags = flags
        self._start_time, self._started = time.time(), time.monotonic()
        self._common = common.CommonEndpoints(
            Response,
            flags,
            self._metrics,
            functools.partial(_locate_with_owner, locate, flags.get("log_dir")),
        )
        self.exporter = self._common.exporter
        self.exporter.sources.append(lambda: _prometheus_families(self._metrics()))
        self.exporter.sources.append(lambda: use_families("agent_", [({}, core.use.total())]))

    def close(self) -> None:
        self._common.close()

    def add_routes(self, router: Router) -> None:
        self._common.add_routes(router)
        router.add("/api/v1", self._answer, POST, access=Access.WRITE)
        router.add("/state", self._state, access=Access.READ)
        router.add("/containers", self._reads.containers, access=Access.READ)
        router.add("/monitor/statistics", self._reads.statistics, access=Access.READ)

    def _answer(self, request: HttpRequest) -> Reply | Awaitable[Reply]:
        if request.incoming:
            return self._containers.answer_stream(request)
        call = read_call(request, Call)
        if call.type in container_api.CALLS:
            return self._containers.answer(request, call)
        media_type = answer_type(request)
        if call.type in common.CALLS:
            return self._common.answer(request.caller, call, media_type)
        if call.type in _READS:
            return _reply(
                call.type, _READS[call.type](self._core, AuthorizedView(request.caller)), media_type
            )
        if call.type == "GET_CONTAINERS":
            return self._reads.get_containers(request.caller, call, media_type)
        if call.type in (None, "UNKNOWN"):
            raise Refusal("The call has no type that an agent knows; is it meant for the master?")
        raise Refusal(f"{call.type} is not supported", ErrorCode.UNSUPPORTED)

    def _metrics(self) -> dict[str, float]:
        return state.metrics(self._core) | {"slave/uptime_secs": time.monotonic() - self._started}

    def _state(self, request: HttpRequest) -> Reply:
        about: Document = {"version": MESOS_VERSION, "start_time": self._start_time}
        if request.caller.may("view_flags"):
            about["flags"] = self._flags
        return v0_reply(request, about | state.v0_state(self._core, AuthorizedView(request.caller)))


def _locate_with_owner(locate: Locate, log_dir: str | None, path: str) -> FileLocation | None:
    """Find a path for the files API, with the user whose sandbox it is in."""
    if log_dir and path.strip("/") == "slave/log":
        return FileLocation(Path(log_dir, "runrig-agent.log"), (Path(log_dir),))
    place = locate(path)
    return place and place._replace(user=sandboxes.sandbox_owner(place.roots[0]))


def _reply(kind: str, body: Document, media_type: MediaType) -> Reply:
    return v1_reply(Response, {"type": kind, kind.lower(): body}, media_type)


def _prometheus_families(snapshot: Mapping[str, float]) -> Iterator[Family]:
    """Yield the agent's metrics for Prometheus, from those that it has under Mesos's names."""

    def each(label: str, pattern: str, *keys: str) -> list[tuple[dict[str, str], float]]:
        return by(label, {key: snapshot[f"slave/{pattern.format(key)}"] for key in keys})

    resources = ("cpus", "mem", "disk", "gpus")
    yield gauge(
        "agent_registered", "1 while a master has admitted it.", snapshot["slave/registered"]
    )
    yield gauge(
        "agent_capacity",
        "What the agent has; mem and disk in MiB.",
        each("resource", "{}_total", *resources),
    )
    yield gauge(
        "agent_allocated",
        "What its tasks and executors hold; mem and disk in MiB.",
        each("resource", "{}_used", *resources),
    )
    yield gauge(
        "agent_tasks",
        "Tasks that have not ended.",
        each("state", "tasks_{}", "staging", "starting", "running", "killing"),
    )
    yield counter(
        "agent_tasks_ended",
        "Tasks that have ended.",
        each("state", "tasks_{}", "finished", "failed", "killed", "lost", "gone"),
    )
    yield counter(
        "agent_launch_errors",
        "Containers that could not be started.",
        snapshot["slave/container_launch_errors"],
    )
