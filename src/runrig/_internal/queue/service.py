"""The queue's end of its link to the master."""

import asyncio
import itertools
import socket
from pathlib import Path

import msgspec

from runrig._internal.base.errors import ErrorCode, Refusal, StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.queue import channel
from runrig._internal.queue.core import ticks
from runrig._internal.queue.core.requests import retention
from runrig._internal.queue.core.spec.building import BadOption
from runrig._internal.queue.routes import Routes
from runrig._internal.queue.shell import QueueShell
from runrig._internal.queue.uploads import Uploads

_log = Logger(__name__)


class Service:
    def __init__(self) -> None:
        self.link = channel.Link[channel.ToQueue](channel.ToQueue, self._receive)
        self._records: dict[str, bytes] = {}
        self._shell: QueueShell | None = None
        self._routes: Routes | None = None
        self._damage = ""  # Why it could not start.
        self._answering: set[asyncio.Task[None]] = set()
        self._checks: dict[int, asyncio.Future[channel.Authorized]] = {}
        self._numbers = itertools.count()
        self._replications: dict[int, asyncio.Future[str | None]] = {}

    async def serve(self, end: socket.socket) -> None:
        """Until the master hangs up."""
        await self.link.open(end)
        try:
            await self.link.closed.wait()
        finally:
            self.link.close()
            for task in self._answering:
                task.cancel()
            if self._shell:
                self._shell.close()

    def _receive(self, message: channel.ToQueue) -> None:
        match message:
            case channel.UserRequest():
                self._answering.add(task := asyncio.create_task(self._answer(message)))
                task.add_done_callback(self._answering.discard)
            case channel.Committed(failure) if self._shell:
                ticks.stored(self._shell.enter(), failure)
            case channel.Authorized(number) if not (future := self._checks.pop(number)).done():
                future.set_result(message)
            case channel.Replicated(number, failure):
                if not (replication := self._replications.pop(number)).done():
                    replication.set_result(failure)
            case channel.Ping() if not self._damage:  # Or else it is to be reported, and replaced.
                self.link.send(channel.Pong())
            case channel.Keep(seconds_by_role) if self._shell:
                retention.set_keep(self._shell.enter(), seconds_by_role)
            case channel.Records(records):
                self._records |= records
            case channel.Start():
                self._start(message)

    def _start(self, start: channel.Start) -> None:
        records, self._records = self._records, {}
        try:
            self._shell = QueueShell(start, records, self.link.send, self._replicate)
            uploads = Uploads(Path(start.snapshots_dir), self._shell.enter, records)
        except StartupError as error:
            self._damage = f"{error}; restore the master's store from a backup"
            _log.error("The job queue cannot start: {}", self._damage)
            return
        self._routes = Routes(self._shell, uploads, self._check)

    async def _answer(self, request: channel.UserRequest) -> None:
        number = request.number
        try:
            if self._routes is None:
                raise Refusal(self._damage, ErrorCode.INTERNAL)
            response = channel.UserResponse(
                number, None, msgspec.json.encode(await self._routes.answer(request))
            )
        except Refusal as refusal:
            field = (
                f"{refusal.position}/{refusal.option}" if isinstance(refusal, BadOption) else None
            )
            response = channel.UserResponse(number, refusal.code, str(refusal).encode(), field)
        except Exception:
            _log.exception("Failed to answer /jobs/{}", request.route)
            response = channel.UserResponse(
                number, ErrorCode.INTERNAL, b"The queue failed; the master's log has the cause"
            )
        self.link.send(response)

    def _replicate(self) -> asyncio.Future[str | None]:
        number = next(self._numbers)
        future = self._replications[number] = asyncio.get_running_loop().create_future()
        self.link.send(channel.Replicate(number))
        return future

    def _check(self, check: channel.Authorize) -> asyncio.Future[channel.Authorized]:
        future = self._checks[check.number] = asyncio.get_running_loop().create_future()
        self.link.send(check)
        return future
