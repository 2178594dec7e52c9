"""HTTP and TCP checks, made from inside a task's network."""

import asyncio
import contextlib
import functools
import socket
import ssl
import string
from collections.abc import AsyncIterator, Callable
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from runrig._internal.agent.core import events
from runrig._internal.agent.core.effects import ProbeNetwork
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.agent.task_network import socket_of
from runrig._internal.net.http_client.asynchronous import AsyncResponse, TransferError
from runrig._internal.net.http_client.protocol import encode_request

NewSocket = Callable[[socket.AddressFamily], socket.socket]

_LOOPBACK = {"127.0.0.1": "127.0.0.1", "localhost": "127.0.0.1", "::1": "::1"}
_PORTS = {"http": 80, "https": 443}
_MOST_REDIRECTS = 10


class NetworkProbes:
    """Carries out the core's `ProbeNetwork` effects, and reports each result as an event."""

    def __init__(
        self, find: Callable[[str], Launch | None], on_event: Callable[[events.Event], None]
    ) -> None:
        self._find, self._on_event = find, on_event
        self._running: set[asyncio.Task[None]] = set()

    def start(self, effect: ProbeNetwork) -> None:
        if launch := self._find(effect.container_id):  # Otherwise it is ending.
            self._running.add(task := asyncio.create_task(self._answer(effect, launch)))
            task.add_done_callback(self._running.discard)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def _answer(self, effect: ProbeNetwork, launch: Launch) -> None:
        status = failure = None
        try:
            async with asyncio.timeout(effect.timeout):
                status = await probe(effect.url, functools.partial(socket_of, launch))
        except TimeoutError:
            pass
        except (OSError, ValueError) as error:
            failure = f"{effect.url[:200]}: {error}"
        self._on_event(events.ProbeAnswered(effect.effect_id, status, failure))


async def probe(url: str, new_socket: NewSocket) -> int:
    """Return the URL's HTTP status, or 0 for a tcp:// address that accepts.

    Redirects are followed within the task's loopback, and nowhere else. Raises OSError or
    ValueError.
    """
    if url.startswith("tcp:"):
        async with _connection(urlsplit(url), new_socket):
            return 0
    for _ in range(_MOST_REDIRECTS):
        status, location = await _get(urlsplit(url), new_socket)
        target = urlsplit(url := urljoin(url, location))
        is_near = target.hostname in _LOOPBACK and target.scheme in _PORTS
        if not (300 <= status < 400 and location and is_near):
            return status
    raise ValueError("too many redirects")


async def _get(url: SplitResult, new_socket: NewSocket) -> tuple[int, str]:
    """Return the status and the Location of the answer to a GET."""
    target = quote((url.path or "/") + (f"?{url.query}" if url.query else ""), string.punctuation)
    host = quote(url.netloc, string.punctuation)
    headers = {"Host": host, "Accept": "*/*", "Connection": "close"}
    async with _connection(url, new_socket) as (reader, writer):
        writer.write(encode_request("GET", target, headers))
        response = AsyncResponse(reader, None, lenient=True)
        try:
            await response.read_head()
        except TransferError as error:
            raise ValueError(str(error)) from None
        return response.status, response.location


@contextlib.asynccontextmanager
async def _connection(
    url: SplitResult, new_socket: NewSocket
) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    host = _LOOPBACK[url.hostname or ""]
    address = host, url.port or _PORTS.get(url.scheme, 0)
    with new_socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as connection:
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, address)
        tls = _trusting_context() if url.scheme == "https" else None
        reader, writer = await asyncio.open_connection(
            sock=connection.dup(), ssl=tls, server_hostname=host if tls else None
        )
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


@functools.cache
def _trusting_context() -> ssl.SSLContext:
    """Return a TLS context that takes any certificate, since none names a task's loopback."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
