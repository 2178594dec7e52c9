"""A Dask scheduler in this process, with a Runrig job for each worker.

Dask's `SpecCluster` decides how many workers there should be, and each `_WorkerJob` submits and
cancels one. A worker that is preempted or crashes is run again by the queue, under the same job, so
leaving the scheduler does not end it. Instead the jobs of absent workers are polled. One that has
reached its lifetime gets a successor, and one that has failed for good does not.
"""

# mypy: allow-untyped-calls

import asyncio
import ipaddress
import json
import logging
import math
import os
import sys
import time
import weakref
from typing import Any

from dask.utils import parse_bytes, parse_timedelta
from distributed import Scheduler, SpecCluster
from distributed.core import Status
from distributed.deploy.cluster import Cluster
from distributed.deploy.spec import ProcessInterface
from distributed.security import Security
from distributed.utils import format_dashboard_link, get_ip, get_ip_interface

from runrig._internal.base.text_files import read_user_text
from runrig._internal.base.units import parse_size
from runrig._internal.jobs.client.specs import spec_of
from runrig._internal.jobs.constants import UNFINISHED
from runrig.client import Operator
from runrig.dask._settings import EXPIRED, NOTICE, SECURITY_VARIABLE
from runrig.jobs import Client, ClientError, Job, Task
from runrig.wire.master import Call

_RETRIES = 3  # In place of Dask's nanny. Preemption spends none.
_SET_BY_THE_CLUSTER = {"array", "each", "grid", "nodes", "service", "notice", "script", "args"}
_UNSUPPORTED_JOBQUEUE_OPTIONS = {
    "give role, or queue": ("account", "project"),
    "give name": ("job_name",),
    "give cores and memory": ("job_cpu", "job_mem"),
    "give output, as in output='logs/{name}.out'": ("log_directory",),
    "give worker_options": ("worker_extra_args", "worker_command"),
    "give job options, such as gpus or on": ("job_extra_directives", "job_directives_skip"),
    "give env, or a script as python": ("job_script_prologue", "shebang"),
    "give retries, which restart a worker": ("nanny",),
    "give security": ("protocol", "shared_temp_directory"),
}
_LOOPBACK = "127.0.0.1:0"
_TLS_FIELDS = ("tls_ca_file", "tls_worker_cert", "tls_worker_key")
_TIME_LIMIT = 124  # The exit code of a task that has reached it.
_CHECK_SECONDS = 1.0
_log = logging.getLogger(__name__)


class RunrigCluster(SpecCluster):
    """A Dask cluster whose workers are Runrig jobs.

    It takes dask-jobqueue's arguments, and any option of `runrig submit`, such as `role` or `gpus`.
    `cores` and `memory` are shared among `processes` workers. `worker_options` are those of
    `distributed.Worker`. `queue` is the role. Unless the cluster is on loopback, `security`
    defaults to TLS with a throwaway key, because whoever reaches a Dask scheduler can run code as
    its user. That does not cover Dask's HTTP ports, so they stay on loopback unless the
    scheduler's or the workers' options have a `dashboard_address`.
    """

    scheduler: Scheduler
    workers: "dict[str, _WorkerJob]"

    def __init__(
        self,
        n_workers: int = 0,
        *,
        cores: int | None = None,
        memory: str | int | None = None,
        processes: int = 1,
        walltime: str | None = None,
        queue: str | None = None,
        local_directory: str | os.PathLike[str] | None = None,
        master: str | None = None,
        python: str = sys.executable,
        interface: str | None = None,
        death_timeout: str | float = 60,
        scheduler_options: dict[str, Any] | None = None,
        worker_options: dict[str, Any] | None = None,
        security: Security | bool | None = None,
        name: str | None = None,
        asynchronous: bool = False,
        loop: Any = None,
        silence_logs: int | str | bool = logging.WARNING,
        **job_options: Any,
    ) -> None:
        _check_names(job_options)
        if queue and job_options.get("role") not in (None, queue):
            raise ValueError("queue is another word for role; give only one")
        cpus, mem = _worker_size(cores, memory, processes, job_options)
        scheduler_options = {"interface": interface} | (scheduler_options or {})
        host = _scheduler_host(master, scheduler_options)
        security = _security(security, host)
        job = {"retries": _RETRIES, "time": walltime, **job_options}
        job |= {"cpus": cpus, "mem": f"{mem >> 20}M", "notice": NOTICE}
        job |= {"role": queue} if queue else {}
        job["env"] = _environment(security) | spec_of(job).get("env", {})
        worker = {
            "nthreads": math.ceil(cpus),
            "memory_limit": mem,
            "death_timeout": parse_timedelta(death_timeout),
            "interface": interface,
            "local_directory": local_directory and os.fspath(local_directory),
            **_with_loopback_dashboard(worker_options or {}),
        }
        self._processes = processes
        self._prefix = name or f"dask-{os.urandom(3).hex()}"
        self._client = Client(master)
        self._watcher: asyncio.Task[None] | None = None
        shared = {"client": self._client, "python": python, "job": job}
        template = {"cls": _WorkerJob, "options": shared | worker}
        scheduler = {"port": 0, "security": security} | _with_loopback_dashboard(scheduler_options)
        super().__init__(
            workers={self._new_worker_name(number): template for number in range(n_workers)},
            scheduler={"cls": Scheduler, "options": scheduler | {"host": host}},
            worker=template,
            security=security,
            name=self._prefix,
            asynchronous=asynchronous,
            loop=loop,
            silence_logs=silence_logs,
        )

    @property
    def dashboard_link(self) -> str:
        """The dashboard's URL. Dask's own assumes the scheduler's address, not loopback."""
        server: Any = self.scheduler and self.scheduler.http_server
        if server and _is_loopback(server.address):
            return str(format_dashboard_link(server.address, server.port))
        return str(super().dashboard_link)

    def scale(
        self,
        n: int = 0,
        memory: str | None = None,
        cores: int | None = None,
        *,
        jobs: int = 0,
    ) -> Any:
        """Scale to at least this many workers, and this much memory and cores."""
        return super().scale(max(n, jobs * self._processes), memory, cores)

    def adapt(  # type: ignore[override]
        self, *, minimum_jobs: int | None = None, maximum_jobs: int | None = None, **options: Any
    ) -> Any:
        """Follow the load, between `minimum` and `maximum` workers."""
        for bound, jobs in (("minimum", minimum_jobs), ("maximum", maximum_jobs)):
            if jobs is not None:
                options[bound] = jobs * self._processes
        return super().adapt(**options)

    def _new_worker_name(self, worker_number: int) -> str:
        return f"{self._prefix}-{worker_number}"

    def _update_worker_status(self, op: str, msg: Any) -> None:
        """Track workers as a plain Cluster does.

        SpecCluster would give up on a worker that has left, but its job waits to run again.
        """
        Cluster._update_worker_status(self, op, msg)

    async def _start(self) -> None:
        await super()._start()
        if self._watcher is None:
            self.scheduler.handlers[EXPIRED] = self._note_expiry
            self._watcher = asyncio.create_task(self._watch_absent_workers())

    def _note_expiry(self, name: str) -> None:
        """Note that a worker has reached its lifetime, and so needs a successor."""
        if name in self.workers:
            self.workers[name].has_expired = True

    async def _watch_absent_workers(self) -> None:
        """Poll the job of each worker that is not connected, to learn if it will ever come."""
        while True:
            began = time.monotonic()
            present = {worker.name for worker in self.scheduler.workers.values()}
            for name in self.workers.keys() - present:
                try:
                    await self._check_worker(name)
                except ClientError as error:
                    _log.warning("Cannot look after worker %s: %s", name, error)
            await asyncio.sleep(max(_CHECK_SECONDS, 4 * (time.monotonic() - began)))

    async def _check_worker(self, name: str) -> None:
        """If the worker's job has ended, replace it, forget it, or warn that it failed."""
        worker = self.workers.get(name)
        if worker is None or (task := await asyncio.to_thread(worker.ended_task)) is None:
            return
        async with self._lock:
            if self.workers.get(name) is not worker or name not in self.worker_spec:
                return
            has_expired = worker.has_expired or task.exit_code == _TIME_LIMIT
            if has_expired and task.state != "cancelled":
                await worker.start()
            elif task.state == "succeeded":  # It was retired, and counts no longer.
                del self.worker_spec[name], self.workers[name]
                worker.status = Status.closed
            else:  # It stays in the plan, or `adapt` would submit a broken worker for ever.
                worker.job = None
                _log.warning("Worker %s is not replaced: %s", name, task.cause or task.state)

    async def _close(self) -> None:
        if self._watcher:
            async with self._lock:  # Not in the middle of a submit, whose job nobody would cancel.
                self._watcher.cancel()
        await super()._close()
        self._client.close()


class _WorkerJob(ProcessInterface):
    """One Dask worker, as the Runrig job that runs it."""

    _cluster: "weakref.ref[RunrigCluster]"  # SpecCluster sets it.

    def __init__(
        self,
        scheduler: str,
        name: str,
        client: Client,
        python: str,
        job: dict[str, Any],
        **worker: Any,
    ) -> None:
        super().__init__()
        settings = json.dumps({"name": name, **worker})
        self._command = [python, "-m", "runrig.dask._worker", scheduler, settings]
        self._name, self._client, self._options = name, client, job
        self.job: Job | None = None
        self.has_expired = False

    async def start(self) -> None:
        self.job = await asyncio.to_thread(
            self._client.submit, self._command, name=self._name, **self._options
        )
        self.has_expired = False
        await super().start()

    def ended_task(self) -> Task | None:
        """Return the job's task if the job has ended."""
        job = self.job
        return job.tasks()[0] if job and job.state not in UNFINISHED else None

    async def close(self) -> None:
        cluster = self._cluster()
        if cluster and cluster.scheduler and cluster.status == Status.running:
            await cluster.scheduler.retire_workers(names=[self._name], close_workers=True)
        if self.job:
            await _in_a_thread(self.job.cancel)
        await super().close()


async def _in_a_thread(call: Any) -> None:
    try:
        done = asyncio.get_running_loop().run_in_executor(None, call)
    except RuntimeError:  # Python is exiting, which closes open clusters, and starts no threads.
        call()
    else:
        await done


def _check_names(job_options: dict[str, Any]) -> None:
    """Refuse options that the cluster sets itself, and dask-jobqueue's that are not supported."""
    if taken := sorted(job_options.keys() & _SET_BY_THE_CLUSTER):
        raise ValueError(f"{taken[0]} is not an option of a Dask worker")
    for advice, names in _UNSUPPORTED_JOBQUEUE_OPTIONS.items():
        if given := [name for name in names if name in job_options]:
            raise ValueError(f"dask-jobqueue's {given[0]} is not supported; {advice}")


def _with_loopback_dashboard(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with Dask's HTTP pages on loopback, unless they name an address.

    With the address None, Dask drops the dashboard but serves its other pages to the network.
    """
    if not options.get("dashboard_address", _LOOPBACK):
        options = {"dashboard": False} | options
    return options | {"dashboard_address": options.get("dashboard_address") or _LOOPBACK}


def _worker_size(
    cores: float | None, memory: str | int | None, processes: int, job_options: dict[str, Any]
) -> tuple[float, int]:
    """Return one worker's CPUs and bytes, from Dask's options or ours."""
    if (cores and "cpus" in job_options) or (memory and "mem" in job_options):
        raise ValueError("give cores or cpus, and memory or mem, but not both")
    cpus = float(cores or job_options.get("cpus", processes))
    if "mem" in job_options:
        size = parse_size(str(job_options["mem"]))
    else:
        size = parse_bytes(memory) if memory else math.ceil(cpus) * 2**30
    return round(cpus / processes, 3), size // processes


def _scheduler_host(master: str | None, scheduler_options: dict[str, Any]) -> str:
    """Return the address on which the scheduler listens.

    By default it is this machine's address towards the master, which is on the agents' network.
    """
    if interface := scheduler_options.pop("interface"):
        return str(scheduler_options.get("host") or get_ip_interface(interface))
    if host := scheduler_options.get("host"):
        return str(host)
    with Operator(master) as operator:
        leader = operator.call(Call("GET_MASTER")).get_master
    assert leader and leader.master_info and leader.master_info.address
    return str(get_ip(leader.master_info.address.ip))


def _security(given: Security | bool | None, host: str) -> Security:
    """Return the security that was given, or by default TLS unless `host` is loopback."""
    if given is None:
        given = not _is_loopback(host)
    if isinstance(given, bool):
        return Security.temporary() if given else Security()
    return given


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _environment(security: Security) -> dict[str, str]:
    """Return the variable that carries the TLS keys. The queue never shows its value."""
    if not security.require_encryption:
        return {}
    given = {field: getattr(security, field) for field in _TLS_FIELDS}
    pems = {
        field: value if "\n" in value else read_user_text(value)
        for field, value in given.items()
        if value
    }
    return {SECURITY_VARIABLE: json.dumps(pems)}
