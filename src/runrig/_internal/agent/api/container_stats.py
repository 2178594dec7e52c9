"""What each container uses: GET_CONTAINERS, `/containers` and `/monitor/statistics`."""

import asyncio
import contextlib
import time

from msgspec.structs import replace

from runrig._internal.agent.api.container_api import owner_of
from runrig._internal.agent.containerizer.containerizer import Containerizer
from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.core.container import Container, wire_id
from runrig._internal.agent.core.framework import Executor
from runrig._internal.agent.core.operator_containers import OperatorContainer
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.agent.storage.volumes import bytes_of
from runrig._internal.auth.acls import Caller
from runrig._internal.net.http_server.messages import HttpRequest, Reply
from runrig._internal.resources import Resources
from runrig._internal.server.api.documents import Document, Rows, v0_reply, v1_reply
from runrig._internal.supervisor.linux.processes import process_tree
from runrig.wire import mesos
from runrig.wire.agent import Call, Response
from runrig.wire.codec import MediaType

_Measured = tuple[Container, mesos.ResourceStatistics]
_SUMMED_FIELDS = (
    "processes",
    "threads",
    "cpus_user_time_secs",
    "cpus_system_time_secs",
    "mem_rss_bytes",
)


class ContainerStats:
    """Measures the containers that a caller may see, and answers in each endpoint's format."""

    def __init__(self, core: Agent, containerizer: Containerizer) -> None:
        self._core, self._containerizer = core, containerizer

    async def get_containers(self, caller: Caller, call: Call, media_type: MediaType) -> Reply:
        rows = Rows(await self._measure(caller, call.get_containers), _v1_container)
        body = {"type": "GET_CONTAINERS", "get_containers": {"containers": rows}}
        return v1_reply(Response, body, media_type)

    async def containers(self, request: HttpRequest) -> Reply:
        wanted = request.query.get("container_id")
        measured = await self._measure(request.caller)
        return v0_reply(
            request,
            Rows([item for item in measured if wanted in (None, item[0].id)], _v0_container),
        )

    async def statistics(self, request: HttpRequest) -> Reply:
        return v0_reply(request, Rows(await self._measure(request.caller), _v0_statistics))

    async def _measure(
        self, caller: Caller, options: Call.GetContainers | None = None
    ) -> list[_Measured]:
        shown = [
            (container, _root_pids(container), launch)
            for container in self._core.containers.values()
            if _is_shown(container, caller, options or Call.GetContainers())
            and (launch := self._containerizer.find(container.id))
        ]
        return await asyncio.to_thread(
            lambda: [(item, self._usage(launch, pids)) for item, pids, launch in shown]
        )

    def _usage(self, launch: Launch, pids: list[int]) -> mesos.ResourceStatistics:
        """Sum what /proc says of the processes. The isolators' own figures outrank that."""
        parts = [_measure_processes(pid, launch.resources) for pid in pids]
        sums = {field: sum(getattr(part, field) or 0 for part in parts) for field in _SUMMED_FIELDS}
        first = parts[0] if parts else mesos.ResourceStatistics(time.time())
        return replace(first, **(sums | self._containerizer.pipeline.usage(launch)))


def _is_shown(container: Container, caller: Caller, options: Call.GetContainers) -> bool:
    if container.started_at is None or not isinstance(container, Executor | OperatorContainer):
        return False
    if container.parent and not options.show_nested:
        return False
    if (owner := owner_of(container)) is None:
        return bool(options.show_standalone) and caller.may("view_standalone_containers")
    return caller.may("view_containers", owner)


def _root_pids(container: Container) -> list[int]:
    """Return the first process of the container, and of each one nested in it."""
    nested = (pid for child in container.children.values() for pid in _root_pids(child))
    return [container.pid, *nested] if container.pid else list(nested)


def _v1_container(measured: _Measured) -> Response.GetContainers.Container:
    container, statistics = measured
    entry = Response.GetContainers.Container(
        wire_id(container.id),
        container_status=container.status_with(None),
        resource_statistics=statistics,
    )
    while container.parent:
        container = container.parent
    if not isinstance(container, Executor):
        return entry
    return replace(
        entry,
        framework_id=mesos.FrameworkID(container.framework.id),
        executor_id=container.info.executor_id,
        executor_name=container.info.name or "",
    )


def _v0_statistics(measured: _Measured) -> Document:
    container, statistics = measured
    assert isinstance(container, Executor)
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


def _measure_processes(pid: int, allocated: Resources) -> mesos.ResourceStatistics:
    """Return what a process and its descendants use. It reads /proc, so call it in a thread."""
    import psutil  # Slow to import, and many agents are never asked.

    user = system = 0.0
    resident = processes = threads = 0
    for member in process_tree(pid):
        with contextlib.suppress(psutil.Error), (process := psutil.Process(member)).oneshot():
            times = process.cpu_times()
            user += times.user + times.children_user
            system += times.system + times.children_system
            resident += process.memory_info().rss
            threads += process.num_threads()
            processes += 1
    memory = bytes_of(allocated.scalars.get("mem", 0))
    return mesos.ResourceStatistics(
        time.time(),
        processes=processes,
        threads=threads,
        cpus_user_time_secs=user,
        cpus_system_time_secs=system,
        cpus_soft_limit=allocated.scalars.get("cpus", 0) / 1000,
        mem_limit_bytes=memory,
        mem_soft_limit_bytes=memory,
        mem_rss_bytes=resident,
    )
