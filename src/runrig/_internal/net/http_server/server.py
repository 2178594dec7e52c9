"""An HTTP/1.1 server on the llhttp parser.

The parser's callbacks queue whole requests, and `_serve` answers them in order. A handler that need
not wait is called directly and its reply is written at once, with no task or future: a cluster's
task costs the master several calls, and that is where a web framework would spend its time. An
awaitable or a stream holds up the connection's later requests until it is done. A body in RecordIO
is the exception to whole requests: it is handed over as it arrives.

No client can hold up the others. Each connection parses and answers a bounded amount in one
iteration of the event loop, and reading pauses while it is behind. `ConnectionLimiter` bounds what
all of them hold together.

A handler refuses by raising `Refusal`. Any other exception is logged, and answered with 500.
"""

import asyncio
import errno
import os
import socket
from collections import deque
from collections.abc import Awaitable
from typing import cast

import httptools

from runrig._internal.auth import local_users
from runrig._internal.auth.acls import NOBODY
from runrig._internal.base.errors import ErrorCode, Refusal, StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.net.http_server.guard import Guard, Unauthenticated
from runrig._internal.net.http_server.limiter import ConnectionLimiter
from runrig._internal.net.http_server.messages import (
    Awaited,
    Handler,
    HttpRequest,
    HttpResponse,
    Incoming,
    Reply,
    Sliced,
    Streaming,
    Upgrade,
    head,
    http_status,
)
from runrig._internal.net.http_server.streams import DEAD_PEER_SECONDS, Stream, chunk
from runrig._internal.net.http_server.tls_listener import TlsListener

MAX_BODY_BYTES = 32 * 2**20
MAX_HEAD_BYTES = 64 * 2**10
MAX_HEADERS = 256
MAX_UNAUTHENTICATED_BODY_BYTES = 64 * 2**10

_REQUESTS_PER_ITERATION = 32
_BYTES_PER_ITERATION = 16 * 2**10  # Of small requests or chunks; a body of known length is cheap.
_LINGER_SECONDS = 5.0
_CHUNKED = {"Transfer-Encoding": "chunked"}
_CLOSING = b"Connection: close\r\n\r\n"  # Ends the head of the answer to a streamed request.
_BODY_TOO_LARGE = f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB"
_HEAD_TOO_LARGE = f"The request line and headers are over the limit of {MAX_HEAD_BYTES >> 10} KiB"
_log = Logger(__name__)


class HttpServer:
    """A listening port, whose requests go to `handler`. That may be replaced at any time."""

    def __init__(self, guard: Guard | None = None) -> None:
        self.guard = guard or Guard()
        self.handler: Handler = lambda _: HttpResponse.text(503, "The server is starting")
        self.limiter = ConnectionLimiter()

    async def listen(self, ip: str, port: int) -> int:
        """Start listening, and return the port, which the kernel chooses if `port` is 0."""
        try:
            listening = socket.create_server((ip, port), backlog=4096)
        except OSError as error:
            advice = "raise `ulimit -n`" if error.errno == errno.EMFILE else "change --ip or --port"
            cause = os.strerror(error.errno or 0).lower()
            raise StartupError(f"cannot listen on {ip}:{port} ({cause}); {advice}") from None
        # Connections inherit these. The first also ends one whose client has stopped reading.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, DEAD_PEER_SECONDS * 1000)
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._listener: TlsListener | asyncio.Server
        if tls := self.guard.tls:
            self._listener = TlsListener(
                listening,
                self.new_connection,
                tls,
                self.guard.allow_plain,
                self.limiter.most_handshakes,
            )
        else:
            self._listener = await asyncio.get_running_loop().create_server(
                self.new_connection, sock=listening, backlog=4096
            )
        return int(listening.getsockname()[1])

    def new_connection(self) -> asyncio.Protocol:
        return _ServerConnection(self)

    def close(self) -> None:
        self._listener.close()
        self.limiter.close()


class _ServerConnection(asyncio.Protocol):
    """One client's connection."""

    def __init__(self, server: HttpServer) -> None:
        self._server = server
        self._parser = httptools.HttpRequestParser(self)
        self._uid: int | None = None
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._body = bytearray()
        self._in_head = True
        self._head_size = 0
        self._head_bytes = 0  # Of a head, or of the framing and trailers after a chunk.
        self._requests: deque[tuple[HttpRequest, bool]] = deque()
        self._keep_alive = True
        self._answering: asyncio.Future[None] | Stream | None = None
        self._unparsed = b""
        self._body_left = 0
        self._incoming: Incoming | None = None
        self._next_tick: asyncio.Handle | None = None
        self._is_unauthenticated, self._in_message, self._holding = True, False, False
        self._refused = self._subscribed = self._writing_paused = self._reading_paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if self._server.guard.trusted_uids is not None:
            self._uid = local_users.uid_at_other_end(transport.get_extra_info("socket"))
        self._server.limiter.join(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.limiter.leave(self)
        if self._incoming:
            self._incoming.end(broken=True)
        if isinstance(self._answering, Stream):
            self._answering.connection_lost()

    def eof_received(self) -> bool:
        # A client may stop sending and still wait for its answer. A subscriber that does has left.
        self._keep_alive = False
        if self._incoming:
            self._incoming.end(broken=True)
        return bool(self._answering) and not self._subscribed and self._can_half_close

    @property
    def _can_half_close(self) -> bool:
        return self.transport.get_extra_info("ssl_object") is None

    @property
    def is_busy(self) -> bool:
        return bool(self._answering or self._requests)

    def pause_writing(self) -> None:
        self._writing_paused = True
        if isinstance(self._answering, Stream):
            self._answering.pause_writing()

    def resume_writing(self) -> None:
        self._writing_paused = False
        if isinstance(self._answering, Stream):
            self._answering.resume_writing()
        else:
            self._serve()

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        if self._unparsed:  # It was under way when reading was paused.
            self._unparsed += data
            return
        if len(data) > (most := _BYTES_PER_ITERATION + self._body_left):
            data, self._unparsed = data[:most], data[most:]
        try:
            self._parse(data)
        except httptools.HttpParserError as error:
            cause = error.__context__
            self.refuse(
                cause if isinstance(cause, Refusal) else Refusal(f"This is not HTTP/1.1: {error}")
            )
        if self._in_message and not (self._refused or self._incoming):
            self._holding = True
            self._server.limiter.hold(self, self._head_bytes + self._head_size + len(self._body))
        self._serve()

    def _parse(self, data: bytes) -> None:
        while data and not self._refused:
            self._head_bytes += len(data)
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._restart_after_upgrade() + data[upgrade.args[0] :]
        if self._head_bytes > MAX_HEAD_BYTES:
            self.refuse(Refusal(_HEAD_TOO_LARGE, ErrorCode.HEADERS_TOO_LARGE))

    def _restart_after_upgrade(self) -> bytes:
        """Start a new parser after a request with Upgrade, and return what it must parse again.

        The parser skips the body of such a request, and Java's client asks for HTTP/2 in all of its
        own. So unless it is a GET, the request's head is parsed again without its Upgrade.
        """
        request = self._requests[-1][0]
        self._incoming = None
        self._parser = httptools.HttpRequestParser(self)
        if request.method == b"CONNECT":
            self.refuse(Refusal("CONNECT is not supported", ErrorCode.WRONG_METHOD))
        if request.method in (b"CONNECT", b"GET"):
            return b""
        self._requests.pop()
        fields = [b"%b: %b" % item for item in request.headers.items() if item[0] != b"upgrade"]
        return b"\r\n".join(
            [b"%b %b HTTP/1.1" % (request.method, request.target), *fields, b"\r\n"]
        )

    # Called by the parser

    def on_url(self, piece: bytes) -> None:
        self._in_message = True
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_head:  # Not a trailer.
            self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        headers = self._headers
        self._in_head = False
        if len(headers) > MAX_HEADERS:
            raise Refusal(
                f"A request may have at most {MAX_HEADERS} headers", ErrorCode.HEADERS_TOO_LARGE
            )
        if self._head_bytes > MAX_HEAD_BYTES:  # A rough count, which may include the body.
            size = len(self._target) + sum(map(len, (*headers, *headers.values())))
            if size > MAX_HEAD_BYTES:
                raise Refusal(_HEAD_TOO_LARGE, ErrorCode.HEADERS_TOO_LARGE)
        self._head_size, self._head_bytes = self._head_bytes, 0
        self._body_left = int(headers.get(b"content-length", 0))
        if headers.get(b"content-type", b"").lower().startswith(b"application/recordio"):
            self._incoming, self._body_left = Incoming(self._pace_reading), 0
            method = self._parser.get_method()
            request = HttpRequest(method, self._target, headers, b"", incoming=self._incoming)
            self._requests.append((request, False))
        elif self._body_left > MAX_UNAUTHENTICATED_BODY_BYTES:
            self._allow_body(self._body_left)
        if b"expect" in headers and not self._answering:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, piece: bytes) -> None:
        self._head_bytes = 0
        if self._incoming:
            self._incoming.feed(piece)
            return
        self._body += piece
        if self._body_left:
            self._body_left -= len(piece)
        elif len(self._body) > MAX_UNAUTHENTICATED_BODY_BYTES:
            self._allow_body(len(self._body))

    def _allow_body(self, size: int) -> None:
        """Refuse a large body if it is over the limit, or if its sender has not authenticated."""
        guard = self._server.guard
        if not (guard.open_to_unauthenticated or guard.identify(self._headers)):
            raise Unauthenticated(self._headers)
        if size > MAX_BODY_BYTES:
            raise Refusal(_BODY_TOO_LARGE, ErrorCode.TOO_LARGE)

    def on_message_complete(self) -> None:
        if self._incoming:
            self._incoming.end()
            self._incoming = None
        else:
            parser = self._parser
            request = HttpRequest(
                parser.get_method(), self._target, self._headers, bytes(self._body)
            )
            self._requests.append((request, parser.should_keep_alive()))
        if self._holding:
            self._server.limiter.release(self)
        self._in_message = self._holding = False
        self._target, self._headers, self._in_head, self._head_bytes = b"", {}, True, 0
        self._body.clear()

    # Answering

    def _serve(self) -> None:
        requests, transport = self._requests, self.transport
        for _ in range(_REQUESTS_PER_ITERATION):
            if not requests or self._answering or self._writing_paused or transport.is_closing():
                break
            request, self._keep_alive = requests.popleft()
            request.uid = self._uid
            try:
                reply = self._server.handler(request)
            except Exception as error:
                reply = _failure_response(request, error)
            if self._is_unauthenticated and request.caller is not NOBODY:
                self._is_unauthenticated = False
                self._server.limiter.unauthenticated.pop(self, None)
            if isinstance(reply, Reply):
                self._send(request, reply)
            else:
                self._answering = asyncio.ensure_future(self._send_when_ready(request, reply))
        if requests or self._unparsed or self._incoming or self._reading_paused:
            self._pace_reading()

    def _pace_reading(self) -> None:
        """Pause reading while requests are waiting, and go on with them in the next iteration."""
        if self.transport.is_closing():
            return
        if self._requests:
            blocked = bool(self._answering or self._writing_paused)
        else:
            blocked = bool(self._incoming and self._incoming.is_full)
        behind = bool(self._requests or self._unparsed)
        if behind and not blocked and self._next_tick is None:
            self._next_tick = asyncio.get_running_loop().call_soon(self._tick)
        if (paused := behind or blocked) != self._reading_paused:
            self._reading_paused = paused
            if paused:
                self.transport.pause_reading()
            else:
                self.transport.resume_reading()

    def _tick(self) -> None:
        self._next_tick = None
        if self._requests or not self._unparsed:
            self._serve()
        elif not self.transport.is_closing():
            data, self._unparsed = self._unparsed, b""
            self.data_received(data)

    async def _send_when_ready(self, request: HttpRequest, pending: Awaitable[Reply]) -> None:
        try:
            reply = await pending
        except Exception as error:
            reply = _failure_response(request, error)
        self._answering = None
        self._send(request, reply)
        self._serve()

    def _send(self, request: HttpRequest, reply: Reply) -> None:
        if isinstance(reply, HttpResponse):
            start = reply.head[:-2] + _CLOSING if request.incoming else reply.head
            self._write_last(start if request.method == b"HEAD" else start + reply.body)
        elif isinstance(reply, Sliced | Awaited) and request.method == b"HEAD":
            self._write_last(head(200, reply.content_type, reply.headers))
        elif isinstance(reply, Upgrade):
            fields = {"Connection": "upgrade", "Upgrade": reply.name, **reply.headers}
            self._write(head(101, None, fields))
            self._server.limiter.leave(self)
            self._requests.clear()
            self._unparsed = b""
            if self._reading_paused:
                self._reading_paused = False
                self.transport.resume_reading()
            self.transport.set_protocol(reply.protocol)
            reply.protocol.connection_made(self.transport)
        else:
            self._stream(reply)

    def _stream(self, reply: Sliced | Awaited | Streaming) -> None:
        self._write(head(200, reply.content_type, _CHUNKED | reply.headers))
        stream = self._answering = Stream(self.transport, self._finish_stream)
        if self._writing_paused:
            stream.pause_writing()
        if isinstance(reply, Streaming):
            self._subscribed = True
            reply.on_open(stream)
        elif isinstance(reply, Awaited):
            stream.send_awaited(reply.slices)
        else:
            stream.send_lazily(data and chunk(data) for data in reply.slices)
            stream.end()

    def _finish_stream(self) -> None:
        self._answering, self._subscribed = None, False
        if self._keep_alive:
            self._serve()
        else:
            self.transport.close()

    def _write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def _write_last(self, data: bytes) -> None:
        """Write the end of an answer."""
        self._write(data)
        if self._incoming and not self._keep_alive:
            self._hang_up()
        elif not self._keep_alive:
            self.transport.close()

    def refuse(self, refusal: Refusal) -> None:
        """Answer with a refusal that no handler made, and hang up."""
        if self._answering:
            self.transport.abort()
        response = _refusal_response(refusal, {"Connection": "close"})
        self._write(response.head + response.body)
        self._hang_up()

    def _hang_up(self) -> None:
        """Stop serving, but read on for a while, so that a client in mid-send sees the answer."""
        self._refused, self._head_bytes, self._unparsed = True, 0, b""
        self._target, self._headers = b"", {}
        self._requests.clear()
        self._body.clear()
        self._server.limiter.release(self)
        if self._incoming:
            self._incoming.end(broken=True)
            self._incoming = None
        if not self.transport.is_closing():
            self._pace_reading()
            if self._can_half_close:
                self.transport.write_eof()
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.transport.close)


def _refusal_response(refusal: Refusal, headers: dict[str, str]) -> HttpResponse:
    challenge = refusal.headers if isinstance(refusal, Unauthenticated) else {}
    return HttpResponse.text(http_status(refusal.code), str(refusal), headers | challenge)


def _failure_response(request: HttpRequest, error: Exception) -> HttpResponse:
    if isinstance(error, Refusal):
        return _refusal_response(error, {})
    _log.error("Failed to answer {!r}", request.target.partition(b"?")[0][:200], exc_info=error)
    return HttpResponse.text(500, "The server failed to answer; its log has the cause")
