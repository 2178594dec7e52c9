"""Running the job queue for as long as this master leads, and passing /jobs to it."""

import asyncio
import contextlib
import itertools
import logging
import os
import re
import socket
import sys
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path

from runrig._acls import Caller
from runrig._allocation.roles import Quota
from runrig._errors import Refusal
from runrig._master.config import MasterConfig
from runrig._master.core.framework_validation import check_role
from runrig._server.guard import Access
from runrig._server.messages import Reply, Request, Response, Sliced
from runrig._server.routes import Router, path_parts
from runrig._store import Committer, Namespace, StoreError
from runrig.jobs._api import FIELD_HEADER, FORMAT_VERSION
from runrig.jobs._queue import link

MAX_REQUESTS_AT_ONCE = 10_000
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 5.0
_SLICE_BYTES = 256 * 2**10
_JSON = "application/json"
_NO_JOBS = Response(200, b'{"jobs":[],"total":0}', _JSON)
_RESTARTING = link.Response(0, 503, b"The job queue is restarting; try again")
_log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def host_queue(
    config: MasterConfig,
    port: int,
    committer: Committer,
    router: Router,
    quotas: Mapping[str, Quota],
) -> AsyncIterator[None]:
    """`quotas` is the allocator's own, which changes in place."""
    records = await Namespace.open(committer, "jobs", FORMAT_VERSION)
    host = _Host(config, port, records, quotas)
    router.add("/jobs", host.answer, ("GET", "POST"), access=Access.USER)
    # An agent's fetcher has no credential. The 128 random bits in the name are the secret.
    router.add("/jobs/snapshots", host.snapshot, ("GET", "HEAD"), access=Access.PUBLIC)
    if await records.page("meta"):
        host.start()
    try:
        yield
    finally:
        await host.stop()


class _Host:
    def __init__(
        self, config: MasterConfig, port: int, records: Namespace, quotas: Mapping[str, Quota]
    ) -> None:
        self._config, self._port, self._records = config, port, records
        self._quotas, self._quotas_seen, self._quota_version = quotas, dict(quotas), 0
        self._snapshots = config.work_dir / "snapshots"
        self._keeper: asyncio.Task[None] | None = None
        self._link: link.Link[link.ToMaster] | None = None  # While a queue is there.
        self._numbers = itertools.count()
        self._unsent: list[link.Request] = []
        self._pending: dict[int, tuple[Caller, asyncio.Future[link.Response]]] = {}

    def start(self) -> None:
        self._keeper = self._keeper or asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        if self._keeper:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
        self._fail_pending()

    async def answer(self, request: Request) -> Reply:
        parts = path_parts(request)
        route, caller = "/".join(parts[parts.index("jobs") + 1 :]), request.caller
        if not (self._keeper or route or request.method != b"GET"):
            return _NO_JOBS
        if len(self._pending) >= MAX_REQUESTS_AT_ONCE:
            raise Refusal(f"The job queue already has {MAX_REQUESTS_AT_ONCE} requests", 429)
        self.start()
        if self._quotas != self._quotas_seen:
            self._quotas_seen, self._quota_version = dict(self._quotas), self._quota_version + 1
        message = link.Request(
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
        future: asyncio.Future[link.Response] = asyncio.get_running_loop().create_future()
        self._pending[message.number] = caller, future
        if self._link:
            self._link.send(message)
        else:
            self._unsent.append(message)
        if (response := await future).status == 200:
            return Response(200, response.body, _JSON)
        headers = {FIELD_HEADER: response.field} if response.field else None
        return Response(response.status, response.body + b"\n", headers=headers)

    def snapshot(self, request: Request) -> Reply:
        name = path_parts(request)[-1]
        if not (
            re.fullmatch(r"[0-9a-f]{32}\.tar\.gz", name) and os.path.isfile(self._snapshots / name)
        ):
            raise Refusal("This master has no such upload; retry the job with --send", 404)
        return Sliced(_slices(self._snapshots / name), "application/gzip")

    async def _keep_running(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            started = time.monotonic()
            try:
                await self._run_once()
                _log.error("The job queue has ended, and is started again")
            except (OSError, StoreError) as error:
                _log.error("Cannot start the job queue: %s", error)
            self._fail_pending()
            lasted = time.monotonic() - started > _LONGEST_PAUSE_SECONDS
            pause = _FIRST_PAUSE_SECONDS if lasted else min(2 * pause, _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(pause)

    async def _run_once(self) -> None:
        """A queue writes only through its link, so it is fenced from the moment that closes."""
        ours, theirs = socket.socketpair()
        channel: link.Link[link.ToMaster] = link.Link(
            link.ToMaster, lambda m: self._receive(channel, m)
        )
        await channel.open(ours)
        run = _in_this_process if self._config.queue_in_process else _as_a_child
        try:
            async with run(theirs):
                await self._send_records(channel)
                channel.send(self._start_message())
                for request in self._unsent:
                    channel.send(request)
                self._link, self._unsent = channel, []
                await channel.closed.wait()
        finally:
            self._link = None
            channel.close()

    async def _send_records(self, channel: link.Link[link.ToMaster]) -> None:
        await self._records.commit({})  # After whatever the last queue wrote.
        last = ""
        while page := await self._records.page("", last):
            channel.send(link.Records(page))
            last = next(reversed(page))

    def _start_message(self) -> link.Start:
        config = self._config
        scheme = "https" if config.guard.tls else "http"
        host = config.effective_hostname if config.guard.tls else config.advertised_ip
        return link.Start(
            f"{scheme}://{'127.0.0.1' if config.ip == '0.0.0.0' else config.ip}:{self._port}",
            config.guard.queue_credential().as_json(),
            f"{scheme}://{host}:{config.advertised_port(self._port)}/jobs/snapshots",
            str(self._snapshots),
            "" if config.registry == "in_memory" else str(config.work_dir / "history.db"),
            config.lease_seconds,
        )

    def _receive(self, channel: link.Link[link.ToMaster], message: link.ToMaster) -> None:
        match message:
            case link.Commit(writes):
                self._records.submit(
                    writes,
                    lambda failure: channel.send(link.Committed(str(failure) if failure else None)),
                )
            case link.Response(number) if number in self._pending:
                if not (future := self._pending.pop(number)[1]).done():
                    future.set_result(message)
            case link.Check(number, questions) if number in self._pending:
                caller = self._pending[number][0]
                channel.send(link.Checked(number, [self._refusal(caller, q) for q in questions]))
            case link.Replicate(number):
                channel.send(link.Replicated(number, None))
            case link.Log(level, logger, template, arguments):
                logging.getLogger(logger).log(level, template, *arguments)

    def _refusal(self, caller: Caller, question: link.Question) -> tuple[int, str] | None:
        right, target = question
        try:
            if right == "register_frameworks":
                check_role(self._config, target)
            caller.require(right, target)
        except Refusal as refusal:
            return refusal.status, str(refusal)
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
            *(sys.executable, "-P", "-m", "runrig.jobs._queue", str(end.fileno())),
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
        await child.wait()


@contextlib.asynccontextmanager
async def _in_this_process(end: socket.socket) -> AsyncIterator[None]:
    from runrig.jobs._queue.service import Service  # Other masters never load it.

    serving = asyncio.create_task(Service().serve(end))
    try:
        yield
    finally:
        serving.cancel()
        await asyncio.wait([serving])


def _slices(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while piece := file.read(_SLICE_BYTES):
            yield piece
