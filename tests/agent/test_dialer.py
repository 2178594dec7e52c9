"""The dialer against a scripted master on loopback."""

import asyncio
import contextlib

import pytest

from runrig.agent.dialer import Dialer, parse_master
from runrig.link import messages
from runrig.link.connection import LinkToAgent
from runrig.wire import mesos
from tests.support.waiting import DEADLINE

MASTER = mesos.MasterInfo("master", 0, 5050)


class Script:
    """Both ends. Each connection is answered with the next of `answers`."""

    def __init__(self, *answers):
        self.answers, self.seen, self.warnings = list(answers), [], []
        self.frames = asyncio.Queue()

    def link_opened(self):
        self.seen.append("opened")
        self.dialer.send(messages.FrameworkEnded("first"))
        self.dialer.send(messages.FrameworkEnded("second"))

    def link_received(self, message):
        self.seen.append(type(message).__name__)

    def link_closed(self):
        self.seen.append("closed")

    async def serve(self, reader, writer):
        with contextlib.closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 101 Switching Protocols\r\n\r\n")
            link = LinkToAgent(self.frames.put_nowait, print)
            link.connection_made(writer.transport)
            link.data_received(await reader.read(4096))
            link.send(self.answers.pop(0) if self.answers else [])
            while data := await reader.read(4096):
                link.data_received(data)

    async def play(self, frames):
        async with await asyncio.start_server(self.serve, "127.0.0.1", 0) as server:
            port = server.sockets[0].getsockname()[1]
            self.dialer = Dialer("127.0.0.1", port, self, warn=self.warnings.append)
            dialling = asyncio.create_task(self.dialer.run())
            async with asyncio.timeout(DEADLINE):
                received = [await self.frames.get() for _ in range(frames)]
            dialling.cancel()
            await asyncio.wait([dialling])
        return received


def test_one_turns_messages_share_a_frame_and_pings_are_answered():
    script = Script([messages.Registered("agent", MASTER, DEADLINE), messages.Ping()])
    greeting, pong = asyncio.run(script.play(2))
    assert (len(greeting), pong) == (2, [messages.Pong()])
    assert script.seen == ["opened", "Registered", "closed"]


def test_a_silent_master_is_dialled_again():
    script = Script([messages.Registered("agent", MASTER, 0.05)])
    asyncio.run(script.play(2))
    assert script.seen[:4] == ["opened", "Registered", "closed", "opened"]
    assert "silent for 0.05 seconds" in script.warnings[0]


def test_a_refusal_is_logged_once_and_tried_again():
    script = Script(*[[messages.Refused("the disk is full")]] * 3)
    asyncio.run(script.play(4))
    (warning,) = script.warnings
    assert "the disk is full" in warning


@pytest.mark.parametrize("text", ["", "zk://host:2181/mesos", "host:0", "host:70000", "a b:1"])
def test_a_bad_address_says_what_to_write(text):
    with pytest.raises(ValueError, match="write HOST:PORT"):
        parse_master(text)
