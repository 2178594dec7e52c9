"""The step of a launch that fetches a task's inputs, and how long it waits for them.

The task holds its resources meanwhile. While no master answers, nothing else could use them, so it
waits long. For another agent it waits only briefly, and not at all for one that is known to be
away: the launch is then dropped, and the queue starts other tasks before it tries this one again.
"""

import asyncio
import contextlib
import http
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from runrig._internal.agent.isolators.fetcher.uploads import RETRY_TIMEOUT
from runrig._internal.agent.isolators.interface import (
    Isolator,
    Launch,
    LaunchError,
    Waiting,
    is_machine_fault,
)
from runrig._internal.agent.isolators.job_inputs.download import Download, SourceAway
from runrig._internal.agent.isolators.job_inputs.draft import Draft
from runrig._internal.auth import task_login, task_variables
from runrig._internal.auth.login import Login
from runrig._internal.base.backoff import Backoff
from runrig._internal.base.logs import Logger
from runrig._internal.jobs.client.queue import QueueClient
from runrig._internal.net.address import Address
from runrig._internal.net.discovery.masters import Masters
from runrig._internal.net.errors import ClientError, Refused, Unreachable
from runrig._internal.net.link.leader_watcher import LeaderWatcher
from runrig.wire import mesos

SOURCE_TIMEOUT = 15.0  # Longer than an agent takes to restart, or to find a new master.
_FORGET_SECONDS = 120.0  # Longer than the queue's pause before the next attempt.
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 2.0
_MAX_THREADS = 256

_log = Logger(__name__)


class InputFetcher(Isolator):
    """Fills `$RUNRIG_IN` for each job's task that has inputs, or fails its launch."""

    def __init__(self, leader: LeaderWatcher | None) -> None:
        self._leader = leader
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "inputs")
        self._absences = _Absences()

    def prepare(self, launch: Launch) -> Waiting:
        job = launch.job
        return self._fetch(launch, job) if job and job.inputs and not launch.parent else None

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _fetch(self, launch: Launch, job: mesos.JobInfo) -> None:
        token = launch.environment[task_variables.TOKEN]
        try:
            with contextlib.closing(Draft(launch.sandbox, launch.account)) as draft:
                await self._keep_trying(Download(job.inputs, draft), token)
        except (ClientError, OSError) as error:
            failure = _launch_error(error)
            _log.warning("Container {container_id}: {}", failure, container_id=launch.id)
            raise failure from None

    async def _keep_trying(self, download: Download, token: str) -> None:
        backoff = Backoff(_FIRST_DELAY, _LONGEST_DELAY)
        failing_since = None
        while True:
            copied = download.copied
            try:
                return await self._try(download, token)
            except SourceAway as error:
                if self._absences.note(error) >= SOURCE_TIMEOUT:
                    raise (Refused(error.message) if error.has_left else error) from None
            except Unreachable:
                if failing_since is None or download.copied > copied:
                    failing_since = time.monotonic()
                if time.monotonic() - failing_since >= RETRY_TIMEOUT:
                    raise
            await asyncio.sleep(backoff.next_delay())

    async def _try(self, download: Download, token: str) -> None:
        """Run the download in a thread, which has stopped writing when this returns or raises."""
        queue = QueueClient(self._masters_for(token))
        work = asyncio.get_running_loop().run_in_executor(self._threads, download.run, queue)
        try:
            await asyncio.shield(work)
        except Refused as error:
            # The task may have been given up as lost, and that is no fault of its inputs.
            if error.status == http.HTTPStatus.UNAUTHORIZED:
                raise Unreachable("the master does not know the task") from None
            raise
        finally:
            queue.transport.abort()
            await asyncio.gather(work, return_exceptions=True)
            self._absences.clear(download.heard_from)
            download.heard_from.clear()

    def _masters_for(self, token: str) -> Masters:
        """Return the leading master, to be reached with the task's token."""
        if self._leader is None or self._leader.address is None:
            raise Unreachable("no master is known")
        masters = self._leader.masters

        def login(host: str, port: int) -> Login:
            return task_login.with_token(token, masters.login_at(Address(host, port)).tls)

        return Masters(str(self._leader.address), login)


class _Absence(NamedTuple):
    """When an agent first and last failed to deliver results, in monotonic time."""

    first: float
    last: float
    has_left: bool


class _Absences:
    """The agents that are failing to deliver results, so that only the first tasks wait for one."""

    def __init__(self) -> None:
        self._by_agent: dict[str, _Absence] = {}

    def note(self, error: SourceAway) -> float:
        """Record a failure, and return for how many seconds its agent has failed in that way."""
        now = time.monotonic()
        self._by_agent = {
            agent_id: absence
            for agent_id, absence in self._by_agent.items()
            if now - absence.last < _FORGET_SECONDS
        }
        known = self._by_agent.get(error.agent_id)
        first = known.first if known and known.has_left == error.has_left else now
        self._by_agent[error.agent_id] = _Absence(first, now, error.has_left)
        return now - first

    def clear(self, agent_ids: Iterable[str]) -> None:
        for agent_id in agent_ids:
            self._by_agent.pop(agent_id, None)


def _launch_error(error: ClientError | OSError) -> LaunchError:
    """Return the launch's failure. Its reason tells the queue whether to try again, and where."""
    cause = f"cannot write it ({error.strerror})" if isinstance(error, OSError) else error.message
    message = f"Cannot fill $RUNRIG_IN: {cause}"
    if isinstance(error, Unreachable):
        return LaunchError(message, "REASON_AGENT_DISCONNECTED")
    if is_machine_fault(error):
        return LaunchError(message, machine_fault=True)
    return LaunchError(message, "REASON_TASK_INVALID")
