"""Running the job queue for as long as this master leads, and passing /jobs to it.

The queue is a child process, so that its work and its faults hold up no other framework. It is
started again whenever it ends or stops answering. `queue_connection.py` serves each life of it.
"""

import asyncio
import contextlib
import itertools
import socket
import sys
import time
from collections.abc import AsyncIterator

from runrig._internal.auth import task_login
from runrig._internal.auth.acls import QUEUE_PRINCIPAL
from runrig._internal.base.backoff import Backoff
from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.errors import ErrorCode, Refusal, StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.jobs.api import FIELD_HEADER, FORMAT_VERSION
from runrig._internal.jobs.ids import UPLOAD_ID
from runrig._internal.master.config import MasterConfig
from runrig._internal.master.leadership import Term
from runrig._internal.master.replication.leader import ReplicationLeader
from runrig._internal.master.replication.replica import REPLICA_ERRORS
from runrig._internal.master.replication.replicator import Replicator, upload_reply
from runrig._internal.master.runtime import Runtime
from runrig._internal.master.transports.queue_connection import PendingRequests, QueueConnection
from runrig._internal.master.transports.queue_watch import PING_SECONDS, QueueWatch
from runrig._internal.master.transports.task_callers import TaskCallers
from runrig._internal.net.http_server.guard import Access
from runrig._internal.net.http_server.messages import HttpRequest, HttpResponse, Reply, http_status
from runrig._internal.net.http_server.routes import Router, path_parts
from runrig._internal.queue import channel, history_store, upload_records
from runrig._internal.queue.core.model.messages import HistoryMerged
from runrig._internal.store.namespace import Namespace

MAX_REQUESTS_AT_ONCE = 10_000
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 5.0
_EXIT_SECONDS = 5.0  # A process that waits for a dead disk outlives even SIGKILL.
_JSON = "application/json"
_TASK_HEADER = task_login.TASK_HEADER.lower().encode()
_NO_JOBS = HttpResponse(200, b'{"jobs":[],"total":0}', _JSON)
_RESTARTING = channel.UserResponse(
    0, ErrorCode.UNAVAILABLE, b"The job queue is restarting; try again"
)
_log = Logger(__name__)


@contextlib.asynccontextmanager
async def host_queue(
    config: MasterConfig, term: Term, replicator: Replicator, router: Router, runtime: Runtime
) -> AsyncIterator[QueueWatch]:
    """Serve /jobs for one term. The queue starts now if it has records, and else at first need."""
    records = await Namespace.open(term.committer, "jobs", FORMAT_VERSION)
    replication = (
        ReplicationLeader(replicator, term, config.zk_session_timeout)
        if config.keeps_files
        else None
    )
    meta = (await records.page("meta")).get("meta")
    callers = TaskCallers(runtime, meta)
    host = _Host(config, runtime, records, replication, callers.key)
    router.add("/jobs", host.answer, ("GET", "POST"), access=Access.USER)
    # The first release's agents fetch without a credential.
    # The 128 random bits in the name are the secret.
    router.add("/jobs/snapshots", host.snapshot, ("GET", "HEAD"), access=Access.PUBLIC)
    if meta is not None:
        host.start()
    router.guard.find_task = callers
    try:
        yield host.watch
    finally:
        router.guard.find_task = None
        await host.stop()


class _Host:
    """Keeps a queue running, and passes users' requests to it."""

    def __init__(
        self,
        config: MasterConfig,
        runtime: Runtime,
        records: Namespace,
        replication: ReplicationLeader | None,
        task_key: bytes,
    ) -> None:
        self._task_key = task_key
        self.watch = QueueWatch()
        self._config, self._runtime = config, runtime
        self._records, self._replication = records, replication
        self._snapshots = config.work_dir / upload_records.DIRECTORY_NAME
        self._keeper: asyncio.Task[None] | None = None
        self._connection: QueueConnection | None = None  # While a queue has started.
        self._numbers = itertools.count()
        self._unsent: list[channel.UserRequest] = []
        self._pending: PendingRequests = {}
        if replication:
            replication.on_history_merged = self._on_history_merged

    def start(self) -> None:
        self._keeper = self._keeper or asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        await cancel_and_wait(self._keeper)
        if self._replication:
            await self._replication.close()
        self._fail_pending()

    async def answer(self, request: HttpRequest) -> Reply:
        """Pass a request under /jobs to the queue, starting that if need be."""
        parts = path_parts(request)
        route, caller = "/".join(parts[parts.index("jobs") + 1 :]), request.caller
        if not (self._keeper or route or request.method != b"GET"):
            return _NO_JOBS
        if len(self._pending) >= MAX_REQUESTS_AT_ONCE:
            raise Refusal(
                f"The job queue already has {MAX_REQUESTS_AT_ONCE} requests", ErrorCode.TOO_MANY
            )
        self.start()
        message = channel.UserRequest(
            next(self._numbers),
            request.method.decode(),
            route,
            request.query,
            request.body,
            caller.principal,
            caller.is_operator,
            caller.others_kept_from("view_tasks", "view_queue"),
            caller.others_kept_from("view_tasks"),
            caller.may_all("run_tasks") and caller.may_all("register_frameworks"),
            caller.task or request.headers.get(_TASK_HEADER, b"").decode("latin-1") or None,
        )
        future: asyncio.Future[channel.UserResponse] = asyncio.get_running_loop().create_future()
        self._pending[message.number] = caller, future
        if self._connection:
            self._connection.post(message)
        else:
            self._unsent.append(message)
        if (response := await future).error is None:
            return HttpResponse(200, response.body, _JSON)
        headers = {FIELD_HEADER: response.field} if response.field else None
        return HttpResponse(http_status(response.error), response.body + b"\n", headers=headers)

    def snapshot(self, request: HttpRequest) -> Reply:
        """Serve an upload to an agent, without the queue."""
        name = path_parts(request)[-1]
        upload_id = name.removesuffix(upload_records.SUFFIX)
        if upload_id != name and UPLOAD_ID.fullmatch(upload_id):
            if reply := upload_reply(self._snapshots, upload_id):
                return reply
            if self._keeper and not self.watch.has_answered:  # It may have one in its store.
                raise Refusal("The job queue is starting; try again", ErrorCode.UNAVAILABLE)
            if self._replication and self._replication.may_yet_come(upload_id):
                raise Refusal(
                    "This master lacks the upload, but another may bring it", ErrorCode.UNAVAILABLE
                )
        raise Refusal(
            "No master has that upload any more; retry the job with --send", ErrorCode.NOT_FOUND
        )

    def _on_history_merged(self) -> None:
        if self._connection:
            self._connection.post(HistoryMerged())

    async def _keep_running(self) -> None:
        backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        pinging = asyncio.create_task(self._keep_pinging())
        try:
            while True:
                started = time.monotonic()
                try:
                    await self._run_once()
                    _log.error("The job queue has ended, and is started again")
                except (StartupError, *REPLICA_ERRORS) as error:
                    _log.error("Cannot start the job queue: {}", error)
                self.watch.ended()
                self._fail_pending()
                if time.monotonic() - started > _LONGEST_PAUSE_SECONDS:
                    backoff.reset()
                await asyncio.sleep(backoff.next_delay())
        finally:
            pinging.cancel()

    async def _keep_pinging(self) -> None:
        while True:
            await asyncio.sleep(PING_SECONDS)
            if self._connection is None:
                self.watch.missed()
            elif self.watch.pinged():
                _log.error("The job queue has stopped answering, and is killed")
                self._connection.channel.abort("it has stopped answering")
            else:
                self._connection.channel.send(channel.Ping())

    async def _run_once(self) -> None:
        """Run one queue until its channel closes. It writes only through that, so is fenced."""
        if self._replication:
            await self._replication.begin()
        ours, theirs = socket.socketpair()
        connection = QueueConnection(
            self._runtime, self._records, self._replication, self._pending, self.watch.answered
        )
        await connection.channel.open(ours)
        run = _in_this_process if self._config.queue_in_process else _as_a_child
        try:
            async with run(theirs):
                try:
                    await self._send_records(connection)
                    connection.start(self._start_message())
                    for request in self._unsent:
                        connection.post(request)
                    self._connection, self._unsent = connection, []
                    await connection.channel.closed.wait()
                finally:
                    self._connection = None
                    connection.close()
        finally:
            connection.close()

    async def _send_records(self, connection: QueueConnection) -> None:
        await self._records.commit({})  # After whatever the last queue wrote.
        last, count, size = "", 0, 0
        uploads: dict[str, upload_records.UploadRecord] = {}
        while page := await self._records.page("", last):
            connection.channel.send(channel.Records(page))
            last = next(reversed(page))
            count, size = count + len(page), size + sum(map(len, page.values()))
            uploads |= upload_records.records_in(page)
        if self._replication:
            await self._replication.set_uploads(uploads)
        self.watch.started(count, size)

    def _start_message(self) -> channel.Start:
        config = self._config
        history = str(config.work_dir / history_store.FILE_NAME) if config.keeps_files else ""
        notify = channel.Notify(
            config.notify_command, config.notify_url, config.notify_timeout, config.cluster
        )
        return channel.Start(
            QUEUE_PRINCIPAL,
            str(self._snapshots),
            history,
            config.lease_seconds,
            self._task_key,
            notify,
        )

    def _fail_pending(self) -> None:
        """Tell all who wait for an answer to try again."""
        for _, future in self._pending.values():
            if not future.done():
                future.set_result(_RESTARTING)
        self._pending.clear()
        self._unsent.clear()


@contextlib.asynccontextmanager
async def _as_a_child(end: socket.socket) -> AsyncIterator[None]:
    """Run the queue as a process. It exits when the channel closes, so with its master."""
    with end:
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "runrig._internal.queue", str(end.fileno())),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.DEVNULL,
            pass_fds=[end.fileno()],
            start_new_session=True,
        )
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(child.wait(), _EXIT_SECONDS)


@contextlib.asynccontextmanager
async def _in_this_process(end: socket.socket) -> AsyncIterator[None]:
    """Run the queue on this event loop, which saves `run --local` an interpreter's start."""
    from runrig._internal.queue.service import QueueService  # Other masters never load it.

    serving = asyncio.create_task(QueueService().serve(end))
    try:
        yield
    finally:
        await cancel_and_wait(serving)
