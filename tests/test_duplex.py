"""The rules of a duplex connection."""

import asyncio
import socket
from unittest import mock

import pytest

from runrig._internal.base.framing import frame
from runrig._internal.net.duplex import asynchronous, blocking
from runrig._internal.net.duplex.protocol import MAX_MESSAGE_BYTES, WINDOW_BYTES, Multiplexer


def carry(sender, receiver):
    receiver.feed(bytes(sender.outgoing))
    sender.outgoing.clear()


def test_a_full_stream_waits_for_its_reader_and_holds_up_nothing_else():
    here, there = Multiplexer(2), Multiplexer(2)
    assert here.write(0, bytes(WINDOW_BYTES) + b"rest") == b"rest"
    assert here.write(0, b"rest") is None
    here.write(1, b"other")
    here.send_message(b"note")
    carry(here, there)
    assert (there.read(1), there.take_message()) == (b"other", b"note")
    assert len(there.read(0)) == WINDOW_BYTES
    carry(there, here)
    assert here.write(0, b"rest") == b""


def test_only_an_end_that_was_sent_reads_as_one():
    here, there = Multiplexer(3), Multiplexer(3)
    for number in range(3):
        here.write(number, b"some")
    here.write_eof(0)
    here.close_stream(1)
    carry(here, there)
    assert [there.read(number) for number in (0, 0, 1, 2, 2)] == [
        b"some",
        b"",
        *[b"some"] * 2,
        None,
    ]
    with pytest.raises(BrokenPipeError):
        there.read(1)
    there.failure = "lost"
    with pytest.raises(ConnectionError, match="lost"):
        there.read(2)


def test_a_stream_that_both_have_closed_makes_room_for_another():
    here, there = Multiplexer(1), Multiplexer(1)
    here.close_stream(0)
    carry(here, there)
    there.close_stream(0)
    here.write(1, b"fits")
    carry(here, there)
    here.write(2, b"does not")
    with pytest.raises(ConnectionError, match="over 1 streams"):
        carry(here, there)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (frame(b"\2"), "too short"),
        (b"\xff" * 4, "too long"),
        (frame(b"\x63\0\0\0\0"), "unknown kind"),
        (frame(b"\2\0\0\0\0" + bytes(WINDOW_BYTES + 1)), "overrun"),
        (frame(b"\3\0\0\0\0\0\0\0\1"), "overrun"),
        (frame(b"\1\0\0\0\0" + bytes(MAX_MESSAGE_BYTES // 2)) * 3, "too many messages"),
    ],
    ids=range(6),
)
def test_a_bad_frame_is_refused(data, cause):
    with pytest.raises(ConnectionError, match=cause):
        Multiplexer(1).feed(data)


def test_a_client_gives_up_on_a_silent_server(monkeypatch):
    monkeypatch.setattr(blocking, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(blocking, "SILENT_SECONDS", 0.03)
    ours, theirs = socket.socketpair()
    with theirs, pytest.raises(ConnectionError, match="nothing has been heard"):
        blocking.Duplex(ours, b"", 1).receive_message()


def test_a_server_gives_up_on_a_silent_client(monkeypatch):
    monkeypatch.setattr(asynchronous, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(asynchronous, "SILENT_SECONDS", 0.03)
    transport = mock.Mock(**{"is_closing.return_value": False})
    transport.get_write_buffer_size.return_value = 0

    async def main():
        cancelled = asyncio.Event()

        async def serve(_):
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()

        asynchronous.Duplex(serve, 1).connection_made(transport)
        await cancelled.wait()

    asyncio.run(main())
    transport.abort.assert_called_once()


def test_streams_that_the_other_end_never_closes_count_towards_the_limit():
    ours, theirs = Multiplexer(1), Multiplexer(1)
    for number in (0, 1):
        ours.close_stream(number)
    theirs.send_message(b"open another")
    with pytest.raises(ConnectionError, match="over 1 streams"):
        ours.feed(theirs.outgoing)
