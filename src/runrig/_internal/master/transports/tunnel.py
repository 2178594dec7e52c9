"""The tunnel at `/agents/ID/PATH`: an agent's own endpoints, reached over its link.

Each request gets a channel in the link, on which the agent's HTTP server sees an ordinary
connection from the caller whom the master authenticated. So no agent's port need be reachable.
"""

import asyncio
import urllib.parse
from collections import deque
from collections.abc import Awaitable, Iterator, Mapping
from typing import cast

from runrig._internal.auth.acls import Caller
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.master.runtime import Runtime
from runrig._internal.net.http_client.protocol import NotHttp, ResponseParser, encode_request
from runrig._internal.net.http_server.messages import (
    TEXT,
    HttpRequest,
    HttpResponse,
    Reply,
    Streaming,
    Upgrade,
)
from runrig._internal.net.http_server.streams import Stream, chunk
from runrig.wire.codec import JSON

PATH = "/agents"
PROTOCOL = "runrig-tunnel"
_REQUEST_HEADERS = (b"content-type", b"accept", b"message-content-type", b"message-accept")
_ANSWER_HEADERS = ("content-disposition", "message-content-type", "allow")
# An agent must not be able to run a script as the master's page.
_INERT = {"Content-Security-Policy": "sandbox; default-src 'none'"}
_MAX_WHOLE_ANSWER_BYTES = 32 * 2**20


class Tunnel:
    """The handler of /agents. It proxies one request or, on an upgrade, splices the connection."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def __call__(self, request: HttpRequest) -> Reply | Awaitable[Reply]:
        _, _, rest = request.target.partition(f"{PATH}/".encode())
        quoted_id, _, target = rest.partition(b"/")
        agent_id = urllib.parse.unquote(quoted_id)
        if request.headers.get(b"upgrade") == PROTOCOL.encode():
            caller, agent = _SpliceEnd(), _SpliceEnd()
            caller.other, agent.other = agent, caller
            self._runtime.open_channel(agent_id, request.caller, agent)
            return Upgrade(PROTOCOL, caller)
        proxied = _ProxiedRequest(_encode(request.method, target, request.headers, request.body))
        self._runtime.open_channel(agent_id, request.caller, proxied)
        return proxied.reply


async def post(
    runtime: Runtime, agent_id: str, caller: Caller, path: str, body: bytes
) -> HttpResponse:
    """Send JSON to one of an agent's endpoints, and return its whole answer or raise `Refusal`."""
    headers = {b"content-type": JSON.encode(), b"accept": JSON.encode()}
    proxied = _ProxiedRequest(
        _encode(b"POST", path.lstrip("/").encode(), headers, body), may_stream=False
    )
    runtime.open_channel(agent_id, caller, proxied)
    try:
        return cast(HttpResponse, await proxied.reply)
    finally:
        proxied.abort()


def _encode(method: bytes, target: bytes, headers: Mapping[bytes, bytes], body: bytes) -> bytes:
    """Return the request as the agent is to get it, with only the headers that it needs."""
    passed = {name.decode(): _text(headers[name]) for name in _REQUEST_HEADERS if name in headers}
    fields = {"Host": "localhost", "Connection": "close", **passed}
    return encode_request(_text(method), f"/{_text(target)}", fields, body)


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


class _ProxiedRequest(asyncio.Protocol):
    """One request to an agent. A chunked answer is passed on no faster than it is read."""

    def __init__(self, request: bytes, *, may_stream: bool = True) -> None:
        self._may_stream = may_stream
        self.reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._request = request
        self._parser = ResponseParser()
        self._body = bytearray()
        self._stream: Stream | None = None
        self._pieces: deque[bytes] = deque()
        self._is_streaming = self._is_lost = self._is_sending = False

    def abort(self) -> None:
        self._channel.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._channel = cast(asyncio.Transport, transport)
        self._channel.write(self._request)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed(data)
        except NotHttp:
            self._channel.abort()
        self._take_parsed()
        if len(self._body) > _MAX_WHOLE_ANSWER_BYTES:
            self._channel.abort()
        self._pass_on()

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_lost = True
        if not self.reply.done():
            self.reply.set_exception(
                Refusal("The agent was lost before it answered", ErrorCode.UNAVAILABLE)
            )
        self._pass_on()

    def _take_parsed(self) -> None:
        """Queue what has come of the body, and set `reply` as soon as that can be done."""
        parser = self._parser
        is_chunked = parser.has_head and "transfer-encoding" in parser.headers
        if self._may_stream and is_chunked and not self.reply.done():
            self._is_streaming = True
            self.reply.set_result(Streaming(self._open, *self._type_and_headers()))
        pieces = parser.take_pieces()
        if not self._is_streaming:
            self._body += b"".join(pieces)
        elif pieces:
            self._pieces += pieces
            self._channel.pause_reading()
        if parser.is_complete and not self.reply.done():
            whole = HttpResponse(parser.status, bytes(self._body), *self._type_and_headers())
            self.reply.set_result(whole)

    def _type_and_headers(self) -> tuple[str, dict[str, str]]:
        headers = self._parser.headers
        passed = {name.title(): headers[name] for name in _ANSWER_HEADERS if name in headers}
        return headers.get("content-type", TEXT), passed | _INERT

    def _open(self, stream: Stream) -> None:
        self._stream = stream
        stream.on_close = self._channel.abort
        self._pass_on()

    def _pass_on(self) -> None:
        """Send what has come of a streamed answer, and end the stream when the answer has ended."""
        if self._stream is None or self._is_sending:
            return
        if self._pieces:
            self._is_sending = True
            self._stream.send_lazily(self._drain())
        elif self._parser.is_complete:
            self._stream.end()
        elif self._is_lost:
            self._stream.abort()  # Half an answer must not look like a whole one.

    def _drain(self) -> Iterator[bytes]:
        while self._pieces:
            yield chunk(self._pieces.popleft())
        self._is_sending = False
        self._channel.resume_reading()
        self._pass_on()


class _SpliceEnd(asyncio.Protocol):
    """One end of a spliced connection.

    The caller then speaks HTTP with the agent itself, so it can stream a request.
    """

    other: "_SpliceEnd"
    _transport: asyncio.Transport | None = None
    _is_lost = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.other._is_lost:
            self._transport.close()

    def data_received(self, data: bytes) -> None:
        if (transport := self.other._transport) and not transport.is_closing():
            transport.write(data)

    def pause_writing(self) -> None:
        if (transport := self.other._transport) and not transport.is_closing():
            transport.pause_reading()

    def resume_writing(self) -> None:
        if (transport := self.other._transport) and not transport.is_closing():
            transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_lost = True
        if transport := self.other._transport:
            transport.close()
