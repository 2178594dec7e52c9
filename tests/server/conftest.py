"""Runrig's HTTP server on a loop of its own, and a client that writes raw bytes to it."""

import asyncio
import contextlib
import functools
import http.client
import socket
import threading
import types

import pytest
import uvloop

from runrig._internal.net.http_server.guard import Access
from runrig._internal.net.http_server.messages import HttpResponse
from runrig._internal.net.http_server.routes import Router
from runrig._internal.net.http_server.server import HttpServer
from tests.support.transport import HOST
from tests.support.transport import Response as Answer
from tests.support.waiting import DEADLINE


class Client:
    def __init__(self, port):
        self.socket = socket.create_connection((HOST, port), DEADLINE)
        self.file = self.socket.makefile("rb")
        self.send = self.socket.sendall

    def open_answer(self, method="GET"):
        """Read a response's head. The standard parser would close the file that all share."""
        shared = types.SimpleNamespace(
            read=self.file.read, readline=self.file.readline, flush=bool, close=bool
        )
        response = http.client.HTTPResponse(
            types.SimpleNamespace(makefile=lambda _: shared), method=method
        )
        response.begin()
        return response

    def answer(self, method="GET"):
        response = self.open_answer(method)
        return Answer(response.status, response.headers, response.read())

    def request(self, method, target, body=b"", **headers):
        self.send(self.encode(method, target, body, **headers))
        return self.answer(method)

    @staticmethod
    def encode(method, target, body=b"", **headers):
        headers = ({"content_length": len(body)} if body else {}) | headers
        fields = [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
        return "\r\n".join([f"{method} {target} HTTP/1.1", *fields, "", ""]).encode() + body

    def sees_the_end(self):
        return self.file.read(1) == b""

    def close(self):
        self.file.close()
        self.socket.close()


class Site:
    """`/echo` answers with the request's body. Tests add the routes that they need."""

    def __init__(self, loop, cleanup):
        self._loop, self._cleanup = loop, cleanup
        self.server = HttpServer()
        self.server.handler = router = Router("master", self.server.guard)
        self.add = functools.partial(router.add, access=Access.WRITE)
        self.add("/echo", lambda request: HttpResponse(200, request.body))
        self.port = self.wait_for(self.server.listen(HOST, 0))

    def wait_for(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(DEADLINE)

    def call(self, function, *arguments):
        """Call a function on the server's loop."""

        async def called():
            return function(*arguments)

        return self.wait_for(called())

    def connect(self):
        return self._cleanup.enter_context(contextlib.closing(Client(self.port)))


@pytest.fixture
def site():
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    with contextlib.ExitStack() as cleanup:
        site = Site(loop, cleanup)
        yield site
        site.call(site.server.close)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def client(site):
    return site.connect()
