"""Starts a master, and stops it."""

import contextlib
import logging
import socket
import sys
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from runrig.errors import Refusal
from runrig.link import connection
from runrig.master.api import metrics, operator, scheduler, v0
from runrig.master.config import MasterConfig
from runrig.master.core import registry
from runrig.master.runtime import Runtime
from runrig.server.common import CommonEndpoints
from runrig.server.files import Place
from runrig.server.http import HttpServer
from runrig.server.messages import Reply, Request, Upgrade
from runrig.server.routes import POST, Router
from runrig.store import Committer, SqliteStore, Store
from runrig.store.volatile import VolatileStore
from runrig.wire import MESOS_VERSION, master, mesos

_CAPABILITIES: tuple[mesos.MasterCapabilityType, ...] = (
    "AGENT_UPDATE",
    "AGENT_DRAINING",
    "QUOTA_V2",
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunningMaster:
    port: int
    http: HttpServer


@contextlib.asynccontextmanager
async def serve_master(config: MasterConfig) -> AsyncIterator[RunningMaster]:
    async with contextlib.AsyncExitStack() as stack:
        store = _open_store(config)
        committer = Committer(store)
        stack.push_async_callback(committer.close)
        http = HttpServer()
        port = await http.listen(config.ip, config.port)
        stack.callback(http.close)
        runtime = Runtime(config, _master_info(config, port), committer, store.load())
        stack.callback(runtime.close)
        flags = config.shown_flags() | {"port": str(port)}
        common = CommonEndpoints(
            master.Response,
            flags,
            lambda: metrics.snapshot(runtime.enter(), len(runtime.watchers)),
            lambda path: _locate_log(config.log_dir, path),
        )
        stack.callback(common.close)
        http.handler = _router(runtime, common, flags)
        _log.info("The master listens on %s:%d", config.ip, port)
        yield RunningMaster(port, http)


def _open_store(config: MasterConfig) -> Store:
    if config.registry == "in_memory":
        return VolatileStore()
    return SqliteStore(config.work_dir / "registry.db", registry.FORMAT_VERSION)


def _router(runtime: Runtime, common: CommonEndpoints, flags: dict[str, str]) -> Router:
    def accept_agent(request: Request) -> Reply:
        if request.headers.get(b"upgrade") != connection.PROTOCOL.encode():
            raise Refusal(f"This master's agents must speak {connection.PROTOCOL}", 426)
        return Upgrade(connection.PROTOCOL, runtime.new_link())

    router, operator_api = Router("master"), operator.OperatorApi(runtime, common)
    common.add_routes(router)
    router.add("/api/v1/scheduler", scheduler.SchedulerApi(runtime), POST)
    router.add("/api/v1", operator_api, POST)
    router.add(connection.PATH, accept_agent, ("GET",))
    v0.Endpoints(runtime, operator_api, flags).add_routes(router)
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


def _locate_log(log_dir: Path | None, path: str) -> Place | None:
    if log_dir is None or path.strip("/") != "master/log":
        return None
    directory = log_dir.resolve()
    return Place(directory / "runrig-master.log", (directory,))
