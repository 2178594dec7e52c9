"""Accepting connections on a port that speaks TLS, and perhaps plain HTTP too.

The event loop's own TLS server neither tells the two apart nor bounds the handshakes under way.
"""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable

from runrig._internal.net.http_server.messages import HttpResponse

HANDSHAKE_SECONDS = 30.0
_TLS_RECORD = b"\x16"
_NEEDS_TLS = HttpResponse.text(
    400,
    "This port speaks TLS; use https://, or give the cluster's CA in RUNRIG_CA or the credential",
    {"Connection": "close"},
)


class TlsListener:
    """Accepts connections, and tells TLS from plain HTTP by the first byte.

    With `most_handshakes` under way, a new one ends the oldest.
    """

    def __init__(
        self,
        listening: socket.socket,
        new_connection: Callable[[], asyncio.Protocol],
        context: ssl.SSLContext,
        allow_plain: bool,
        most_handshakes: int,
    ) -> None:
        self._listening = listening
        self._new_connection = new_connection
        self._context = context
        self._allow_plain = allow_plain
        self._most_handshakes = most_handshakes
        self._loop = asyncio.get_running_loop()
        self._handshakes: dict[asyncio.Task[None], None] = {}  # Oldest first.
        listening.setblocking(False)
        self._accepting = self._loop.create_task(self._accept())

    def close(self) -> None:
        self._accepting.add_done_callback(lambda _: self._listening.close())
        for task in (self._accepting, *self._handshakes):
            task.cancel()

    async def _accept(self) -> None:
        while True:
            try:
                peer, _ = await self._loop.sock_accept(self._listening)
            except OSError:  # No descriptor is free, or the client has already gone.
                await asyncio.sleep(0.05)
                continue
            if len(self._handshakes) >= self._most_handshakes:
                oldest = next(iter(self._handshakes))
                del self._handshakes[oldest]
                oldest.cancel()
            task = self._loop.create_task(self._handshake(peer))
            self._handshakes[task] = None
            task.add_done_callback(lambda done: self._handshakes.pop(done, None))

    async def _handshake(self, peer: socket.socket) -> None:
        """Hand the socket to the event loop, in TLS or plain, or else refuse and close it."""
        with peer, contextlib.suppress(OSError):
            await self._readable(peer)
            if peer.recv(1, socket.MSG_PEEK) == _TLS_RECORD:
                await self._loop.connect_accepted_socket(
                    self._new_connection,
                    peer,
                    ssl=self._context,
                    ssl_handshake_timeout=HANDSHAKE_SECONDS,
                )
            elif self._allow_plain:
                await self._loop.connect_accepted_socket(self._new_connection, peer)
            else:
                await self._refuse_plain(peer)

    async def _readable(self, peer: socket.socket) -> None:
        ready = asyncio.Event()
        self._loop.add_reader(peer, ready.set)
        try:
            await ready.wait()
        finally:
            self._loop.remove_reader(peer)

    async def _refuse_plain(self, peer: socket.socket) -> None:
        async with asyncio.timeout(1):  # To close with its request unread would lose the answer.
            await self._loop.sock_sendall(peer, _NEEDS_TLS.head + _NEEDS_TLS.body)
            peer.shutdown(socket.SHUT_WR)
            while await self._loop.sock_recv(peer, 2**16):
                await asyncio.sleep(0)
