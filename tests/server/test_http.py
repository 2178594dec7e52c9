"""HTTP/1.1 as clients really speak it."""

import asyncio
import socket

import pytest

from runrig._internal.base.errors import ErrorCode, Refusal, StartupError
from runrig._internal.net.http_server.messages import HttpResponse, Sliced, Upgrade
from runrig._internal.net.http_server.server import MAX_BODY_BYTES, MAX_HEAD_BYTES, HttpServer
from runrig._internal.net.http_server.streams import chunk
from tests.support.transport import HOST

CHUNKED = b"POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
H2C = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2_settings": "AAEAAEAA"}


async def slow_echo(request):
    await asyncio.sleep(0.05)
    return HttpResponse(200, request.body)


@pytest.fixture(autouse=True)
def routes(site):
    site.add("/slow", slow_echo)
    site.add(
        "/sliced", lambda request: Sliced(iter([b"a", *[b""] * 20, request.body]), "text/plain")
    )


def test_a_connection_is_kept_until_the_client_asks_to_close_it(client):
    assert client.request("POST", "/echo", b"one").body == b"one"
    client.send(client.encode("POST", "/echo", b"two", connection="close") + b"\r\n")
    assert client.answer().body == b"two"
    assert client.sees_the_end()


def test_a_chunked_request_may_arrive_a_byte_at_a_time(client):
    client.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in CHUNKED + chunk(b"hel") + chunk(b"lo") + chunk(b""):
        client.send(bytes([byte]))
    assert client.answer().body == b"hello"


def test_a_trailer_does_not_pass_for_a_header(site, client):
    site.add("/type", lambda request: HttpResponse(200, request.headers.get(b"content-type", b"")))
    client.send(CHUNKED.replace(b"echo", b"type") + b"0\r\nContent-Type: late\r\n\r\n")
    assert client.answer().body == b""


def test_pipelined_requests_are_answered_in_order(client):
    targets = ["/slow", "/echo", "/sliced", "/slow", "/echo"]
    client.send(b"".join(client.encode("POST", t, b"%d" % n) for n, t in enumerate(targets)))
    assert [client.answer().body for _ in targets] == [b"0", b"1", b"a2", b"3", b"4"]


@pytest.mark.parametrize(("target", "body"), [("/echo", b"b"), ("/slow", b"b"), ("/sliced", b"ab")])
def test_a_client_that_has_stopped_sending_still_gets_its_answer(site, client, target, body):
    def send_and_stop():
        client.send(client.encode("POST", target, b"b"))
        client.socket.shutdown(socket.SHUT_WR)

    site.call(send_and_stop)  # On the server's own thread, so that it cannot answer in between.
    assert client.answer().body == body
    assert client.sees_the_end()


def test_a_client_that_expects_100_is_told_to_continue(client):
    client.send(client.encode("POST", "/echo", expect="100-continue", content_length=2))
    assert client.file.readline() + client.file.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.send(b"ok")
    assert client.answer().body == b"ok"


@pytest.mark.parametrize(
    ("framing", "body"),
    [({"content_length": 2}, b"ok"), ({"transfer_encoding": "chunked"}, chunk(b"ok") + chunk(b""))],
    ids=["length", "chunked"],
)
def test_a_request_for_http2_is_answered_in_http1_with_its_body_intact(client, framing, body):
    head = client.encode("POST", "/echo", **H2C, **framing)
    client.send(head)
    client.send(body + (head + body + client.encode("GET", "/sliced", **H2C)) * 600)
    assert client.answer().body == b"ok"
    assert [client.answer().body for _ in range(1200)] == [b"ok", b"a"] * 600


def test_a_handler_can_take_over_the_connection(site, client):
    class Shout(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, data):
            self.transport.write(data.upper())

    site.add("/shout", lambda _: Upgrade("shout", Shout()))
    assert client.request("GET", "/shout", connection="upgrade", upgrade="shout").status == 101
    client.send(b"not http\n")
    assert client.file.readline() == b"NOT HTTP\n"


@pytest.mark.parametrize("target", ["/echo", "/sliced"])
def test_head_gets_no_body(client, target):
    assert client.request("HEAD", target, b"unwanted").status == 200
    assert client.request("POST", "/echo", b"next").body == b"next"


def test_the_largest_body_is_accepted(client):
    assert len(client.request("POST", "/echo", bytes(MAX_BODY_BYTES)).body) == MAX_BODY_BYTES


def test_a_body_that_would_be_too_large_is_refused_before_it_is_sent(client):
    answer = client.request("POST", "/echo", content_length=MAX_BODY_BYTES + 1)
    assert (answer.status, b"32 MiB" in answer.body) == (413, True)
    assert client.sees_the_end()


def test_a_chunked_request_is_refused_once_it_is_too_large(client):
    client.send(CHUNKED + chunk(bytes(2**20)) * 33)
    assert client.answer().status == 413


@pytest.mark.parametrize(
    "data",
    [
        b"GET /" + b"x" * MAX_HEAD_BYTES,
        b"GET /echo HTTP/1.1\r\nCookie: " + b"x" * MAX_HEAD_BYTES + b"\r\n\r\n",
        b"GET /echo HTTP/1.1\r\n" + b"Again: x\r\n" * MAX_HEAD_BYTES,
        CHUNKED + b"0\r\nEndless: " + b"x" * 16 * MAX_HEAD_BYTES,
    ],
    ids=["target", "one header", "many headers", "trailer"],
)
def test_a_head_that_is_too_large_is_refused(client, data):
    client.send(data)
    answer = client.answer()
    assert (answer.status, b"64 KiB" in answer.body) == (431, True)


@pytest.mark.parametrize(
    "data",
    [
        b"\x16\x03\x01\x02\x00\x01",
        b"hello\r\n\r\n",
        b"POST /echo HTTP/1.1\r\nContent-Length: -1\r\n\r\n",
        b"POST /echo HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        CHUNKED + b"size\r\n",
    ],
    ids=["TLS", "text", "negative length", "two lengths", "bad chunk"],
)
def test_what_is_not_http_ends_that_connection_only(site, client, data):
    bystander = site.connect()
    client.send(data)
    answer = client.answer()
    assert (answer.status, b"not HTTP/1.1" in answer.body) == (400, True)
    assert client.sees_the_end()
    assert bystander.request("POST", "/echo", b"ok").body == b"ok"


@pytest.mark.parametrize("waits", [False, True])
def test_a_refusal_is_told_to_the_client_and_a_fault_only_to_the_log(site, client, caplog, waits):
    def fail(request):
        raise Refusal("No room", ErrorCode.CONFLICT) if request.body else KeyError("private")

    async def fail_later(request):
        fail(request)

    site.add("/fail", fail_later if waits else fail)
    refused, failed = client.request("POST", "/fail", b"x"), client.request("POST", "/fail")
    assert (refused.status, refused.body) == (409, b"No room\n")
    assert failed.status == 500
    assert b"private" not in failed.body and "private" in caplog.text


def test_a_port_that_is_taken_is_a_startup_error(site):
    with pytest.raises(StartupError, match=f"cannot listen on {HOST}:{site.port}"):
        site.wait_for(HttpServer().listen(HOST, site.port))
