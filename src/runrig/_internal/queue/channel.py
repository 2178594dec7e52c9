"""The queue's one connection: a private socket to the master that started it.

It carries users' requests, the queue's commits, its scheduler calls and events, changes to agents
and roles, and its questions to agents. The queue has no other way to act, so it is fenced from the
moment that the socket closes. Those messages that go straight into the queue's core are defined in
`core/model/messages.py`, and the rest here.
"""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import msgspec

from runrig._internal.auth.acls import Users
from runrig._internal.base.errors import ErrorCode
from runrig._internal.jobs import api
from runrig._internal.jobs.usage_query import UsageQuery
from runrig._internal.net.messaging import MessageConnection
from runrig._internal.queue.core.model.messages import AgentQuestion, Message, QueueEvent
from runrig.wire import mesos
from runrig.wire.master import Response
from runrig.wire.scheduler import Call

# An action of the ACLs, and the role or the user that it is for.
Permission = tuple[Literal["register_frameworks", "run_tasks"], str]
_Received = TypeVar("_Received")
_Sent = TypeVar("_Sent")


# From the master


class Records(Message, frozen=True):
    """Some of what is stored. `Start` follows the last."""

    records: dict[str, bytes]


class Notify(msgspec.Struct, frozen=True):
    """The master's flags for notifications."""

    command: str | None = None
    url: str | None = None
    timeout: float = 0.0
    cluster: str | None = None


class Start(Message, frozen=True):
    """Starts the core, from the records so far. All agents and quotas follow it."""

    principal: str
    snapshots_dir: str
    history_path: str = ""  # Of the `HistoryStore`, or empty for one in memory.
    lease_seconds: float = 0.0  # The longest that an agent's tasks run on unheard.
    task_key: bytes = b""  # With which to sign tasks' tokens.
    notify: Notify = Notify()


class UserRequest(Message, frozen=True):
    """An HTTP request under /jobs, whose sender the master has authenticated."""

    number: int
    method: str
    route: str  # What follows /jobs/.
    query: dict[str, str]
    body: bytes
    principal: str | None
    is_operator: bool
    hidden: Users  # Whose jobs the sender may not see at all.
    private: Users  # Of whose jobs they may see at most the outline.
    runs_all: bool  # As any user, and in any role that the master has.
    task: str | None = None  # The id of the attempt from within which it says that it is sent.


class Ping(Message, frozen=True):
    """Sent every second. A queue that stops answering is replaced."""


class Authorized(Message, frozen=True):
    """The reply to `Authorize`."""

    number: int
    refusals: list[tuple[ErrorCode, str] | None]  # One for each permission.


class Replicated(Message, frozen=True):
    """The reply to `Replicate`."""

    number: int
    failure: str | None


class Explained(Message, frozen=True):
    """The reply to `Explain`. It has no reasons if the master refused, as before a subscription."""

    number: int
    reasons: list[Response.Explain.Reason]


class UsageRead(Message, frozen=True):
    """The reply to `ReadUsage`: the report, or else why there is none."""

    number: int
    report: api.Usage | None
    refusal: tuple[ErrorCode, str] | None = None


# From the queue


class UserResponse(Message, frozen=True):
    """The reply to `UserRequest`."""

    number: int
    error: ErrorCode | None
    body: bytes  # JSON, or the text of a refusal.
    field: str | None = None  # The position of the job at fault, and its option.


class Commit(Message, frozen=True):
    """Writes to the queue's part of the store. None deletes. The reply is `Committed`."""

    writes: dict[str, bytes | None]


class Subscribe(Message, frozen=True):
    """Begins a subscription. The queue sends it only while it has none."""

    info: mesos.FrameworkInfo


class SchedulerCallBatch(Message, frozen=True):
    """Calls of the scheduler API, to be made in order. Only a refusal is reported."""

    calls: list[Call]


class Authorize(Message, frozen=True):
    """Asks whether the sender of a `UserRequest` has these permissions."""

    number: int
    request_number: int
    permissions: list[Permission]


class Replicate(Message, frozen=True):
    """Has the standbys fetch the uploads and the history that this master now has."""

    number: int


class Explain(Message, frozen=True):
    """Asks why one of the queue's requests gets no offer."""

    number: int
    framework_id: str
    request: mesos.Request


class ReadUsage(Message, frozen=True):
    """Asks for usage and budgets, as the sender of a `UserRequest` may see them."""

    number: int
    request_number: int
    query: UsageQuery
    hidden: Users


class Pong(Message, frozen=True):
    """The reply to `Ping`."""


class Log(Message, frozen=True):
    """An entry for the master's log."""

    level: int
    logger: str
    text: str
    fields: dict[str, str]


Reply = Authorized | Replicated | Explained | UsageRead
ToQueue = Records | Start | UserRequest | Ping | Reply | QueueEvent
ToMaster = (
    UserResponse
    | Commit
    | Subscribe
    | SchedulerCallBatch
    | AgentQuestion
    | Authorize
    | Replicate
    | Explain
    | ReadUsage
    | Pong
    | Log
)


class Channel(MessageConnection[_Received, _Sent]):
    """One end of the socket. A sender that can wait does so while `is_backed_up`."""

    def __init__(
        self,
        received: Any,
        on_message: Callable[[_Received], None],
        on_drained: Callable[[], None] = lambda: None,
    ) -> None:
        """`received` is `ToQueue` or `ToMaster`."""
        self.closed = asyncio.Event()
        self.is_backed_up = False
        self._on_drained = on_drained
        super().__init__(msgspec.msgpack.Decoder(received), on_message, lambda _: self.closed.set())

    async def open(self, end: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)

    def pause_writing(self) -> None:
        self.is_backed_up = True

    def resume_writing(self) -> None:
        self.is_backed_up = False
        self._on_drained()
