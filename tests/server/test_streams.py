"""Event streams, and readers that fall behind."""

import asyncio
import http.client
import queue
import socket
import threading

import pytest

from runrig._internal.net.http_server import streams
from runrig._internal.net.http_server.messages import Awaited, Streaming
from runrig._internal.net.http_server.streams import chunk
from tests.support.waiting import DEADLINE

MEBIBYTE = 2**20


class Subscription:
    def __init__(self, site):
        opened, self.closed = queue.Queue(), threading.Event()
        site.add("/events", lambda _: Streaming(opened.put, "text/plain"))
        self.site, self.client = site, site.connect()
        self.client.send(self.client.encode("POST", "/events", connection="close"))
        self.answer = self.client.open_answer()
        self.stream = opened.get(timeout=DEADLINE)
        self.stream.on_close = self.closed.set

    def send_mebibytes(self, count):
        for n in range(count):
            self.site.call(self.stream.send, chunk(bytes([n]) * MEBIBYTE))

    def assert_dropped(self):
        assert self.closed.wait(DEADLINE)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            self.answer.read()


@pytest.fixture
def subscription(site):
    return Subscription(site)


def test_events_keep_their_order_behind_a_lazy_one_and_the_end_comes_last(site, subscription):
    def publish(stream):
        stream.send(chunk(b"a"))
        stream.send_lazily(iter([chunk(b"b"), b"", chunk(b"c")]))
        stream.send(chunk(b"d"))
        stream.end()
        stream.send(chunk(b"too late"))

    site.call(publish, subscription.stream)
    assert subscription.answer.read() == b"abcd"
    assert subscription.client.sees_the_end()
    assert subscription.closed.is_set()


def test_the_server_learns_that_a_subscriber_has_left(subscription):
    subscription.client.close()
    assert subscription.closed.wait(DEADLINE)


def test_a_reader_that_catches_up_loses_nothing(subscription):
    subscription.send_mebibytes(30)
    for n in range(30):
        is_intact = subscription.answer.read(MEBIBYTE) == bytes([n]) * MEBIBYTE
        assert is_intact
    assert not subscription.closed.is_set()


def test_a_reader_is_dropped_at_the_backlog_limit(subscription, caplog):
    subscription.send_mebibytes(streams.MAX_BACKLOG_BYTES // MEBIBYTE + 30)
    assert "fallen too far behind" in caplog.text
    subscription.assert_dropped()


def test_a_stalled_reader_is_dropped_only_if_much_waits_for_it(site, monkeypatch):
    monkeypatch.setattr(streams, "STALLED_SECONDS", 0.05)
    monkeypatch.setattr(streams, "STALLED_BACKLOG_BYTES", 20 * MEBIBYTE)
    subscription = Subscription(site)
    subscription.send_mebibytes(19)
    assert not subscription.closed.wait(0.5)
    subscription.send_mebibytes(30)
    subscription.assert_dropped()


def test_a_connection_serves_on_after_a_stream_has_ended(site, client):
    site.add("/events", lambda _: Streaming(lambda stream: stream.end(), "text/plain"))
    assert client.request("POST", "/events").body == b""
    assert client.request("POST", "/echo", b"next").body == b"next"


def test_the_answer_to_a_streamed_request_announces_the_close(client):
    answer = client.request("POST", "/echo", b"1\nx", content_type="application/recordio")
    assert (answer.headers["Connection"], client.sees_the_end()) == ("close", True)


def test_awaited_slices_are_made_only_as_they_are_read_and_end_with_their_reader(site, client):
    made, closed = [], threading.Event()

    async def slices():
        try:
            for number in range(256):
                made.append(number)
                yield bytes([number]) * MEBIBYTE
        finally:
            closed.set()

    site.add("/slices", lambda _: Awaited(slices(), "text/plain"))
    client.send(client.encode("GET", "/slices"))
    is_intact = client.open_answer().read(MEBIBYTE + 1) == bytes(MEBIBYTE) + b"\1"
    client.close()
    assert (is_intact, closed.wait(DEADLINE), len(made) < 64) == (True, True, True)


def test_no_slice_is_made_after_a_write_has_failed():
    async def scene():
        made, closed = [], asyncio.Event()

        async def slices():
            try:
                for number in range(256):
                    made.append(number)
                    yield b"slice"
            finally:
                closed.set()

        ours, theirs = socket.socketpair()
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_accepted_socket(asyncio.Protocol, ours)
        theirs.close()
        streams.Stream(transport, lambda: None).send_awaited(slices())
        await closed.wait()
        return made

    assert asyncio.run(scene()) == [0]
