"""Starting an agent, and stopping it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random

from runrig.agent import detection
from runrig.agent.config import AgentConfig
from runrig.agent.core import events, records
from runrig.agent.core.agent import Agent
from runrig.agent.core.context import Settings
from runrig.agent.leftovers import end_leftovers
from runrig.agent.operator_api import OperatorApi
from runrig.agent.processes import check_platform
from runrig.agent.sandboxes import Sandboxes
from runrig.agent.shell import Shell
from runrig.agent.volumes import Directories
from runrig.errors import StartupError
from runrig.resources import from_wire, to_wire
from runrig.server.http import HttpServer
from runrig.server.routes import POST, Router
from runrig.store import Committer, SqliteStore, Store, StoreError
from runrig.wire import mesos

STORE = Path("meta/agent.sqlite")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunningAgent:
    port: int
    registered: asyncio.Event
    stopped: asyncio.Future[str]  # With the reason, once it has left or was told to shut down.
    leave: Callable[[], None]  # End the tasks, and leave the cluster for good.


@contextlib.asynccontextmanager
async def serve_agent(config: AgentConfig) -> AsyncIterator[RunningAgent]:
    """On the way out, every task is ended."""
    check_platform()
    work_dir = config.work_dir.resolve()
    storage = Directories(work_dir)
    sandboxes = Sandboxes(work_dir, storage)
    async with contextlib.AsyncExitStack() as stack:
        http = HttpServer()
        try:
            store = SqliteStore(work_dir / STORE, records.FORMAT_VERSION)
            committer = Committer(store)
            stack.push_async_callback(committer.close)
            if sandboxes.root.exists():
                await asyncio.to_thread(end_leftovers, sandboxes.root)
            port = await http.listen(config.ip, config.port)
            stack.callback(http.close)
            core = _recover(config, work_dir, port, store, storage)
        except StoreError as error:
            raise StartupError(f"{error}; check --work_dir") from None

        flags = config.shown_flags() | {"port": str(port)}
        operator_api = OperatorApi(
            core, flags, lambda path: sandboxes.locate(path, core.context.agent_id)
        )
        stack.callback(operator_api.close)
        shell = Shell(config, core, committer, sandboxes, storage)
        stack.push_async_callback(shell.close)

        router = http.handler = Router("slave(1)")
        operator_api.add_routes(router)
        router.add("/api/v1/executor", shell.executor_api, POST)
        _log.info("The agent is listening on %s:%d with %s", config.ip, port, core.operations.total)
        yield RunningAgent(
            port, shell.registered, shell.stopped, lambda: shell.feed(events.Stop(for_good=True))
        )


def _recover(
    config: AgentConfig, work_dir: Path, port: int, store: Store, storage: Directories
) -> Agent:
    try:
        memory = records.recall(store.load())
    except ValueError as error:
        raise StoreError(f"{work_dir / STORE} has a damaged record ({error})") from None
    earlier = from_wire(memory.declared.resources if memory.declared else ())
    resources = detection.complete(config.resources, config.default_role, work_dir, earlier)
    storage.check_disks(resources)
    info = mesos.AgentInfo(
        config.effective_hostname,
        config.advertised_port(port),
        to_wire(resources),
        config.attributes,
        domain=config.domain,
    )
    memory, writes = records.reconfigure(memory, info, config.reconfiguration_policy)
    store.commit(writes)
    settings = Settings(
        info=info,
        ip=config.advertised_ip,
        endpoint=f"{'127.0.0.1' if config.ip == '0.0.0.0' else config.ip}:{port}",
        work_dir=str(work_dir),
        environment=config.executor_environment_variables or {},
        executor_registration_timeout=config.executor_registration_timeout,
        executor_shutdown_grace_period=config.executor_shutdown_grace_period,
        max_completed_executors=config.max_completed_executors_per_framework,
    )
    return Agent(settings, memory, Random().getrandbits)
