"""Starting and stopping a master.

`RunningMaster` lasts as long as the process. The core, its routes and the job queue last for one
term as leader, and `_lead` makes them anew for each. A lone master has a single term.
"""

import asyncio
import contextlib
import functools
import socket
import sys
import uuid
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import msgspec

from runrig._internal.base.errors import StartupError
from runrig._internal.base.histogram import Histogram
from runrig._internal.base.logs import Logger
from runrig._internal.master.api import metrics, prometheus
from runrig._internal.master.config import MasterConfig
from runrig._internal.master.core.state import registry
from runrig._internal.master.leadership import Standby, Term
from runrig._internal.master.page.routes import Page
from runrig._internal.master.replication.replicator import Replicator
from runrig._internal.master.runtime import Runtime
from runrig._internal.master.transports import tunnel, v0_operator, v1_operator, v1_scheduler
from runrig._internal.master.transports.agent_link import AgentLinkApi
from runrig._internal.master.transports.queue_host import host_queue
from runrig._internal.master.transports.queue_watch import QueueWatch
from runrig._internal.net.http_server.guard import Access
from runrig._internal.net.http_server.messages import HttpRequest, HttpResponse, Reply
from runrig._internal.net.http_server.routes import POST, Router
from runrig._internal.net.http_server.server import HttpServer
from runrig._internal.net.link import connection
from runrig._internal.server import gc_policy
from runrig._internal.server.api.common import CommonEndpoints
from runrig._internal.server.api.files import FileLocation
from runrig._internal.server.api.prometheus import Family, store_families
from runrig._internal.store import namespace
from runrig._internal.store.committer import Committer
from runrig._internal.store.interface import Store
from runrig._internal.store.locking import locked
from runrig._internal.store.namespace import Namespace
from runrig._internal.store.sqlite import SqliteStore
from runrig.wire import MESOS_VERSION, master, mesos
from runrig.wire.codec import JSON

if TYPE_CHECKING:
    from runrig._internal.store.zookeeper.election import Roster

_CAPABILITIES: tuple[mesos.MasterCapabilityType, ...] = (
    "AGENT_UPDATE",
    "AGENT_DRAINING",
    "QUOTA_V2",
)
_log = Logger(__name__)


class _Leading(NamedTuple):
    """What exists while the master leads."""

    term: Term
    runtime: Runtime
    router: Router
    queue: QueueWatch


@dataclass
class RunningMaster:
    """What exists from start to exit, whether the master leads or stands by."""

    config: MasterConfig
    http: HttpServer
    port: int
    leading: _Leading | None = None

    def __post_init__(self) -> None:
        self.flags = self.config.shown_flags() | {"port": str(self.port)}
        self.common = CommonEndpoints(
            master.Response,
            self.flags,
            self._metrics,
            lambda path: _locate_log(self.config.log_dir, path),
            self.problem,
        )
        address = f"{self.config.advertised_ip}:{self.config.advertised_port(self.port)}"
        self.replicator = Replicator(self.config, address)
        self.common.exporter.sources += [
            self._families,
            lambda: store_families(self.leading.term.committer) if self.leading else (),
        ]
        self.standby = Standby(self.new_router(), self.answer)

    @property
    def runtime(self) -> Runtime | None:
        """The runtime, while the master leads."""
        return self.leading.runtime if self.leading and self.leading.term.is_current() else None

    def problem(self) -> str | None:
        """Return why the master is not healthy, if it is not."""
        return self.leading.queue.problem() if self.leading else None

    def set_roster(self, roster: "Roster") -> None:
        self.replicator.set_roster(roster)
        if self.leading:
            self.announce_masters(self.leading.runtime)

    def announce_masters(self, runtime: Runtime) -> None:
        """Tell the core which masters are in the election, so that it tells the agents."""
        if members := self.replicator.members:  # There are none only as a term ends.
            names = (f"{member.info.hostname}:{member.info.port}" for member in members)
            runtime.enter().set_masters(tuple(dict.fromkeys(names)))

    def answer(self, request: HttpRequest) -> Reply | Awaitable[Reply]:
        """Answer a request as the leader, or as a standby."""
        if (leading := self.leading) and leading.term.is_current():
            return leading.router(request)
        return self.standby(request)

    def new_router(self) -> Router:
        """Return the routes that every master answers itself. `Standby` redirects all others."""
        router = Router("master", self.config.guard)
        self.common.add_routes(router)
        self.replicator.add_routes(router)
        return router

    def _families(self) -> Iterator[Family]:
        if (runtime := self.runtime) is None:
            return prometheus.families(None, Histogram())
        return prometheus.families(runtime.enter().cluster, runtime.offer_latency)

    def _metrics(self) -> dict[str, float]:
        if (runtime := self.runtime) is None:
            return {"master/elected": 0.0}
        return metrics.snapshot(runtime.enter().cluster)


@contextlib.asynccontextmanager
async def serve_master(config: MasterConfig) -> AsyncIterator[RunningMaster]:
    """Run a master for the length of the block, which raises the cause if it cannot go on.

    A lone master leads from the start.
    """
    async with contextlib.AsyncExitStack() as stack:
        if config.zk:
            _claim_work_dir(config, stack)
        else:
            committer = Committer(_open_store(config))
            stack.push_async_callback(committer.close)
        http = HttpServer(config.guard)
        server = RunningMaster(config, http, await http.listen(config.ip, config.port))
        stack.callback(http.close)
        stack.callback(server.common.close)
        stack.push_async_callback(server.replicator.close)
        if config.zk:
            main = _take_part_in_elections(server)
        else:
            term = Term(_master_info(config, server.port), committer)
            main = _until_fatal(await stack.enter_async_context(_lead(server, term)))
        await stack.enter_async_context(_in_the_background(main))
        http.handler = server.answer
        _log.info("The master listens on {}:{}", config.ip, server.port)
        yield server


@contextlib.asynccontextmanager
async def _lead(server: RunningMaster, term: Term) -> AsyncIterator[Runtime]:
    """Start all that exists only while the master leads, and stop it in the reverse order.

    A process may lead many times. A deposed leader's commits fail, so stopping must need none.
    """
    async with contextlib.AsyncExitStack() as parts:
        records = await Namespace.open(term.committer, "registry", registry.FORMAT_VERSION)
        stored = await records.load() | await _legacy_usage(term)
        runtime = Runtime(server.config, term.info, records, stored, term.is_current)
        parts.callback(runtime.close)
        parts.enter_context(gc_policy.allowing_for(runtime.load))
        router = _leaders_router(server, runtime, await term.claim())
        page = Page(
            lambda: runtime.enter().cluster, lambda request: runtime.enter().view(request.caller)
        )
        parts.callback(page.close)
        page.add_routes(router)
        queue = await parts.enter_async_context(
            host_queue(server.config, term, server.replicator, router, runtime)
        )

        server.announce_masters(runtime)
        server.leading = _Leading(term, runtime, router, queue)
        try:
            yield runtime
        finally:
            server.leading = None


async def _legacy_usage(term: Term) -> dict[str, bytes]:
    """Return the usage that an earlier release's job queue stored, for the core to carry over."""
    return await Namespace(term.committer, "jobs").load(registry.LEGACY_USAGE_PREFIX)


async def _take_part_in_elections(server: RunningMaster) -> NoReturn:
    from runrig._internal.master.election import Election

    async def lead(term: Term) -> NoReturn:
        async with _lead(server, term) as runtime:
            _log.info("This master is elected, with the id {}", term.info.id)
            server.standby.follow(None)
            try:
                await _until_fatal(runtime)
            finally:  # Streams end, and calls whose outcome is unknown get no answer.
                for client in list(server.http.limiter.connections):
                    client.transport.abort()

    new_info = functools.partial(_master_info, server.config, server.port)
    await Election(server.config, new_info, server.standby, lead, server.set_roster).run()


async def _until_fatal(runtime: Runtime) -> NoReturn:
    raise StartupError(await runtime.fatal)


@contextlib.asynccontextmanager
async def _in_the_background(main: Coroutine[None, None, NoReturn]) -> AsyncIterator[None]:
    """Run `main` beside the block, and let a failure of either end both."""
    try:
        async with asyncio.TaskGroup() as group:
            task = group.create_task(main)
            yield
            task.cancel()
    except BaseExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


def _claim_work_dir(config: MasterConfig, stack: contextlib.AsyncExitStack) -> None:
    """Lock the work directory of a master whose registry is in ZooKeeper."""
    if config.registry != "in_memory":
        stack.enter_context(locked(path := config.work_dir / namespace.FILE_NAME))
        if path.exists():
            _log.warning("With --zk, {} is not used; runrig backup and restore can move it", path)


def _open_store(config: MasterConfig) -> Store:
    path = None if config.registry == "in_memory" else config.work_dir / namespace.FILE_NAME
    return SqliteStore(path, namespace.FORMAT_VERSION)


def _leaders_router(
    server: RunningMaster, runtime: Runtime, epoch: connection.Epoch | None
) -> Router:
    """Return the routes of a leader, but for those of the page and the job queue."""

    def health(_: HttpRequest) -> Reply:
        """Answer the page with any problem, in a 200: to the page a 503 means that nobody leads."""
        return HttpResponse(200, msgspec.json.encode({"problem": server.problem()}), JSON)

    router = server.new_router()
    operator_api = v1_operator.OperatorApi(runtime, server.common, server.config.guard)
    router.add(
        "/api/v1/scheduler", v1_scheduler.SchedulerApi(runtime), POST, access=Access.FRAMEWORK
    )
    router.add("/api/v1", operator_api, POST, access=Access.WRITE)
    router.add(connection.PATH, AgentLinkApi(runtime, epoch), ("GET",), access=Access.AGENT)
    router.add("/ui/api/health", health, ("GET", "HEAD"), access=Access.USER)
    router.add(tunnel.PATH, tunnel.Tunnel(runtime), ("GET", "POST"), access=Access.USER)
    v0_operator.V0Endpoints(runtime, operator_api, server.flags).add_routes(router)
    return router


def _master_info(config: MasterConfig, bound_port: int) -> mesos.MasterInfo:
    ip, port = config.advertised_ip, config.advertised_port(bound_port)
    return mesos.MasterInfo(
        str(uuid.uuid4()),
        int.from_bytes(socket.inet_aton(ip), sys.byteorder),
        port,
        pid=f"master@{ip}:{port}",
        hostname=config.effective_hostname,
        version=MESOS_VERSION,
        address=mesos.Address(port, config.effective_hostname, ip),
        domain=config.domain,
        capabilities=tuple(map(mesos.MasterInfo.Capability, _CAPABILITIES)),
    )


def _locate_log(log_dir: Path | None, path: str) -> FileLocation | None:
    if log_dir is None or path.strip("/") != "master/log":
        return None
    directory = log_dir.resolve()
    return FileLocation(directory / "runrig-master.log", (directory,))
