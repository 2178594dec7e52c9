"""Slow, silent and flooding clients, and bodies that are streamed."""

import asyncio
import contextlib
import threading

import pytest

from runrig._internal.net.http_server import limiter
from runrig._internal.net.http_server.messages import HttpResponse
from runrig._internal.net.http_server.server import MAX_HEADERS
from runrig._internal.net.http_server.streams import chunk
from tests.support.waiting import DEADLINE, settles

STREAMED = {"content_type": "application/recordio", "transfer_encoding": "chunked"}


def is_served(client):
    return client.request("POST", "/echo", b"hello").body == b"hello"


@pytest.mark.parametrize(
    "start", [b"GET /ec", b"POST /echo HTTP/1.1\r\nContent-Length: 9\r\n\r\nx"]
)
def test_a_request_that_never_ends_is_refused_but_an_idle_client_stays(site, start, monkeypatch):
    idle, slow = site.connect(), site.connect()
    assert is_served(idle)
    monkeypatch.setattr(limiter, "REQUEST_TIMEOUT_SECONDS", 0.1)
    slow.send(start)
    assert slow.answer().status == 408
    assert is_served(idle)


def test_silent_connections_make_way_and_push_out_no_real_client(site):
    site.server.limiter.most_connections = 5
    regular = site.connect()
    assert is_served(regular)
    silent = [site.connect() for _ in range(20)]
    assert is_served(site.connect())
    assert is_served(regular)
    with contextlib.suppress(ConnectionResetError):
        assert silent[0].sees_the_end()
    assert len(site.server.limiter.connections) == 5


def test_unfinished_bodies_share_one_budget(site, monkeypatch):
    monkeypatch.setattr(limiter, "MAX_BUFFERED_BYTES", 2**20)
    hoarder = site.connect()
    hoarder.send(hoarder.encode("POST", "/echo", content_length=2**20) + bytes(700_000))
    settles(lambda: site.server.limiter._buffered >= 700_000, True)
    assert site.connect().request("POST", "/echo", bytes(700_000)).status == 200
    assert hoarder.answer().status == 503
    settles(lambda: site.server.limiter._buffered, 0)


def test_a_flood_of_pipelined_requests_takes_turns_with_others(site):
    order, both_sent = [], threading.Event()

    def note(request):
        order.append(request.body)
        assert both_sent.wait(DEADLINE)
        return HttpResponse(200)

    site.add("/note", note)
    flooder, other = site.connect(), site.connect()
    assert is_served(other)
    flooder.send(flooder.encode("POST", "/note", b"flood") * 1000)
    other.send(other.encode("POST", "/note", b"other"))
    both_sent.set()
    assert [flooder.answer().status for _ in range(1000)] == [200] * 1000
    assert order.index(b"other") < 200


def test_too_many_headers_are_refused(client):
    headers = {f"h{number}": 1 for number in range(MAX_HEADERS + 1)}
    assert client.request("GET", "/echo", **headers).status == 431


def test_a_streamed_body_reaches_its_handler_before_it_ends(site, client):
    pieces = []

    async def collect(request):
        async for piece in request.incoming:
            pieces.append(piece)
        return HttpResponse(200, b"%d" % sum(map(len, pieces)))

    site.add("/input", collect)
    client.send(client.encode("POST", "/input", **STREAMED) + chunk(b"first"))
    settles(lambda: pieces, [b"first"])
    client.send(chunk(bytes(40 * 2**20)) + chunk(b""))
    assert int(client.answer().body) == 5 + 40 * 2**20


def test_a_streamed_body_is_read_no_faster_than_it_is_taken(site, client):
    site.add("/input", lambda _: asyncio.sleep(1, HttpResponse(200)))
    client.send(client.encode("POST", "/input", **STREAMED))
    client.socket.settimeout(0.3)
    with pytest.raises(TimeoutError):
        client.send(chunk(bytes(64 * 2**20)))
    client.socket.settimeout(DEADLINE)
    assert client.answer().status == 200


def test_a_handler_learns_that_a_streamed_body_broke_off(site, client):
    ended = threading.Event()

    async def collect(request):
        with pytest.raises(Exception, match="broke off"):
            async for _ in request.incoming:
                pass
        ended.set()
        return HttpResponse(200)

    site.add("/input", collect)
    client.send(client.encode("POST", "/input", **STREAMED) + chunk(b"first"))
    client.close()
    assert ended.wait(DEADLINE)
