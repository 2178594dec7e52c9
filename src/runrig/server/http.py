"""An HTTP/1.1 server on the llhttp parser. Handlers that need not wait are called directly."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable
from typing import cast

import httptools

from runrig.errors import Refusal, StartupError
from runrig.server.messages import (
    Handler,
    Reply,
    Request,
    Response,
    Sliced,
    Streaming,
    Upgrade,
    head,
)
from runrig.server.streams import Stream, chunk

MAX_BODY_BYTES = 32 * 2**20
MAX_HEAD_BYTES = 64 * 2**10

_LINGER_SECONDS = 5.0
_CHUNKED = {"Transfer-Encoding": "chunked"}
_BODY_TOO_LARGE = f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB"
_HEAD_TOO_LARGE = f"The request line and headers are over the limit of {MAX_HEAD_BYTES >> 10} KiB"
_log = logging.getLogger(__name__)


class HttpServer:
    """Idle connections stay open, because some clients never retry."""

    def __init__(self) -> None:
        self.handler: Handler = lambda _: Response.text(503, "The server is starting")
        self.connections: set[_Connection] = set()

    async def listen(self, ip: str, port: int) -> int:
        """Return the port, which the kernel chooses if `port` is 0."""
        try:
            self._listener = await asyncio.get_running_loop().create_server(
                lambda: _Connection(self), ip, port, reuse_address=True, backlog=4096
            )
        except OSError as error:
            cause = error.strerror or error
            raise StartupError(
                f"cannot listen on {ip}:{port} ({cause}); change --ip or --port"
            ) from None
        if not self._listener.sockets:  # The loop passes over a socket that it cannot make.
            raise StartupError(f"cannot open a socket for {ip}:{port}; raise `ulimit -n`")
        return int(self._listener.sockets[0].getsockname()[1])

    def close(self) -> None:
        self._listener.close()
        for connection in list(self.connections):
            connection.transport.close()


class _Connection(asyncio.Protocol):
    def __init__(self, server: HttpServer) -> None:
        self._server = server
        self._parser = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._body = bytearray()
        self._in_head = True
        self._head_bytes = 0  # Of a head, or of the framing and trailers after a chunk.
        self._requests: deque[tuple[Request, bool]] = deque()
        self._keep_alive = True
        self._answering: asyncio.Future[None] | Stream | None = None
        self._refused = self._subscribed = self._writing_paused = self._reading_paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        if isinstance(self._answering, Stream):
            self._answering.connection_lost()

    def eof_received(self) -> bool:
        # A client may stop sending and still wait for its answer. A subscriber that does has left.
        self._keep_alive = False
        return bool(self._answering) and not self._subscribed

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
        try:
            self._parse(data)
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._refuse(
                cause if isinstance(cause, Refusal) else Refusal(f"This is not HTTP/1.1: {error}")
            )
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
            self._refuse(Refusal(_HEAD_TOO_LARGE, 431))

    def _restart_after_upgrade(self) -> bytes:
        """The parser skips the body of such a request, and Java's client asks for HTTP/2 in all.

        So return the request's head without its Upgrade, to be parsed again.
        """
        request = self._requests[-1][0]
        self._parser = httptools.HttpRequestParser(self)
        if request.method == b"CONNECT":
            self._refuse(Refusal("CONNECT is not supported", 405))
        if request.method in (b"CONNECT", b"GET"):
            return b""
        self._requests.pop()
        fields = [b"%b: %b" % item for item in request.headers.items() if item[0] != b"upgrade"]
        return b"\r\n".join(
            [b"%b %b HTTP/1.1" % (request.method, request.target), *fields, b"\r\n"]
        )

    # Called by the parser

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_head:  # Not a trailer.
            self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        headers = self._headers
        self._in_head = False
        if self._head_bytes > MAX_HEAD_BYTES:  # A rough count, which may include the body.
            size = len(self._target) + sum(map(len, (*headers, *headers.values())))
            if size > MAX_HEAD_BYTES:
                raise Refusal(_HEAD_TOO_LARGE, 431)
        self._head_bytes = 0
        if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            raise Refusal(_BODY_TOO_LARGE, 413)
        if b"expect" in headers and not self._answering:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, piece: bytes) -> None:
        self._head_bytes = 0
        self._body += piece
        if len(self._body) > MAX_BODY_BYTES:
            raise Refusal(_BODY_TOO_LARGE, 413)

    def on_message_complete(self) -> None:
        parser = self._parser
        request = Request(parser.get_method(), self._target, self._headers, bytes(self._body))
        self._requests.append((request, parser.should_keep_alive()))
        self._target, self._headers, self._in_head, self._head_bytes = b"", {}, True, 0
        self._body.clear()

    # Answering

    def _serve(self) -> None:
        requests, transport = self._requests, self.transport
        while requests and not (self._answering or self._writing_paused or transport.is_closing()):
            request, self._keep_alive = requests.popleft()
            try:
                reply = self._server.handler(request)
            except Exception as error:
                reply = _failure(request, error)
            if isinstance(reply, Reply):
                self._send(request, reply)
            else:
                self._answering = asyncio.ensure_future(self._send_when_ready(request, reply))
        if bool(requests) != self._reading_paused and not transport.is_closing():
            self._reading_paused = bool(requests)
            transport.pause_reading() if requests else transport.resume_reading()

    async def _send_when_ready(self, request: Request, pending: Awaitable[Reply]) -> None:
        try:
            reply = await pending
        except Exception as error:
            reply = _failure(request, error)
        self._answering = None
        self._send(request, reply)
        self._serve()

    def _send(self, request: Request, reply: Reply) -> None:
        if isinstance(reply, Response):
            self._write_last(reply.head if request.method == b"HEAD" else reply.head + reply.body)
        elif isinstance(reply, Sliced) and request.method == b"HEAD":
            self._write_last(head(200, reply.content_type, reply.headers))
        elif isinstance(reply, Upgrade):
            self._write(head(101, None, {"Connection": "upgrade", "Upgrade": reply.name}))
            self._server.connections.discard(self)
            self._requests.clear()
            self.transport.set_protocol(reply.protocol)
            reply.protocol.connection_made(self.transport)
        else:
            self._stream(reply)

    def _stream(self, reply: Sliced | Streaming) -> None:
        self._write(head(200, reply.content_type, _CHUNKED | reply.headers))
        stream = self._answering = Stream(self.transport, self._finish_stream)
        if self._writing_paused:
            stream.pause_writing()
        if isinstance(reply, Streaming):
            self._keep_alive, self._subscribed = False, True
            reply.on_open(stream)
        else:
            stream.send_lazily(data and chunk(data) for data in reply.slices)
            stream.end()

    def _finish_stream(self) -> None:
        self._answering = None
        if self._keep_alive:
            self._serve()
        else:
            self.transport.close()

    def _write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def _write_last(self, data: bytes) -> None:
        """Write the end of an answer."""
        if not self.transport.is_closing():
            self.transport.write(data)
        if not self._keep_alive:
            self.transport.close()

    def _refuse(self, refusal: Refusal) -> None:
        """Answer and hang up, but go on reading so that a client in mid-send sees the answer."""
        self._refused, self._head_bytes = True, 0
        self._requests.clear()
        self._body.clear()
        if self._answering or self.transport.is_closing():
            self.transport.abort()
            return
        response = Response.text(refusal.status, str(refusal), {"Connection": "close"})
        self.transport.write(response.head + response.body)
        self.transport.write_eof()
        asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.transport.close)


def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        return Response.text(error.status, str(error))
    _log.error("Failed to answer %r", request.target[:200], exc_info=error)
    return Response.text(500, "The server failed to answer; its log has the cause")
