"""Running the job queue for as long as this master leads, and passing /jobs to it."""

import asyncio
import contextlib
import functools
import itertools
import socket
import sys
import time
from collections.abc import AsyncIterator, Mapping

from runrig._internal.auth.acls import Caller
from runrig._internal.base.backoff import Backoff
from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.errors import ErrorCode, Refusal, StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.jobs.api import FIELD_HEADER, FORMAT_VERSION
from runrig._internal.jobs.ids import UPLOAD_ID
from runrig._internal.master.config import MasterConfig
from runrig._internal.master.core.framework_validation import check_role
from runrig._internal.master.leadership import Term
from runrig._internal.master.queue_watch import PING_SECONDS, QueueWatch
from runrig._internal.master.replication.leader import ReplicationLeader
from runrig._internal.master.replication.replica import REPLICA_ERRORS
from runrig._internal.master.replication.replicator import Replicator, upload_reply
from runrig._internal.net.http_server.guard import Access
from runrig._internal.net.http_server.messages import Reply, Request, Response, http_status
from runrig._internal.net.http_server.routes import Router, path_parts
from runrig._internal.queue import channel as link
from runrig._internal.queue import history_store, upload_records
from runrig._internal.scheduling.roles import Quota
from runrig._internal.store.interface import StoreError, Writes
from runrig._internal.store.namespace import Namespace

MAX_REQUESTS_AT_ONCE = 10_000
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 5.0
_EXIT_SECONDS = 5.0  # A process that waits for a dead disk outlives even SIGKILL.
_JSON = "application/json"
_NO_JOBS = Response(200, b'{"jobs":[],"total":0}', _JSON)
_RESTARTING = link.UserResponse(0, ErrorCode.UNAVAILABLE, b"The job queue is restarting; try again")
_Link = link.Link[link.ToMaster]
_log = Logger(__name__)


@contextlib.asynccontextmanager
async def host_queue(
    config: MasterConfig,
    port: int,
    term: Term,
    replicator: Replicator,
    router: Router,
    quotas: Mapping[str, Quota],
) -> AsyncIterator[QueueWatch]:
    """`quotas` is the allocator's own, which changes in place."""
    records = await Namespace.open(term.committer, "jobs", FORMAT_VERSION)
    replication = (
        ReplicationLeader(replicator, term, config.zk_session_timeout)
        if config.keeps_files
        else None
    )
    host = _Host(config, port, records, quotas, replication)
    router.add("/jobs", host.answer, ("GET", "POST"), access=Access.USER)
    # The first release's agents fetch without a credential.
    # The 128 random bits in the name are the secret.
    router.add("/jobs/snapshots", host.snapshot, ("GET", "HEAD"), access=Access.PUBLIC)
    if await records.page("meta"):
        host.start()
    try:
        yield host.watch
    finally:
        await host.stop()


class _Host:
    def __init__(
        self,
        config: MasterConfig,
        port: int,
        records: Namespace,
        quotas: Mapping[str, Quota],
        replication: ReplicationLeader | None,
    ) -> None:
        self.watch = QueueWatch()
        self._replication = replication
        self._replications: set[asyncio.Task[None]] = set()
        self._keep_sent: link.Keep | None = None
        self._config, self._port, self._records = config, port, records
        self._quotas, self._quotas_seen, self._quota_version = quotas, dict(quotas), 0
        self._snapshots = config.work_dir / upload_records.DIRECTORY_NAME
        self._keeper: asyncio.Task[None] | None = None
        self._link: _Link | None = None  # While a queue is there.
        self._numbers = itertools.count()
        self._unsent: list[link.UserRequest] = []
        self._pending: dict[int, tuple[Caller, asyncio.Future[link.UserResponse]]] = {}

    def start(self) -> None:
        self._keeper = self._keeper or asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        await cancel_and_wait(self._keeper)
        if self._replication:
            await self._replication.close()
        self._fail_pending()

    async def answer(self, request: Request) -> Reply:
        parts = path_parts(request)
        route, caller = "/".join(parts[parts.index("jobs") + 1 :]), request.caller
        if not (self._keeper or route or request.method != b"GET"):
            return _NO_JOBS
        if len(self._pending) >= MAX_REQUESTS_AT_ONCE:
            raise Refusal(
                f"The job queue already has {MAX_REQUESTS_AT_ONCE} requests", ErrorCode.TOO_MANY
            )
        self.start()
        self._look_at_quotas()
        message = link.UserRequest(
            next(self._numbers),
            request.method.decode(),
            route,
            request.query,
            request.body,
            caller.principal,
            caller.is_operator,
            caller.may_all("view_tasks"),
            caller.may_all("run_tasks") and caller.may_all("register_frameworks"),
            self._quota_version,
        )
        future: asyncio.Future[link.UserResponse] = asyncio.get_running_loop().create_future()
        self._pending[message.number] = caller, future
        if self._link:
            self._link.send(message)
        else:
            self._unsent.append(message)
        if (response := await future).error is None:
            return Response(200, response.body, _JSON)
        headers = {FIELD_HEADER: response.field} if response.field else None
        return Response(http_status(response.error), response.body + b"\n", headers=headers)

    def snapshot(self, request: Request) -> Reply:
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

    def _look_at_quotas(self) -> None:
        if self._quotas != self._quotas_seen:
            self._quotas_seen, self._quota_version = dict(self._quotas), self._quota_version + 1
            if self._link and self._keep_message() != self._keep_sent:
                self._send_keep(self._link)

    def _keep_message(self) -> link.Keep:
        keeps = {role: quota.keep for role, quota in self._quotas.items()}
        return link.Keep({role: seconds for role, seconds in keeps.items() if seconds is not None})

    def _send_keep(self, channel: _Link) -> None:
        self._keep_sent = self._keep_message()
        channel.send(self._keep_sent)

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
            self._look_at_quotas()
            if self._link is None:
                self.watch.missed()
            elif self.watch.pinged():
                _log.error("The job queue has stopped answering, and is killed")
                self._link.close()
            else:
                self._link.send(link.Ping())

    async def _run_once(self) -> None:
        """A queue writes only through its link, so it is fenced from the moment that closes."""
        if self._replication:
            await self._replication.begin()
        ours, theirs = socket.socketpair()
        channel: _Link = link.Link(link.ToMaster, lambda m: self._receive(channel, m))
        await channel.open(ours)
        run = _in_this_process if self._config.queue_in_process else _as_a_child
        try:
            async with run(theirs):
                try:
                    await self._send_records(channel)
                    channel.send(self._start_message())
                    self._send_keep(channel)
                    channel.send(link.Ping())
                    for request in self._unsent:
                        channel.send(request)
                    self._link, self._unsent = channel, []
                    await channel.closed.wait()
                finally:
                    self._link = None
        finally:
            channel.close()
            for replication in self._replications:
                replication.cancel()

    async def _send_records(self, channel: _Link) -> None:
        await self._records.commit({})  # After whatever the last queue wrote.
        last, count, size = "", 0, 0
        uploads: dict[str, upload_records.UploadRecord] = {}
        while page := await self._records.page("", last):
            channel.send(link.Records(page))
            last = next(reversed(page))
            count, size = count + len(page), size + sum(map(len, page.values()))
            uploads |= upload_records.records_in(page)
        if self._replication:
            await self._replication.set_uploads(uploads)
        self.watch.started(count, size)

    def _start_message(self) -> link.Start:
        config = self._config
        scheme = "https" if config.guard.tls else "http"
        return link.Start(
            f"{scheme}://{'127.0.0.1' if config.ip == '0.0.0.0' else config.ip}:{self._port}",
            config.guard.queue_credential().as_json(),
            str(self._snapshots),
            str(config.work_dir / history_store.FILE_NAME) if config.keeps_files else "",
            config.lease_seconds,
        )

    def _receive(self, channel: _Link, message: link.ToMaster) -> None:
        match message:
            case link.Commit(writes):
                self._records.submit(writes, functools.partial(self._committed, channel, writes))
            case link.Pong():
                self.watch.answered()
            case link.UserResponse(number) if number in self._pending:
                if not (future := self._pending.pop(number)[1]).done():
                    future.set_result(message)
            case link.Authorize(number, questions) if number in self._pending:
                caller = self._pending[number][0]
                channel.send(link.Authorized(number, [self._refusal(caller, q) for q in questions]))
            case link.Replicate(number):
                self._replications.add(
                    task := asyncio.create_task(self._replicate(channel, number))
                )
                task.add_done_callback(self._replications.discard)
            case link.Log(level, logger, text, fields):
                Logger(logger).log(level, "{}", text, **fields)

    def _committed(self, channel: _Link, writes: Writes, failure: StoreError | None) -> None:
        if self._replication and not failure:
            self._replication.committed(writes)
        channel.send(link.Committed(str(failure) if failure else None))

    async def _replicate(self, channel: _Link, number: int) -> None:
        failure = None
        try:
            if self._replication:
                await self._replication.replicate()
        except REPLICA_ERRORS as error:
            failure = str(error)
        channel.send(link.Replicated(number, failure))

    def _refusal(self, caller: Caller, question: link.Permission) -> tuple[ErrorCode, str] | None:
        right, target = question
        try:
            if right == "register_frameworks":
                check_role(self._config.core_settings(), target)
            caller.require(right, target)
        except Refusal as refusal:
            return refusal.code, str(refusal)
        return None

    def _fail_pending(self) -> None:
        pending, self._pending, self._unsent = self._pending, {}, []
        for _, future in pending.values():
            if not future.done():
                future.set_result(_RESTARTING)


@contextlib.asynccontextmanager
async def _as_a_child(end: socket.socket) -> AsyncIterator[None]:
    """It ends by itself when the link closes, as it does if the master is killed."""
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
    from runrig._internal.queue.service import Service  # Other masters never load it.

    serving = asyncio.create_task(Service().serve(end))
    try:
        yield
    finally:
        await cancel_and_wait(serving)
