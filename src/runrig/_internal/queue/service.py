"""The queue's end of its channel: it starts the core, and passes each message on."""

import asyncio
import socket
from pathlib import Path

import msgspec

from runrig._internal.base.errors import ErrorCode, Refusal, StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.queue import channel
from runrig._internal.queue.core.spec.building import BadOption
from runrig._internal.queue.routes import Routes
from runrig._internal.queue.shell import MasterClient, QueueShell
from runrig._internal.queue.uploads import Uploads

_log = Logger(__name__)


class QueueService:
    """One life of the queue, from the master's first message until the channel closes."""

    def __init__(self) -> None:
        self.channel = channel.Channel[channel.ToQueue, channel.ToMaster](
            channel.ToQueue, self._receive
        )
        self._master = MasterClient(self.channel.send)
        self._records: dict[str, bytes] = {}
        self._shell: QueueShell | None = None
        self._routes: Routes | None = None
        self._start_failure = ""
        self._answering: set[asyncio.Task[None]] = set()

    async def serve(self, end: socket.socket) -> None:
        """Serve until the master hangs up."""
        await self.channel.open(end)
        try:
            await self.channel.closed.wait()
        finally:
            self.channel.abort("the queue has stopped")
            for task in self._answering:
                task.cancel()
            if self._shell:
                self._shell.close()

    def _receive(self, message: channel.ToQueue) -> None:
        match message:
            case channel.UserRequest():
                self._answering.add(task := asyncio.create_task(self._answer(message)))
                task.add_done_callback(self._answering.discard)
            case (
                channel.Authorized()
                | channel.Replicated()
                | channel.Explained()
                | channel.UsageRead()
            ):
                self._master.on_reply(message)
            case channel.Ping():
                if not self._start_failure:  # Silence has the master report it, and replace it.
                    self.channel.send(channel.Pong())
            case channel.Records(records):
                self._records |= records
            case channel.Start():
                self._start(message)
            case _ if self._shell:
                self._shell.handle(message)

    def _start(self, start: channel.Start) -> None:
        records, self._records = self._records, {}
        try:
            self._shell = QueueShell(start, records, self._master)
            uploads = Uploads(Path(start.snapshots_dir), self._shell.state, records)
        except StartupError as error:
            self._start_failure = f"{error}; restore the master's store from a backup"
            _log.error("The job queue cannot start: {}", self._start_failure)
            return
        self._routes = Routes(self._shell, uploads, self._master)

    async def _answer(self, request: channel.UserRequest) -> None:
        code, field = None, None
        try:
            if self._routes is None:
                raise Refusal(self._start_failure, ErrorCode.INTERNAL)
            body = msgspec.json.encode(await self._routes.answer(request))
        except Refusal as refusal:
            code, body = refusal.code, str(refusal).encode()
            if isinstance(refusal, BadOption):
                field = f"{refusal.position}/{refusal.option}"
        except Exception:
            _log.exception("Failed to answer /jobs/{}", request.route)
            code, body = ErrorCode.INTERNAL, b"The queue failed; the master's log has the cause"
        self.channel.send(channel.UserResponse(request.number, code, body, field))
