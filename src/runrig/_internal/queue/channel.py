"""The private socket between the master and its queue: MessagePack, with a length before each."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar, cast

import msgspec

from runrig._internal.base.errors import ErrorCode

Permission = tuple[Literal["register_frameworks", "run_tasks", "view_tasks"], str]


class _Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Records(_Message, frozen=True):
    """Some of what is stored. `Start` follows the last."""

    records: dict[str, bytes]


class Start(_Message, frozen=True):
    master: str
    credential: str
    snapshots_dir: str
    history_path: str = ""  # Of the `HistoryStore`, or empty for one in memory.
    lease_seconds: float = 0.0  # The longest that an agent's tasks run on unheard.


class UserRequest(_Message, frozen=True):
    number: int
    method: str
    route: str  # What follows /jobs/.
    query: dict[str, str]
    body: bytes
    principal: str | None
    is_operator: bool
    sees_all: bool
    runs_all: bool  # As any user, and in any role that the master has.
    quota_version: int  # While it stays the same, so do the roles' limits.


class UserResponse(_Message, frozen=True):
    number: int
    error: ErrorCode | None
    body: bytes  # JSON, or the text of a refusal.
    field: str | None = None


class Commit(_Message, frozen=True):
    writes: dict[str, bytes | None]


class Committed(_Message, frozen=True):
    failure: str | None


class Authorize(_Message, frozen=True):
    """Whether the sender of a request may use these roles, run as these users, or see theirs."""

    number: int
    questions: list[Permission]


class Authorized(_Message, frozen=True):
    number: int
    refusals: list[tuple[ErrorCode, str] | None]  # One for each question.


class Ping(_Message, frozen=True):
    """Sent every second. A queue that stops answering is replaced."""


class Pong(_Message, frozen=True):
    pass


class Keep(_Message, frozen=True):
    """The roles that set `keep`. Sent after `Start`, and whenever it changes."""

    seconds_by_role: dict[str, float]


class Replicate(_Message, frozen=True):
    """Have the standbys fetch the uploads and the history that this master now has."""

    number: int


class Replicated(_Message, frozen=True):
    number: int
    failure: str | None


class Log(_Message, frozen=True):
    level: int
    logger: str
    text: str
    fields: dict[str, str]


ToQueue = Records | Start | UserRequest | Committed | Authorized | Ping | Keep | Replicated
ToMaster = UserResponse | Commit | Authorize | Log | Pong | Replicate
_Received = TypeVar("_Received")


class Link(asyncio.Protocol, Generic[_Received]):
    def __init__(self, received: Any, on_message: Callable[[_Received], None]) -> None:
        self._decode = msgspec.msgpack.Decoder(received).decode
        self._on_message = on_message
        self._buffer = bytearray()
        self.closed = asyncio.Event()

    async def open(self, end: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
            message = self._decode(buffer[4:end])
            del buffer[:end]
            self._on_message(message)

    def send(self, message: ToQueue | ToMaster) -> None:
        if not self._transport.is_closing():
            frame = msgspec.msgpack.encode(message)
            self._transport.write(len(frame).to_bytes(4) + frame)

    def close(self) -> None:
        self._transport.abort()
