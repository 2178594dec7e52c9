"""HTTP and TCP probes against real servers."""

import socket

import pytest
import uvloop

from runrig._internal.agent.probes import probe
from tests.support.transport import HOST
from tests.support.web import redirect_to, self_signed, serving


def ask(url):
    return uvloop.run(probe(url, socket.socket))


@pytest.fixture
def web(tmp_path):
    with serving(tmp_path) as server:
        yield server


def test_a_path_is_sent_as_one_word(web, tmp_path):
    (tmp_path / "größe 1").touch()
    assert ask(f"{web.url}/größe 1?a=b c") == 200
    assert web.hits == ["/gr%C3%B6%C3%9Fe%201?a=b%20c"]


def test_redirects_are_followed_only_on_loopback_and_not_for_ever(web):
    elsewhere = web.url.replace(HOST, "127.0.0.2")
    places = {"/near": "/missing", "/far": elsewhere, "/loop": f"{web.url}/loop"}
    web.routes = {path: redirect_to(location) for path, location in places.items()}
    assert ask(f"{web.url}/near") == 404
    assert ask(f"{web.url}/far") == 302
    with pytest.raises(ValueError, match="too many redirects"):
        ask(f"{web.url}/loop")


def test_an_interim_answer_is_passed_over(web):
    answer = b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\nHTTP/1.0 503 Busy\n\n"
    web.routes["/"] = lambda handler: handler.wfile.write(answer)
    assert ask(web.url) == 503


@pytest.mark.parametrize(
    "answer", [b"", b"SSH-2.0\r\n", b"HTTP/1.1 -20 x\r\n", b"x" * 2**17], ids=len
)
def test_what_is_not_http_is_no_answer(web, answer):
    web.routes["/"] = lambda handler: handler.wfile.write(answer)
    with pytest.raises(ValueError, match="not HTTP"):
        ask(web.url)


def test_https_takes_any_certificate(tmp_path):
    with serving(tmp_path, self_signed(tmp_path)[0]) as web:
        assert ask(web.url) == 200


def test_tcp_needs_a_listener():
    with socket.socket() as server:
        server.bind((HOST, 0))
        url = f"tcp://{HOST}:{server.getsockname()[1]}"
        with pytest.raises(ConnectionRefusedError):
            ask(url)
        server.listen()
        assert ask(url) == 0
