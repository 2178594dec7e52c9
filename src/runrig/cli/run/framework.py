"""A framework with one task."""

import asyncio
import getpass
import math
import os
from pathlib import Path

from runrig.cli.arguments import CommandError
from runrig.cli.run import handover, outcome
from runrig.cli.run.options import Job
from runrig.client import Scheduler, scalars, totals
from runrig.wire import mesos, states

_TASK_ID = mesos.TaskID("1")
_MB_PER_CPU = 1024
_LEAST_DEFAULT_MB = 128


class OneTask:
    """The client blocks, so each use of it has a thread, while the servers have the event loop."""

    def __init__(self, job: Job, master: str, patience: float) -> None:
        self._job = job
        info = mesos.FrameworkInfo(_user(), job.name, role=job.role)
        self._scheduler = Scheduler(
            info,
            master,
            acknowledge=False,
            timeout=patience,
            reconnect_timeout=0,
            heartbeat_timeout=patience,
        )
        self._events = self._scheduler.events()

    async def run(self, private: Path, interruptions: asyncio.Queue[int]) -> int:
        job = self._job
        with self._scheduler:
            offer = await asyncio.to_thread(self._first_offer)
            if not interruptions.empty():
                return outcome.SIGNALLED + interruptions.get_nowait()
            cpus, mem = _request(job, offer)
            with handover.offered(private, job.command, job.directory, _environment(job, cpus)):
                task = _task(
                    job, offer, handover.task_command(private), scalars(cpus=cpus, mem=mem)
                )
                await asyncio.to_thread(self._scheduler.launch, offer, [task])
                status, interruption = await self._end(interruptions)
            await asyncio.to_thread(self._scheduler.teardown)
        return outcome.SIGNALLED + interruption if interruption else outcome.exit_code(status)

    async def _end(self, interruptions: asyncio.Queue[int]) -> tuple[mesos.TaskStatus, int | None]:
        """The last status, and the first interruption. A second one cuts the task's grace short."""
        ended = asyncio.ensure_future(asyncio.to_thread(self._last_status))
        first = None
        while True:
            interrupted = asyncio.ensure_future(interruptions.get())
            await asyncio.wait([ended, interrupted], return_when=asyncio.FIRST_COMPLETED)
            if ended.done():
                interrupted.cancel()
                return ended.result(), first
            grace = 0 if first else None
            first = first or interrupted.result()
            await asyncio.to_thread(self._scheduler.kill, _TASK_ID, grace_seconds=grace)

    def _first_offer(self) -> mesos.Offer:
        for event in self._events:
            if event.offers and event.offers.offers:
                return event.offers.offers[0]
        raise CommandError("the master made no offer")

    def _last_status(self) -> mesos.TaskStatus:
        for event in self._events:
            if event.update:
                self._scheduler.acknowledge(status := event.update.status)
                if status.state in states.TERMINAL_TASK_STATES:
                    return status
        raise CommandError("the master did not say how the task ended")


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # No passwd entry, as in many containers.
        return str(os.getuid())


def _request(job: Job, offer: mesos.Offer) -> tuple[float, float]:
    """CPUs, and memory in MB. A default shrinks to what there is."""
    there = totals(offer.resources)
    cpus = job.cpus or min(1, there["cpus"])
    default_mem = min(max(cpus * _MB_PER_CPU, _LEAST_DEFAULT_MB), there["mem"])
    mem = job.mem_bytes / 2**20 if job.mem_bytes else default_mem
    if cpus > there["cpus"] or mem > there["mem"]:
        asked = f"--cpus {cpus:g}" if cpus > there["cpus"] else f"--mem {mem:.0f}M"
        raise CommandError(
            f"{asked} does not fit: this machine has {there['cpus']:g} CPUs"
            f" and {there['mem']:.0f}M of memory for tasks"
        )
    return cpus, mem


def _environment(job: Job, cpus: float) -> dict[str, str]:
    inherited = {"OMP_NUM_THREADS": str(math.ceil(cpus)), **os.environ}
    if os.path.realpath(inherited.get("PWD", "/")) != str(job.directory):
        inherited["PWD"] = str(job.directory)
    ours = {"RUNRIG_JOB": _TASK_ID.value, "RUNRIG_ATTEMPT": "1", "RUNRIG_CPUS": f"{cpus:g}"}
    return inherited | ours | job.variables


def _task(
    job: Job, offer: mesos.Offer, command: mesos.CommandInfo, resources: tuple[mesos.Resource, ...]
) -> mesos.TaskInfo:
    limit = mesos.DurationInfo(int(job.seconds * 1e9)) if job.seconds else None
    return mesos.TaskInfo(
        name=job.name,
        task_id=_TASK_ID,
        agent_id=offer.agent_id,
        resources=resources,
        command=command,
        max_completion_time=limit,
    )
