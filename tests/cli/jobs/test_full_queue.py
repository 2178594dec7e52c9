"""What a submitter is told when the queue has no room for as long as they wait."""

import contextlib
import itertools
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from runrig._internal.net import leader_client
from runrig.jobs import Client, Refused, Unreachable

FULL = "the queue is full"


@pytest.fixture(autouse=True)
def fast_clock(monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count(1, 5).__next__, sleep=lambda _: None)
    monkeypatch.setattr(leader_client, "time", clock)


@contextlib.contextmanager
def client_of_a_full_queue(*first_statuses):
    statuses = itertools.chain(first_statuses, itertools.repeat(429))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(next(statuses))
            self.end_headers()
            self.wfile.write(FULL.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with Client(f"127.0.0.1:{server.server_port}") as client:
                yield client
        finally:
            server.shutdown()


def test_a_queue_that_stays_full_has_refused():
    with client_of_a_full_queue() as client, pytest.raises(Refused, match=FULL):
        client.submit("true")


def test_an_earlier_try_that_may_have_counted_keeps_the_outcome_unknown():
    with client_of_a_full_queue(503) as client, pytest.raises(Unreachable, match=FULL) as caught:
        client.submit("true")
    assert caught.value.outcome_unknown
