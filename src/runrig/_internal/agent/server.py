"""Starting an agent, and stopping it."""

import asyncio
import contextlib
import functools
import ssl
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random

import msgspec

from runrig._internal.agent import identity, state
from runrig._internal.agent.api.container_api import ContainerApi
from runrig._internal.agent.api.container_stats import ContainerStats
from runrig._internal.agent.api.exec_api import ExecApi
from runrig._internal.agent.api.forward_api import ForwardApi
from runrig._internal.agent.api.operator_api import OperatorApi
from runrig._internal.agent.api.output_api import OutputApi
from runrig._internal.agent.api.queue_api import QueueApi
from runrig._internal.agent.config import AgentConfig
from runrig._internal.agent.containerizer.containerizer import Containerizer
from runrig._internal.agent.containerizer.supervisor_client import check_platform
from runrig._internal.agent.core import events, stored_state
from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.core.context import AgentSettings
from runrig._internal.agent.host import detection, systemd
from runrig._internal.agent.host.health_check import HealthCheck
from runrig._internal.agent.identity import FormerIds
from runrig._internal.agent.isolators.disk.guard import DiskGuard
from runrig._internal.agent.isolators.factory import (
    build_isolation,
)
from runrig._internal.agent.isolators.fetcher.isolator import Fetcher
from runrig._internal.agent.isolators.gpus import discovery
from runrig._internal.agent.isolators.gpus.attributes import with_gpu_attributes
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.agent.isolators.job_inputs.isolator import InputFetcher
from runrig._internal.agent.isolators.pipeline import Pipeline
from runrig._internal.agent.shell import Shell
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.agent.storage.volumes import PersistentVolumes
from runrig._internal.agent.task_cluster import TaskCluster
from runrig._internal.base.errors import StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.net.discovery.masters import Masters
from runrig._internal.net.http_server.guard import Access
from runrig._internal.net.http_server.routes import POST, Router
from runrig._internal.net.http_server.server import HttpServer
from runrig._internal.net.link.leader_watcher import LeaderWatcher
from runrig._internal.net.link.messages import AgentCondition
from runrig._internal.resources import ResourceKind, from_wire, to_wire
from runrig._internal.server.api.files import FileLocation
from runrig._internal.server.api.prometheus import store_families
from runrig._internal.store.committer import Committer
from runrig._internal.store.interface import Store, StoreError
from runrig._internal.store.sqlite import SqliteStore
from runrig._internal.supervisor.linux.processes import process_tree
from runrig.wire import mesos

STORE = Path("meta/agent.sqlite")

_log = Logger(__name__)


@dataclass(frozen=True)
class RunningAgent:
    """A handle on an agent that is serving."""

    port: int
    registered: asyncio.Event
    stopped: asyncio.Future[str]  # With the reason, once it has left or was told to shut down.
    leave: Callable[[], None]  # End the tasks, and leave the cluster for good.


@contextlib.asynccontextmanager
async def serve_agent(
    config: AgentConfig, leave_checkpointed: bool = False
) -> AsyncIterator[RunningAgent]:
    """Recover an agent from its work directory, and serve until the context is left.

    On the way out every task is ended, or with `leave_checkpointed` only those that are not
    checkpointed.
    """
    check_platform()
    if leave_checkpointed and config.systemd_enable_support:
        await systemd.check_kill_mode()
    work_dir = config.work_dir.resolve()
    storage = PersistentVolumes(work_dir, config.enforce_volume_size)
    sandboxes = Sandboxes(work_dir, storage)
    former_ids = FormerIds(work_dir, sandboxes.root)
    async with contextlib.AsyncExitStack() as stack:
        http = HttpServer(config.guard)
        try:
            store = SqliteStore(work_dir / STORE, stored_state.FORMAT_VERSION)
            committer = Committer(store)
            stack.push_async_callback(committer.close)
            identity.disown_copied_tasks(config, work_dir)
            port = await http.listen(config.ip, config.port)
            stack.callback(http.close)
            core = _recover(config, work_dir, port, store, storage, former_ids)
        except StoreError as error:
            raise StartupError(f"{error}; check --work_dir") from None

        sandboxes.volume_owners.recover(core.operations.total)
        leader = LeaderWatcher(Masters(config.master, config.login, config.zk_session_timeout))
        pipeline, guard, remover, resolver = build_isolation(
            config=config,
            disk_config=config,
            work_dir=work_dir,
            resources=core.operations.total,
            sandboxes=sandboxes,
            storage=storage,
            fetcher=Fetcher(config, work_dir, _cluster_certificates(config), leader),
            inputs=InputFetcher(leader),
            processes=functools.partial(_processes_of, core),
        )
        health_check = None  # It starts only now, since a child would be in the way of cgroups.
        if config.health_check_command:
            times = config.health_check_interval, config.health_check_timeout
            health_check = HealthCheck(config.health_check_command, *times)
            stack.callback(asyncio.create_task(health_check.run()).cancel)
        cluster = TaskCluster(config, lambda: core.lease.masters)
        containerizer = Containerizer(config, work_dir, sandboxes, storage, pipeline, cluster)
        stack.callback(lambda: storage.unmount_all(core.operations.total, _volumes_in_use(core)))
        stack.push_async_callback(containerizer.close)
        stored = {name: container.start_effect() for name, container in core.containers.items()}
        first_events = await containerizer.recover(stored)
        await asyncio.to_thread(storage.mount_all, core.operations.total, _volumes_in_use(core))

        router = Router("slave(1)", config.guard)
        shell = Shell(config, core, committer, sandboxes, storage, containerizer, router, leader)
        shell.open(first_events, join=config.recover == "reconnect")
        stack.push_async_callback(_close, core, shell, leave_checkpointed)
        _report_condition(shell, guard, pipeline, health_check)
        if config.recover == "cleanup":
            shell.feed(events.Stop())

        async def record_id() -> None:
            await shell.registered.wait()
            await asyncio.to_thread(former_ids.record, core.context.agent_id)

        stack.callback(asyncio.create_task(record_id()).cancel)
        listed = functools.partial(state.listed_sandbox, core)

        def locate(path: str) -> FileLocation | None:
            return sandboxes.locate(path, core.context.agent_id, listed)

        operator_api = OperatorApi(
            core,
            config.shown_flags() | {"port": str(port)},
            locate,
            ContainerApi(core, shell.feed, sandboxes, containerizer),
            ContainerStats(core, containerizer),
        )
        stack.callback(operator_api.close)
        operator_api.exporter.sources.append(lambda: store_families(committer))
        operator_api.add_routes(router)
        ForwardApi(core, containerizer).add_routes(router)
        output_api = OutputApi(locate, config.sandbox_directory)
        stack.callback(output_api.close)
        output_api.add_routes(router)
        QueueApi(
            resolver,
            remover,
            sandboxes.volume_owners,
            lambda: core.operations.total,
            config.switch_user,
        ).add_routes(router)
        stack.callback(remover.close)
        ExecApi(core, shell.feed).add_routes(router)
        router.add("/api/v1/executor", shell.executor_api, POST, access=Access.EXECUTOR)
        http.handler = router
        _log.info("The agent is listening on {}:{} with {}", config.ip, port, core.operations.total)
        yield RunningAgent(
            port, shell.registered, shell.stopped, lambda: shell.feed(events.Stop(for_good=True))
        )


def _report_condition(
    shell: Shell, guard: DiskGuard, pipeline: Pipeline, health_check: HealthCheck | None
) -> None:
    """Keep the core told of what is wrong with the disk, the GPUs, the ports or the machine."""

    def report() -> None:
        outage = health_check.failure if health_check else None
        condition = AgentCondition(
            guard.problem, outage, pipeline.failed_gpus, pipeline.taken_ports.spans
        )
        shell.feed(events.ConditionChanged(condition))

    guard.on_problem = lambda _: report()
    pipeline.watch_condition(report)
    if health_check:
        health_check.on_change = report
    report()


async def _close(core: Agent, shell: Shell, leave_checkpointed: bool) -> None:
    """Stop the shell. If the machine is shutting down, end even the checkpointed tasks.

    None would outlive that, and when the agent ends them, each is reported lost at once.
    """
    if leave_checkpointed and core.containers and await systemd.is_shutting_down():
        shell.feed(events.Stop(reason="Its machine is shutting down"))
        leave_checkpointed = False
    await shell.close(leave_checkpointed)


def _processes_of(core: Agent, launch: Launch) -> list[int]:
    container = core.containers.get(launch.id)
    return process_tree(container.pid) if container and container.pid else []


def _volumes_in_use(core: Agent) -> list[ResourceKind]:
    return [volume for container in core.running.values() for volume in container.volumes]


def _recover(
    config: AgentConfig,
    work_dir: Path,
    port: int,
    store: Store,
    storage: PersistentVolumes,
    former_ids: FormerIds,
) -> Agent:
    """Build the core from the store, the flags and the machine's resources."""
    here, stored = identity.WorkDirLocation.of(config, work_dir), store.load()
    try:
        memory = stored_state.load(stored, config.strict)
        is_copy = identity.is_copy(here, stored)
    except ValueError as error:
        raise StoreError(f"{work_dir / STORE} has a damaged record ({error})") from None
    for key, cause in memory.checkpointed.unusable.items():
        _log.warning("Giving up the record {}: {}", key, cause)
    ids = former_ids.recover(memory.agent_id)  # Before `reconfigure` can give that one up.
    earlier = from_wire(memory.declared.resources if memory.declared and not is_copy else ())
    if is_copy:
        (work_dir / discovery.RECORD).unlink(missing_ok=True)
    gpus = discovery.detected_gpus(config, work_dir, earlier.scalars.get("gpus", 0) // 1000)
    resources = detection.complete_resources(
        config.resources, config.default_role, work_dir, earlier, gpus
    )
    storage.check_disks(resources)
    offered = discovery.gpus_to_offer(config, resources.scalars.get("gpus", 0) // 1000, work_dir)
    info = mesos.AgentInfo(
        config.effective_hostname,
        config.advertised_port(port),
        to_wire(resources),
        with_gpu_attributes(config.attributes, offered),
        domain=config.domain,
    )
    memory, given_up = stored_state.without_id(memory) if is_copy else (memory, {})
    memory, writes = stored_state.reconfigure(memory, info, config.reconfiguration_policy)
    location = msgspec.json.encode(here)
    moved = (
        {} if stored.get(identity.LOCATION_KEY) == location else {identity.LOCATION_KEY: location}
    )
    moved |= {identity.COPIED_KEY: b"yes"} if is_copy else {}
    store.commit({**given_up, **writes, **moved})
    settings = AgentSettings(
        info=info,
        ip=config.advertised_ip,
        endpoint=f"{'127.0.0.1' if config.ip == '0.0.0.0' else config.ip}:{port}",
        work_dir=str(work_dir),
        environment=config.executor_environment_variables or {},
        executor_registration_timeout=config.executor_registration_timeout,
        executor_shutdown_grace_period=config.executor_shutdown_grace_period,
        max_completed_executors=config.max_completed_executors_per_framework,
        executor_reregistration_timeout=config.executor_reregistration_timeout,
        recovery_timeout=config.recovery_timeout,
        former_ids=ids,
        instance=here.instance,
        is_copy=is_copy or identity.COPIED_KEY in stored,
        listed_masters=len(Masters(config.master).listed),
    )
    return Agent(settings, memory, Random().getrandbits)


def _cluster_certificates(config: AgentConfig) -> str:
    """Return, as PEM, the certificates by which the agent knows its masters, for the fetcher."""
    context = config.login("", 0).tls
    authorities = context.get_ca_certs(binary_form=True) if context else []
    return "".join(map(ssl.DER_cert_to_PEM_cert, authorities)) + (config.own_certificate or "")
